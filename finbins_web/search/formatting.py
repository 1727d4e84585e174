"""Format a search's plan and results for pages and the command."""

from collections.abc import Iterator
from typing import Any

from finbins_web.search.models import Search
from finbins_web.search.selectors import get_test_result

_TIME_UNITS = (("years", 365 * 86400), ("days", 86400), ("h", 3600), ("min", 60))


def format_level(level: int) -> str:
    """Format a digit count. Level 0 is that of a scheme whose codes have no digits."""
    return f"{level} digit{'s' * (level != 1)}" if level else "the codes as given"


def format_duration(seconds: float) -> str:
    """Format `seconds` in the largest unit of which there are at least two."""
    for unit, unit_seconds in _TIME_UNITS:
        if seconds >= 2 * unit_seconds:
            return f"{seconds / unit_seconds:,.0f} {unit}"
    return f"{seconds:.0f} s" if seconds >= 1 else "under 1 s"


def format_accuracy(result: dict[str, Any]) -> str:
    """Format the `accuracy` and `interval` of `result` as in `48.0% (44.2 to 51.8)`."""
    low, high = result["interval"]
    return f"{result['accuracy']:.1%} ({100 * low:.1f} to {100 * high:.1f})"


def format_plan(search: Search) -> Iterator[str]:
    """Yield the lines that describe the planned `search` and its estimated time."""
    yield f"Searching {len(search.figures):,} figures."
    yield from search.notes
    for size in search.sizes:
        yield (
            f"At {format_level(size['level'])}: {size['firms']:,} firms in {size['codes']:,} "
            f"codes, with {size['test_firms']:,} more held out."
        )
        for state in search.get_requested_states():
            if state.level == size["level"]:
                method = "exhaustive" if state.is_exhaustive else "beam search, not exhaustive"
                yield (
                    f"  {state.configuration:<5}{state.candidate_count:>19,} candidates  "
                    f"{format_duration(state.estimated_seconds):>9}  {method}"
                )
    duration = format_duration(search.estimated_seconds)
    yield f"Estimated time: {duration} of one core, shared among the workers."


def format_summary(summary: dict[str, Any]) -> Iterator[str]:
    """Yield the lines that list the accuracies in `summary`, by level."""
    for level in summary["levels"]:
        yield f"Accuracy at {format_level(level['level'])}, {level['test_firms']:,} held-out firms:"
        for result in summary["searches"]:
            if result["level"] == level["level"]:
                accuracy = format_accuracy(get_test_result(result))
                suffix = "" if result["exhaustive"] else "  (not exhaustive)"
                yield f"  {result['configuration']:<13}{accuracy:<22}{result['best']}{suffix}"
        yield f"  {'largest code':<13}{format_accuracy(level['majority'])}"
        yield f"  {'all figures':<13}{format_accuracy(level['all_figures'])}"
