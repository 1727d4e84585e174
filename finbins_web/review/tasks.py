"""The job that indexes the names of new firms, so that an import need not."""

import datetime

from finbins_web.core.sql import execute_sql
from finbins_web.features.tasks import IdRange, IdRangeStage
from finbins_web.jobs.base import JobDefinition
from finbins_web.review.search import UNINDEXED_FIRMS_SQL, index_names, needs_name_indexing


class IndexNamesStage(IdRangeStage):
    """A chunk returns the number of firms that it indexed."""

    def get_id_query(self) -> str:
        return UNINDEXED_FIRMS_SQL

    def run_chunk(self, arguments: IdRange) -> int:
        return index_names(first_id=arguments["first"], last_id=arguments["last"])


class IndexNamesJob(JobDefinition):
    kind = "index_names"
    title = "Index firms' names"
    stages = (IndexNamesStage,)
    exclusive = True
    schedule = datetime.timedelta(minutes=2)

    @classmethod
    def should_run(cls) -> bool:
        return needs_name_indexing()

    def finish_job(self) -> dict[str, int]:
        execute_sql("ANALYZE review_firmname")
        return {"firms": sum(self.job.get_results(0))}
