"""Text reports of imports, the register and changes of scheme, for commands and pages."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from finbins_web.pipeline.scheme_change import RecodePreview
from finbins_web.pipeline.selectors import count_statuses
from finbins_web.register.models import Scheme
from finbins_web.register.schemes import get_scheme_index

_MAX_NAMES = 12
_STATUS_LABELS = {
    "unchallenged": "unchallenged: the recorded code stands",
    "flagged": "flagged: the recorded code is probably wrong",
    "auto_coded": "coded automatically",
    "needs_coding": "waiting for a coder to give a code",
    "decided": "decided by a coder",
    "uncodable": "found uncodable",
    "pending": "not scored yet",
}


def _format_names(names: list[str]) -> str:
    suffix = f" and {len(names) - _MAX_NAMES} more" if len(names) > _MAX_NAMES else ""
    return ", ".join(names[:_MAX_NAMES]) + suffix


def _format_count(count: int, plural: str) -> str:
    singular = re.sub("ies$", "y", plural).removesuffix("s")
    return f"{count:,} {singular if count == 1 else plural}"


def describe_import(name: str, result: Mapping[str, Any]) -> Iterator[str]:
    """Yield the lines that report the `result` of an `ImportJob` for the file `name`."""
    counts = sorted(result["counts"].items(), key=lambda pair: -pair[1])
    phrases = (_format_count(count, key.replace("_", " ")) for key, count in counts)
    yield f"Imported {name}: {', '.join(phrases)}."
    exclusions = result.get("left_out", {})
    headers_by_role = defaultdict(list)
    for column in result["columns"]:
        if column["header"] not in exclusions:
            role = "as named" if column["header"] == column["role"] else column["role"]
            headers_by_role[role, column["why"]].append(column["header"])
    for (role, reason), headers in headers_by_role.items():
        yield f"  {role:<14} {_format_names(headers)}" + (f" ({reason})" if reason else "")
    yield from _describe_exclusions(exclusions)
    yield from result["notes"]


def _describe_exclusions(exclusions: Mapping[str, str]) -> Iterator[str]:
    names_by_reason = defaultdict(list)
    for name, reason in exclusions.items():
        names_by_reason[reason].append(name)
    for reason, names in names_by_reason.items():
        yield f"  {'left out':<15}{_format_names(names)}: {reason} --use NAME keeps it."


def describe_retired_codes(scheme: Scheme) -> Iterator[str]:
    """Yield a line naming the retired codes of `scheme`, if it has any."""
    if retired := sorted(get_scheme_index(scheme).retired):
        yield f"Codes that {scheme} no longer lists are not suggested: {_format_names(retired)}."


def describe_register(scheme: Scheme) -> Iterator[str]:
    """Yield the firm count, and a line for each status."""
    counts = count_statuses(scheme)
    yield f"{_format_count(sum(counts.values()), 'firms')} in {scheme}:"
    for status, count in counts.items():
        yield f"  {count:>10,} {_STATUS_LABELS[status]}"


def describe_preview(preview: RecodePreview) -> Iterator[str]:
    """Yield the counts and the largest splits of a change of scheme."""
    yield f"From {preview.old_scheme} to {preview.new_scheme}:"
    yield f"  {preview.direct_count:>10,} firms have one successor, and take it"
    yield (
        f"  {preview.split_count:>10,} have several: the model suggests, and the unsure are queued"
    )
    yield f"  {preview.uncoded_count:>10,} have no code to start from"
    if preview.largest_splits:
        yield "The largest splits:"
    for code, firm_count, successors in preview.largest_splits:
        yield f"  {firm_count:>10,} {code}: {_format_names(successors)}"
