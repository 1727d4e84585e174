import logging
from argparse import ArgumentParser
from collections.abc import Callable, Iterator
from typing import Any

from finbins_web.core.commands import CommandOptions, FinBinsCommand, Requirements
from finbins_web.core.exceptions import FinBinsError
from finbins_web.jobs.progress import wait_for_job
from finbins_web.lifecycle import promotion, selectors, services
from finbins_web.lifecycle.tasks import RecalibrateJob
from finbins_web.monitoring.alerts import check_returns, enforce_target_error
from finbins_web.monitoring.models import Alert
from finbins_web.monitoring.tasks import MailAlertsJob, MonitorJob, PruneModelsJob
from finbins_web.register.models import Scheme
from finbins_web.review.templatetags.review import format_precise_percent
from finbins_web.scoring.models import ModelVersion

_ROW_FORMAT = "{:>7}  {:<9} {:<17} {:>10} {:>9} {:>10} {:>7}  {}"


def _list_versions() -> Iterator[str]:
    if not (versions := selectors.list_version_summaries()):
        yield "There is no model yet. Train one: finbins train"
        return
    headings = ("Version", "Status", "Data as of (UTC)", "Firms", "Accuracy", "Automatic")
    yield _ROW_FORMAT.format(*headings, "Target", "Scheme")
    for version in versions:
        labels = [", withdrawn"] * bool(version.withdrawn_at) + [", pruned"] * version.pruned
        yield _ROW_FORMAT.format(
            *(
                version.pk,
                version.status,
                f"{version.as_of:%Y-%m-%d %H:%M}",
                f"{version.firm_count:,}",
            ),
            *map(
                format_precise_percent,
                (version.accuracy, version.automatic_share, version.target_error),
            ),
            f"{version.scheme}{''.join(labels)}",
        )
    for version in versions:
        if version.status == ModelVersion.Status.WAITING:
            yield f"{version} waits. {version.reason}"
    yield from _describe_stop()


def _promote_version(version: ModelVersion) -> Iterator[str]:
    wait_for_job(services.promote_version(version=version))
    yield f"{version} is live, and has scored the register."
    yield from _describe_stop()


def _roll_back_version() -> Iterator[str]:
    outgoing = selectors.require_live_version()
    wait_for_job(services.roll_back_version())
    yield f"{selectors.require_live_version()} is live again, and has scored the register."
    if code_count := selectors.get_automatic_codings(outgoing).count():
        yield (
            f"{code_count:,} automatic codes of {outgoing} still stand. "
            f"To send them back to review: finbins models withdraw {outgoing.pk}"
        )
    yield from _describe_stop()


def _withdraw_version(version: ModelVersion) -> Iterator[str]:
    result: Any = wait_for_job(services.withdraw_version(version=version)).result
    yield f"Sent {result['firms']:,} automatic codes of {version} back to review."
    yield from _describe_stop()


def _stop_coding() -> Iterator[str]:
    live = selectors.require_live_version()
    promotion.stop_automatic_coding(version=live, reason="Stopped by command.", persistent=True)
    yield from _describe_stop()


def _restart_coding() -> Iterator[str]:
    wait_for_job(services.restart_automatic_coding(version=selectors.require_live_version()))
    yield "Automatic coding has restarted."


def _run_checks() -> Iterator[str]:
    enforce_target_error()
    check_returns()
    wait_for_job(RecalibrateJob.enqueue())
    wait_for_job(MonitorJob.enqueue())
    yield from [alert.message for alert in Alert.objects.open()] or ["There is no alert."]
    wait_for_job(MailAlertsJob.enqueue())


def _prune_versions() -> Iterator[str]:
    result: Any = wait_for_job(PruneModelsJob.enqueue()).result
    yield f"Pruned {result['pruned']} old versions, and deleted {result['deleted']} never used."


def _describe_stop() -> Iterator[str]:
    live = ModelVersion.get_live(Scheme.get_current())
    if live and not live.codes_automatically:
        yield f"Automatic coding is stopped. {live.stop_reason} To restart: finbins models restart"


def _get_version(version_id: int) -> ModelVersion:
    if not (version := ModelVersion.objects.filter(pk=version_id).first()):
        raise FinBinsError(f"There is no model {version_id}. See them all: finbins models")
    return version


# Each action's handler, which yields the lines to print, and its help text.
_ACTIONS: dict[str, tuple[Callable[..., Iterator[str]], str]] = {
    "list": (_list_versions, "every version, newest first (the default)"),
    "promote": (_promote_version, "make VERSION live, and rescore with it"),
    "rollback": (_roll_back_version, "go back to the version that was live before"),
    "withdraw": (_withdraw_version, "send the automatic codes of VERSION back to review"),
    "stop": (_stop_coding, "stop automatic coding"),
    "restart": (_restart_coding, "restart automatic coding"),
    "check": (
        _run_checks,
        "do now what beat does: monitor firms and returns, test audits, recalibrate flags",
    ),
    "prune": (_prune_versions, "delete the stored models of old versions"),
}


class Command(FinBinsCommand):
    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument(
            "action",
            nargs="?",
            default="list",
            choices=_ACTIONS,
            metavar="ACTION",
            help="; ".join(f"{name}: {text}" for name, (_, text) in _ACTIONS.items()),
        )
        parser.add_argument("number", nargs="?", type=int, metavar="VERSION")

    def validate_options(self, options: CommandOptions) -> None:
        action, takes_version = options["action"], options["action"] in ("promote", "withdraw")
        if takes_version != (options["number"] is not None):
            raise FinBinsError(f"Write: finbins models {action}{' VERSION' * takes_version}")

    def get_requirements(self, options: CommandOptions) -> Requirements:
        return Requirements(workers=options["action"] not in ("list", "stop"))

    def handle(self, *args: Any, **options: Any) -> None:
        arguments = [] if options["number"] is None else [_get_version(options["number"])]
        handler, _ = _ACTIONS[options["action"]]
        logging.disable(logging.INFO)  # The log events would duplicate the output.
        try:
            for line in handler(*arguments):
                self.stdout.write(line)
        finally:
            logging.disable(logging.NOTSET)
