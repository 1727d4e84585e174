"""`finbins cluster`: run a bank study, and write its files."""

from argparse import ArgumentParser
from functools import partial
from typing import Any

from classifier.banks.config import DEFAULT_OUTLIER_SHARE, METHOD_LABELS
from finbins_web.banks.models import StudyOptions
from finbins_web.banks.report import STUDY_FILE_NAMES, describe_study, render_study_file
from finbins_web.banks.selectors.results import get_job_study
from finbins_web.banks.services.studies import publish_study, start_study
from finbins_web.core.commands import CommandOptions, FinBinsCommand, Requirements, print_lines
from finbins_web.core.exceptions import FinBinsError
from finbins_web.core.files import get_existing_file, prepare_output_directory, write_output_files
from finbins_web.jobs.progress import wait_for_job
from finbins_web.pipeline.cli import import_file
from finbins_web.tables.options import ReadOptions


class Command(FinBinsCommand):
    def add_arguments(self, parser: ArgumentParser) -> None:
        add = parser.add_argument
        add("file", nargs="?", metavar="FILE", help="a row for each bank and year")
        add(
            "--out",
            required=True,
            metavar="DIR",
            help=f"the directory for {', '.join(STUDY_FILE_NAMES)}",
        )
        add("--years", metavar="2016-2018", help="the years to study (default: the latest three)")
        add("--countries", metavar="FR,DE", help="the countries to study (default: all)")
        add(
            "--method",
            type=str.lower,
            choices=list(METHOD_LABELS),
            help="how to group the banks (default: diana)",
        )
        add("--k", type=int, help="the number of clusters (default: by the vote)")
        add("--components", type=int, metavar="N", help="robust components to keep (default: 3)")
        add(
            "--outlier-share",
            type=float,
            metavar="SHARE",
            help=f"the share of banks that LOF leaves out (default: {DEFAULT_OUTLIER_SHARE})",
        )
        add(
            "--drop-correlated",
            type=float,
            metavar="R",
            help="drop variables, a step at a time, until no correlation is above this",
        )
        add("--publish", action="store_true", help="place new filings in this study from now on")
        ReadOptions.add_arguments(parser)

    def validate_options(self, options: CommandOptions) -> None:
        StudyOptions.from_json(options)
        if options["file"]:
            path = get_existing_file(options["file"])
            if options["publish"]:
                raise FinBinsError(f"To publish a study, first run: finbins import banks {path}")
        elif any(vars(ReadOptions.from_options(options)).values()):
            raise FinBinsError("The options for reading a file need a FILE.")
        prepare_output_directory(options, STUDY_FILE_NAMES)

    def get_requirements(self, options: CommandOptions) -> Requirements:
        return Requirements(workers=True, ephemeral=bool(options["file"]))

    def handle(self, *args: Any, **options: Any) -> None:
        output_directory = prepare_output_directory(options, STUDY_FILE_NAMES)
        if options["file"]:
            import_file(
                "banks",
                options["file"],
                options,
                follow_up=None,
                bad_rows_directory=output_directory,
            )
        study = get_job_study(wait_for_job(start_study(options=StudyOptions.from_json(options))))
        if options["publish"]:
            wait_for_job(publish_study(study=study))
        print_lines(describe_study(study))
        write_output_files(output_directory, STUDY_FILE_NAMES, partial(render_study_file, study))
