"""The nightly job that links the regulator's entries to firms that came through the API."""

from finbins_web.jobs.base import JobDefinition, SingleChunkStage
from finbins_web.register.models import RegulatorEntry
from finbins_web.register.services.regulator import link_entries


class LinkStage(SingleChunkStage):
    def run(self) -> dict[str, int]:
        return link_entries()


class LinkJob(JobDefinition):
    kind = "link"
    title = "Link the regulator's entries to firms"
    stages = (LinkStage,)
    schedule = "30 1 * * *"

    @classmethod
    def should_run(cls) -> bool:
        return RegulatorEntry.objects.filter(firm=None, decided_at=None).exists()

    def finish_job(self) -> dict[str, int]:
        return self.job.get_results(0)[0]
