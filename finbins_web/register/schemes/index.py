"""Read-only views of a scheme's codes, for parsers, pages and models."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from functools import lru_cache

from classifier.hierarchy import CodeTree, count_digits
from finbins_web.register.models import Code, IndexPhrase, Scheme
from finbins_web.tables.schema import CodeType

_SECTION_START = re.compile(
    r"\b(?:(?:this|the) (?:sub-?)?(?:class|group|division|section|industry)|it)"
    r" (?:also )?(?:includes|comprises|covers|(?P<excludes>excludes|does not include))"
    r"(?: also)?\b:?",
    re.IGNORECASE,
)
_ITEM_SEPARATOR = re.compile(r"(?:^|\s)[-–*]\s|;|\n|(?<=[a-z)]{2})\.\s+(?=[A-Z])")
_CROSS_REFERENCE = re.compile(
    r"\b(?:see|classified (?:in|to|under)|exclude[sd]|not included?|do(?:es)? not)\b", re.IGNORECASE
)
_EXCLUSION_CLAUSE = re.compile(
    r"\((?:except|excluding|other than|not including)\b[^)]*\)"
    r"|\b(?:except|excluding|other than|not including)\b.*",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class SchemeIndex:
    """Lookups of codes as displayed. They include retired codes, to which firms still refer."""

    ids: Mapping[str, int]
    codes: Mapping[int, str]
    titles: Mapping[str, str]
    parents: Mapping[str, str | None]
    # The lowest level, without its retired codes.
    leaves: frozenset[str]
    non_trading: frozenset[str]
    retired: frozenset[str]
    # By code id: its highest ancestor that contains a digit. A section maps to itself.
    divisions: Mapping[int, str]
    column_type: CodeType
    # Only codes and titles. `build_code_tree` adds the phrases that models train on.
    tree: CodeTree


def get_scheme_index(scheme: Scheme) -> SchemeIndex:
    """Return the index of `scheme`, which each process caches by `scheme.revision`."""
    return _load_scheme_index(scheme, scheme.revision, scheme.created_at)


def get_code_type(scheme: Scheme) -> CodeType:
    """Return the type of a column of codes of `scheme`. The scheme `own` accepts any code."""
    if scheme.origin == Scheme.Origin.OWN:
        return CodeType(None, scheme_name=scheme.name)
    return get_scheme_index(scheme).column_type


def build_code_tree(scheme: Scheme) -> CodeTree:
    """Return the tree with training phrases, from notes and the index but not from exclusions."""
    index = get_scheme_index(scheme)
    notes = scheme.codes.filter(retired=False).values_list("code", "notes", "includes")
    activities = IndexPhrase.objects.filter(code__scheme=scheme, code__retired=False)
    phrases = [(code, p) for code, *texts in notes for text in texts for p in split_note(text)]
    phrases += sorted(activities.values_list("code__code", "text"))
    never_suggested = index.non_trading | index.retired
    return CodeTree(index.parents, index.titles, tuple(dict.fromkeys(phrases)), never_suggested)


def split_note(note: str) -> list[str]:
    """Split an explanatory note into phrases for the activities that its code includes.

    An item with bullets gives its introduction, then the introduction with each bullet.

    >>> split_note("This class includes: - growing of nuts such as: • almonds - rice, see 01.12")
    ['growing of nuts', 'growing of nuts almonds']
    """
    # The split returns each section's `excludes` group before its text.
    first_section, *parts = _SECTION_START.split(note)
    sections = zip(parts[::2], parts[1::2], strict=True)
    phrases = []
    for section in [first_section, *(text for excludes, text in sections if not excludes)]:
        for item in _ITEM_SEPARATOR.split(section.replace("\n•", "•")):
            introduction, *bullets = map(_clean_phrase, item.split("•"))
            phrases += [introduction, *(f"{introduction} {b}".strip() for b in bullets if b)]
    return [phrase for phrase in phrases if len(phrase) > 2]


def _clean_phrase(text: str) -> str:
    if _CROSS_REFERENCE.search(text):
        return ""
    phrase = " ".join(_EXCLUSION_CLAUSE.sub("", text).split()).rstrip(" ,.:")
    return re.sub(r"(?:such as|for example|e\.g)$", "", phrase).rstrip(" ,")


@lru_cache(maxsize=8)
def _load_scheme_index(scheme: Scheme, revision: int, created_at: datetime) -> SchemeIndex:
    """`revision` and `created_at` serve only as the cache key."""
    fields = ("id", "code", "title", "parent_id", "is_leaf", "padded", "non_trading", "retired")
    rows = list(Code.objects.filter(scheme=scheme).values_list(*fields, named=True))
    codes = {row.id: row.code for row in rows}
    titles = {row.code: row.title for row in rows}
    parents = {row.code: codes.get(row.parent_id) for row in rows}
    tree = CodeTree(parents, titles)
    return SchemeIndex(
        ids={row.code: row.id for row in rows},
        codes=codes,
        titles=titles,
        parents=parents,
        leaves=frozenset(row.code for row in rows if row.is_leaf and not row.retired),
        non_trading=frozenset(row.code for row in rows if row.non_trading),
        retired=frozenset(row.code for row in rows if row.retired),
        divisions={
            pk: next(filter(count_digits, tree.get_path(code)), code) for pk, code in codes.items()
        },
        column_type=CodeType(titles, frozenset(r.code for r in rows if r.padded), scheme.name),
        tree=tree,
    )
