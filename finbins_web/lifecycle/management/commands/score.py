from typing import Any

from finbins_web.core.commands import FinBinsCommand, Requirements, print_lines
from finbins_web.core.exceptions import FinBinsError
from finbins_web.jobs.progress import wait_for_job
from finbins_web.lifecycle.services import start_scoring
from finbins_web.pipeline.cli import print_register_summary
from finbins_web.pipeline.selectors import require_current_scheme
from finbins_web.scoring.models import ModelVersion


class Command(FinBinsCommand):
    requirements = Requirements(workers=True)

    def handle(self, *args: Any, **options: Any) -> None:
        if not ModelVersion.get_live(require_current_scheme()):
            raise FinBinsError("There is no model to score with. Train one first: finbins train")
        result: Any = wait_for_job(start_scoring()).result
        print_lines([f"Scored {result['firms']:,} firms; the others were up to date."])
        print_register_summary()
