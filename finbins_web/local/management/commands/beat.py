from typing import Any

from finbins_web.core.commands import FinBinsCommand, Requirements
from finbins_web.jobs.schedules import get_schedules
from finbins_web.local.launcher import run_in_foreground
from finbins_web.local.supervision import create_beat_service


class Command(FinBinsCommand):
    requirements = Requirements(database=False)  # `run_in_foreground` starts the servers.

    def handle(self, *args: Any, **options: Any) -> None:
        run_in_foreground(
            [create_beat_service()], f"Scheduled jobs: {', '.join(get_schedules()) or 'none'}."
        )
