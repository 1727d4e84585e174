from argparse import ArgumentParser
from functools import partial
from pathlib import Path
from typing import Any

from classifier.search.candidates import CONFIGURATIONS
from classifier.search.planner import DEFAULT_BUDGET_SECONDS
from finbins_web.core.commands import CommandOptions, FinBinsCommand, Requirements, print_lines
from finbins_web.core.exceptions import InvalidInputError
from finbins_web.core.files import get_existing_file, prepare_output_directory, write_output_files
from finbins_web.features.leakage import force_features
from finbins_web.jobs.progress import wait_for_job
from finbins_web.jobs.services import resume_job
from finbins_web.pipeline.cli import add_import_arguments, import_file
from finbins_web.search.formatting import format_plan, format_summary
from finbins_web.search.models import Search, SearchOptions
from finbins_web.search.report import RESULT_FILE_NAMES, render_result_file
from finbins_web.search.selectors import build_summary
from finbins_web.search.services import delete_search, plan_search
from finbins_web.search.tasks import start_search
from finbins_web.tables.options import ReadOptions, split_names


class Command(FinBinsCommand):
    def add_arguments(self, parser: ArgumentParser) -> None:
        add = parser.add_argument
        add("file", nargs="?", metavar="FILE", help="search this file alone, keeping nothing")
        add("--out", metavar="DIR", help=f"the directory for {', '.join(RESULT_FILE_NAMES)}")
        add(
            "--level",
            action="append",
            type=int,
            metavar="DIGITS",
            help="can be repeated (default: the scheme's lowest three)",
        )
        add(
            "--configuration",
            action="append",
            metavar="NAME",
            help=f"{', '.join(CONFIGURATIONS)}; can be repeated (default: all)",
        )
        add("--figures", action="append", metavar="A,B", help="search only these figures")
        add(
            "--budget",
            type=float,
            default=DEFAULT_BUDGET_SECONDS,
            metavar="SECONDS",
            help="time of one core for enumerating; past it, beam search (default: %(default).0f)",
        )
        add("--exhaustive", action="store_true", help="try every candidate, whatever the budget")
        add("--seed", type=int, default=0, help="of the bootstraps (default: 0)")
        add("--estimate", action="store_true", help="show the plan and its time, and stop")
        add("--resume", type=int, metavar="NUMBER", help="continue a search that was stopped")
        add_import_arguments(parser)

    def validate_options(self, options: CommandOptions) -> None:
        _parse_search_options(options)
        if options["file"]:
            get_existing_file(options["file"])
            if options["resume"]:
                raise InvalidInputError(
                    "--resume is for the installation's searches, and takes no FILE."
                )
        elif options["scheme"] or any(vars(ReadOptions.from_options(options)).values()):
            raise InvalidInputError(
                "--scheme and the options for reading a file need a FILE. "
                "To search only some of the register's figures, name them in --figures."
            )
        if not options["estimate"]:
            prepare_output_directory(options, RESULT_FILE_NAMES)

    def get_requirements(self, options: CommandOptions) -> Requirements:
        return Requirements(workers=True, ephemeral=bool(options["file"]))

    def handle(self, *args: Any, **options: Any) -> None:
        if options["file"]:
            # Skipped rows have firms' figures, and so stay out of the shareable output directory.
            import_file("firms", options["file"], options, follow_up=None)
        else:
            force_features(names=split_names(options["use"]))
        search = _get_planned_search(options)
        print_lines(format_plan(search))
        if options["estimate"]:
            if not options["resume"]:
                delete_search(search=search)
            return
        if not options["file"]:
            print_lines([f"If it is stopped, carry on with --resume {search.pk}."])
        wait_for_job(start_search(search=search))
        search.refresh_from_db()
        print_lines(format_summary(build_summary(search)))
        write_output_files(
            Path(options["out"]), RESULT_FILE_NAMES, partial(render_result_file, search)
        )


def _parse_search_options(options: CommandOptions) -> SearchOptions:
    return SearchOptions(
        levels=options["level"] or [],
        configurations=split_names(options["configuration"]),
        figures=split_names(options["figures"]),
        budget=options["budget"],
        exhaustive=options["exhaustive"],
        seed=options["seed"],
    )


def _get_planned_search(options: CommandOptions) -> Search:
    """Return a new search, or the one that `--resume` names, once its planning is done."""
    if not options["resume"]:
        search = plan_search(options=_parse_search_options(options))
    elif existing_search := Search.objects.filter(pk=options["resume"]).first():
        search = existing_search
        if search.job.can_resume and not options["estimate"]:
            resume_job(job=search.job)
    else:
        raise InvalidInputError(f"There is no search {options['resume']}.")
    if not search.started:
        wait_for_job(search.job)
        search.refresh_from_db()
    return search
