"""Change the register's scheme. Codes in the old scheme are kept unchanged."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from django.db import transaction
from django.db.models import Count
from django.utils import timezone

from finbins_web.core.exceptions import ConflictError, InvalidInputError
from finbins_web.core.locks import AdvisoryLock, acquire_transaction_lock
from finbins_web.register.models import CodeSource, Coding, Firm, Scheme
from finbins_web.register.schemes import correspondence, get_scheme_index
from finbins_web.register.schemes.builder import CodeEntry
from finbins_web.register.schemes.storage import edit_scheme
from finbins_web.register.services.codes import assign_codes
from finbins_web.review.models import Case
from finbins_web.tables.options import ReadOptions

# Select (firm id, its code's only successor), or a null code if a coder found it uncodable.
_DIRECT_MAPPINGS_SQL = """
    SELECT firm_id, only_successor.id FROM register_coding AS old_coding
    LEFT JOIN (
        SELECT old_id, min(new_id) AS id FROM register_successor
        JOIN register_code AS new ON new.id = new_id AND new.scheme_id = %(scheme)s
        GROUP BY old_id HAVING count(*) = 1
    ) AS only_successor ON old_id = old_coding.code_id
    WHERE old_coding.scheme_id = (SELECT predecessor_id FROM register_scheme WHERE id = %(scheme)s)
      AND old_coding.source = %(source)s
      AND (only_successor.id IS NOT NULL
           OR (old_coding.source = 'coder' AND old_coding.code_id IS NULL))
      AND NOT EXISTS (
          SELECT FROM register_coding WHERE firm_id = old_coding.firm_id AND scheme_id = %(scheme)s
      )
"""


@dataclass(frozen=True)
class RecodePreview:
    """The numbers of firms whose old code has one successor, has several, or is missing."""

    old_scheme: Scheme
    new_scheme: Scheme
    direct_count: int
    split_count: int
    uncoded_count: int
    largest_splits: list[tuple[str, int, list[str]]]
    """The label, firm count and successors of the ten split codes with the most firms."""


@transaction.atomic
def prepare_recoding(
    *, new_scheme: Scheme, table: Path | None = None, options: ReadOptions | None = None
) -> RecodePreview:
    """Store the correspondence to `new_scheme`, and preview its effect. No firm changes.

    It is read from the file `table` with `options`; without one, a stored or built-in one is used.
    """
    old_scheme = _get_outgoing_scheme(new_scheme)
    if table:
        successors = correspondence.read_successors(
            old_scheme, new_scheme, table, options or ReadOptions()
        )
    else:
        successors = correspondence.load_successors(old_scheme, new_scheme)
        successors = successors or correspondence.get_built_in_successors(old_scheme, new_scheme)
    successors = {**successors, **_copy_non_trading_codes(old_scheme, new_scheme)}
    codings = Coding.objects.filter(scheme=old_scheme, code__isnull=False)
    firm_counts = Counter(dict(codings.values_list("code__code").annotate(Count("firm"))))
    if missing := sorted(firm_counts.keys() - successors.keys()):
        raise InvalidInputError(
            f"The correspondence has no successor for {len(missing)} of the codes in use: "
            f"{', '.join(missing[:20])}. Add them to the table."
        )
    correspondence.store_successors(old_scheme, new_scheme, successors)
    split_counts = Counter(
        {code: count for code, count in firm_counts.items() if len(successors[code]) > 1}
    )
    titles = get_scheme_index(old_scheme).titles
    return RecodePreview(
        old_scheme,
        new_scheme,
        direct_count=firm_counts.total() - split_counts.total(),
        split_count=split_counts.total(),
        uncoded_count=Firm.objects.count() - firm_counts.total(),
        largest_splits=[
            (f"{code} {titles[code]}", count, sorted(successors[code]))
            for code, count in split_counts.most_common(10)
        ],
    )


def _get_outgoing_scheme(new_scheme: Scheme) -> Scheme:
    old_scheme = Scheme.get_current()
    if not old_scheme:
        raise ConflictError(
            "The register is empty. Import firms with --scheme to start in that scheme."
        )
    if old_scheme == new_scheme:
        raise ConflictError(f"The register is already in {new_scheme}.")
    if Coding.objects.filter(scheme=new_scheme).exists():
        raise ConflictError(
            f"The register has left {new_scheme}. For its codes: export --scheme {new_scheme.key}"
        )
    return old_scheme


def _copy_non_trading_codes(old_scheme: Scheme, new_scheme: Scheme) -> correspondence.Successors:
    """Add the non-trading codes to `new_scheme` as their own successors: they never change."""
    index = get_scheme_index(old_scheme)
    with edit_scheme(new_scheme) as revision:
        for code in sorted(index.non_trading - revision.builder.entries.keys()):
            revision.builder.add_entry(CodeEntry(code, index.titles[code], non_trading=True))
    return {code: frozenset([code]) for code in index.non_trading}


@transaction.atomic
def change_scheme(*, new_scheme: Scheme) -> int:
    """Make `new_scheme` current, map the codes that have one successor, and return their count."""
    acquire_transaction_lock(AdvisoryLock.SCHEME_CHANGE)
    old_scheme = _get_outgoing_scheme(new_scheme)
    now = timezone.now()
    # Closing the cases first waits for decisions in progress, and prevents later ones.
    Case.objects.open().filter(scheme=old_scheme).update(closed_at=now)
    Scheme.objects.filter(pk=old_scheme.pk).update(is_current=False)
    Scheme.objects.filter(pk=new_scheme.pk).update(
        is_current=True, predecessor=old_scheme, adopted_at=now
    )
    reason = f"The only successor of its code in {old_scheme}"
    return sum(
        assign_codes(_DIRECT_MAPPINGS_SQL, scheme=new_scheme, source=source, reason=reason)
        for source in CodeSource
    )
