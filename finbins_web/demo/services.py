"""Loads synthetic data into the demo installation, through the ordinary imports."""

import tempfile
from pathlib import Path

from finbins_web.banks.models import Study, StudyOptions
from finbins_web.banks.report import describe_study
from finbins_web.banks.selectors.results import get_job_study
from finbins_web.banks.services.studies import publish_study, start_study
from finbins_web.core.commands import print_lines
from finbins_web.jobs.progress import wait_for_job
from finbins_web.lifecycle.cli import run_training
from finbins_web.lifecycle.services import start_scoring
from finbins_web.pipeline.cli import import_file
from finbins_web.register.models import Scheme
from finbins_web.scoring.models import ModelVersion


def load_demo() -> None:
    """Import, train and score. Each step is idempotent, so an interrupted load resumes."""
    from finbins_web.demo.synthetic import generate_register

    if not ModelVersion.get_live(Scheme.get_current()):
        with tempfile.TemporaryDirectory() as directory:
            register = generate_register(firm_count=3000, question_count=60, error_rate=0.015)
            for kind, path in register.write_files(Path(directory)).items():
                import_file(kind, str(path), {}, follow_up=None)
        run_training({})
    wait_for_job(start_scoring())
    load_demo_banks()


def load_demo_banks() -> None:
    """Import synthetic banks and publish a study, unless one is current.

    The study covers earlier years, so that the later ones show changes of business model.
    """
    from finbins_web.banks.synthetic import generate_bank_filings

    if Study.objects.get_current():
        return
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "synthetic-banks.csv"
        generate_bank_filings(600, range(2018, 2025)).drop("drawn_from").write_csv(path)
        import_file("banks", str(path), {}, follow_up=None)
    job = wait_for_job(start_study(options=StudyOptions.from_json({"years": "2019-2021"})))
    study = get_job_study(job)
    wait_for_job(publish_study(study=study))
    print_lines(describe_study(study))
