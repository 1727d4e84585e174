"""The data that `finbins up` loads before serving: a file of firms, the demo, or nothing."""

from argparse import ArgumentParser

from django.db.models import Max, Sum

from finbins_web.core.commands import CommandOptions
from finbins_web.core.exceptions import FinBinsError
from finbins_web.demo.services import load_demo
from finbins_web.jobs.progress import wait_for_job
from finbins_web.lifecycle.cli import add_training_arguments, has_option_changes, run_training
from finbins_web.lifecycle.selectors import get_newest_version
from finbins_web.lifecycle.services import start_scoring
from finbins_web.pipeline.cli import (
    add_import_arguments,
    import_file,
    print_register_summary,
)
from finbins_web.register.models import CodeChange, CodeSource, Feature, Firm, Scheme
from finbins_web.scoring.models import ModelVersion


def add_arguments(parser: ArgumentParser) -> None:
    """Add the options that `load_initial_data` reads."""
    parser.add_argument("file", nargs="?", metavar="FILE", help="firms to import, learn and score")
    parser.add_argument(
        "--demo", action="store_true", help="run on a synthetic register, apart from real data"
    )
    add_import_arguments(parser)
    add_training_arguments(parser)


def load_initial_data(options: CommandOptions) -> None:
    """Load the data that `options` name, and train if the data or the training options changed."""
    if options["demo"] and options["file"]:
        raise FinBinsError("The demo holds synthetic data only. Give a FILE or --demo, not both.")
    if options["demo"]:
        load_demo()
    elif options["file"]:
        fingerprint = _get_data_fingerprint()
        import_file("firms", options["file"], options, follow_up=None)
        if _get_data_fingerprint() != fingerprint or _needs_new_version(options):
            run_training(options)
        # This is a no-op if a new version went live, and otherwise scores with the old one.
        wait_for_job(start_scoring())
    if Firm.objects.exists():
        print_register_summary()


def _needs_new_version(options: CommandOptions) -> bool:
    """Compare with the newest version, so that one that was held back is not trained again."""
    scheme = Scheme.get_current()
    newest = get_newest_version(scheme) if scheme and ModelVersion.get_live(scheme) else None
    return newest is None or has_option_changes(options, newest)


def _get_data_fingerprint() -> object:
    """Return a value that changes whenever an import changes the training data."""
    return (
        Firm.objects.aggregate(Sum("revision")),
        CodeChange.objects.exclude(source=CodeSource.MODEL).aggregate(Max("pk")),
        list(Feature.objects.filter(always_use=True)),
    )
