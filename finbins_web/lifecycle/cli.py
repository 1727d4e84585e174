"""Training from the command line: the shared options, and the report of a new version."""

from argparse import ArgumentParser
from collections.abc import Iterator
from typing import Any

from finbins_web.core.commands import CommandOptions, print_lines
from finbins_web.jobs.progress import wait_for_job
from finbins_web.lifecycle.services import start_training
from finbins_web.lifecycle.training import OptionChanges, TrainingOptions
from finbins_web.scoring.models import ModelVersion
from finbins_web.tables.options import split_names

RESET_CHOICES: dict[str, OptionChanges] = {
    "target-error": {"target_error": None},
    "level": {"level": None},
    "figures": {"figures": None},
    "totals": {"totals": None},
}


def add_training_arguments(parser: ArgumentParser) -> None:
    """Add the options that `parse_option_changes` reads, except for `--reset`."""
    group = parser.add_argument_group(
        "training options", "An option that is not given keeps the live model's value."
    )
    group.add_argument(
        "--target-error",
        type=float,
        metavar="SHARE",
        help="the share of automatic codes that may be wrong (at first: 0.05)",
    )
    group.add_argument("--level", type=int, metavar="DIGITS", help="train at this level")
    group.add_argument(
        "--figures", action="append", metavar="A,B/C", help="use only these figures and ratios"
    )
    group.add_argument(
        "--totals", action="append", metavar="A,B", help="the figures that others are shares of"
    )


def parse_option_changes(options: CommandOptions) -> OptionChanges:
    """Return the training options that a command line sets. A value overrides `--reset`."""
    changes: OptionChanges = {}
    if (reset_names := options.get("reset")) is not None:
        for name in reset_names or RESET_CHOICES:
            changes |= RESET_CHOICES[name]
    if options.get("target_error") is not None:
        changes["target_error"] = options["target_error"]
    if options.get("level") is not None:
        changes["level"] = options["level"]
    if figures := split_names(options.get("figures")):
        changes["figures"] = figures
    if totals := split_names(options.get("totals")):
        changes["totals"] = totals
    return changes


def has_option_changes(options: CommandOptions, version: ModelVersion) -> bool:
    """Return whether a command line sets a training option to a value that `version` lacks."""
    current = TrainingOptions.from_json(version.options)
    return current.apply_changes(parse_option_changes(options)) != current


def run_training(options: CommandOptions) -> None:
    """Train a version, wait for any rescoring that follows, and print the version's report."""
    result: Any = wait_for_job(start_training(options=parse_option_changes(options))).result
    print_lines(describe_version(ModelVersion.objects.get(pk=result["version"])))


def describe_version(version: ModelVersion) -> Iterator[str]:
    """Yield the lines that report a trained version's status, options and evaluation."""
    firms = "coded firm" if version.firm_count == 1 else "coded firms"
    yield f"{version} learned from {version.firm_count:,} {firms} and is {version.status}."
    if version.reason:
        yield f"  {version.reason}"
    yield f"  Options: {_format_options(TrainingOptions.from_json(version.options))}"
    if version.settings.get("word_vectors") is False:
        yield (
            "  It reads text less well than it could, since it has no pretrained word knowledge. "
            "Unset FINBINS_PRETRAINED, or set it to the model's directory, and train again."
        )
    evaluation, automatic = version.evaluation, version.evaluation["automatic"]
    if evaluation["accuracy"] is not None:
        yield (
            f"  Its first suggestion is the recorded code for {evaluation['accuracy']:.1%} "
            "of firms that it did not learn from."
        )
    if automatic["share"]:
        yield (
            f"  It can code {automatic['share']:.0%} of such firms automatically, "
            f"with at most {automatic['target_error'] * 100:g}% of those wrong."
        )
    if automatic["message"]:
        yield f"  {automatic['message']}"
        for other in automatic["other_targets"]:
            if other["share"]:
                target_error, share = other["target_error"], other["share"]
                yield f"    --target-error {target_error:g} would code {share:.0%}"


def _format_options(options: TrainingOptions) -> str:
    arguments = [f"--target-error {options.target_error:g}"]
    if options.level is not None:
        arguments.append(f"--level {options.level}")
    if options.figures:
        arguments.append(f"--figures {','.join(options.figures)}")
    if options.totals:
        arguments.append(f"--totals {','.join(options.totals)}")
    return " ".join(arguments)
