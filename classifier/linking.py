"""Record linkage: matches the entries of one register to the firms of another, with no shared key.

Records are normalized, blocking selects the few pairs worth comparing, and those pairs are scored.
"""

import re
from collections import Counter
from collections.abc import Callable, Container, Sequence
from enum import IntEnum
from typing import Any

import numpy as np
import polars as pl
from rapidfuzz import fuzz
from rapidfuzz.distance import OSA
from rapidfuzz.process import cpdist

_CANONICAL_WORDS = {
    "limited": "ltd",
    "company": "co",
    "corporation": "corp",
    "incorporated": "inc",
    "intl": "international",
    "int": "international",
    "bros": "brothers",
    "mgmt": "management",
    "svcs": "services",
    "number": "no",
    "street": "st",
    "saint": "st",
    "road": "rd",
    "avenue": "ave",
    "lane": "ln",
    "square": "sq",
}
_LEGAL_FORMS = ("ltd", "plc", "llp", "lp", "cic", "inc", "llc", "corp", "sa", "gmbh")
_IGNORED_WORDS = ("and", "the", "no", "", *_LEGAL_FORMS)

# A key that more firms share is uninformative, and would make the pair count quadratic.
_MAX_BLOCK_SIZE = 12
_HAS_NAME, _HAS_POSTCODE = pl.col("key") != "", pl.col("postcode") != ""

# Distinguishes sister companies: "Fund 1", "Fund II", "Fund B", "Fund Three".
_DESIGNATOR = re.compile(r"\d+|[a-z]|[ivx]+|one|two|three|four|five|six|seven|eight|nine|ten")
# Normalization removes or shortens these words, but not their misspellings.
_OPTIONAL_WORDS = ("limited", "company", "and", "the", *_LEGAL_FORMS)

RECORD_COLUMNS = ("name", "address", "postcode", "company_number")
_MAX_CANDIDATES = 3
_MIN_NAME_SIMILARITY, _MIN_ADDRESS_SIMILARITY = 80, 90  # rapidfuzz ratios, out of 100


class _NameMatch(IntEnum):
    DIFFERENT = 0
    SIMILAR = 1
    TYPO = 2
    EXACT = 3


def link_records(entries: pl.DataFrame, firms: pl.DataFrame) -> pl.DataFrame:
    """Return pairs of row indices, `entry` and `firm`, with the flag `is_match`.

    An entry has one match, or up to three candidates for a person to review, best first. Both
    frames have the text columns `RECORD_COLUMNS`. Company numbers decide when both records have
    one. Otherwise a match needs the same name, up to a typo, and no conflicting location.
    """
    entries, firms = normalize_records(entries), normalize_records(firms)
    pairs = _compare_pairs(find_candidate_pairs(entries, firms), entries, firms)
    name, location, same_number = pl.col("name_match"), pl.col("location"), pl.col("same_number")
    same_name = name >= _NameMatch.TYPO
    pairs = pairs.with_columns(
        score=100 * same_number
        + 10 * name
        + 4 * location
        + pl.col("same_form")
        + pl.col("same_address") / 2,
        is_sufficient=same_number | ((name + location >= 3) & same_name & ~pl.col("other_form")),
    ).filter(same_number | same_name | ((name > 0) & (location > 0)))
    is_best = pl.col("score") == pl.col("score").max().over("entry")
    is_only_best = is_best & (is_best.sum().over("entry") == 1)
    # When two entries select one firm, the worse match is probably its sister company.
    is_best_for_firm = (name == name.max().over("firm")) | same_number
    return (
        pairs.with_columns(is_match=pl.col("is_sufficient") & is_only_best & is_best_for_firm)
        .filter(pl.col("is_match") | ~pl.col("is_match").any().over("entry"))
        .sort("entry", "score", "firm", descending=[False, True, False])
        .filter(pl.int_range(pl.len()).over("entry") < _MAX_CANDIDATES)
        .select("entry", "firm", "is_match")
    )


def _tokenize_column(column: str) -> pl.Expr:
    return (
        pl.col(column)
        .fill_null("")
        .str.normalize("NFKD")
        .str.to_lowercase()
        .str.replace_all(r"[\p{M}'’.]", "")
        .str.replace_all("public limited company", "plc", literal=True)
        .str.replace_all("limited liability partnership", "llp", literal=True)
        .str.extract_all(r"\p{L}+|\p{N}+")
        .list.eval(pl.element().replace(_CANONICAL_WORDS))
    )


def normalize_records(records: pl.DataFrame) -> pl.DataFrame:
    """Return `row`, `address`, `postcode`, `number`, and three columns derived from the name.

    `form` is the name's legal form, `words` its other significant words, and `key` those sorted
    and joined. A missing value is "".
    """
    word = pl.element()
    number = pl.col("company_number").str.to_uppercase().str.replace_all(r"\W", "")
    return (
        records.select(
            words=_tokenize_column("name"),
            address=_tokenize_column("address").list.join(" "),
            postcode=pl.col("postcode").fill_null("").str.to_uppercase().str.replace_all(r"\W", ""),
            # Spreadsheets drop a company number's leading zeros.
            number=number.str.strip_chars_start("0").fill_null(""),
        )
        .with_columns(
            form=pl.col("words").list.filter(word.is_in(_LEGAL_FORMS)).list.last().fill_null(""),
            words=pl.col("words").list.filter(~word.is_in(_IGNORED_WORDS)),
        )
        .with_columns(key=pl.col("words").list.sort().list.join(" "))
        .with_row_index("row")
    )


def _hash_keys(records: pl.DataFrame, key: pl.Expr, condition: pl.Expr) -> pl.DataFrame:
    return records.filter(condition).select("row", block=key.hash())


def _explode_words(records: pl.DataFrame) -> pl.DataFrame:
    words = records.select("row", "postcode", word=pl.col("words").list.unique())
    return words.explode("word").drop_nulls()


def _hash_leave_one_out(records: pl.DataFrame) -> pl.DataFrame:
    """Hash each name without each word, to match a typo even when the other words are common."""
    hashed = _explode_words(records).with_columns(pl.col("word").hash() // 2**12)
    other_words = pl.col("word").sum().over("row") - pl.col("word")
    keys = [other_words, pl.struct(other_words, "postcode")]
    return pl.concat(hashed.select("row", block=key.hash()) for key in keys)


_BLOCKING_RULES: tuple[Callable[[pl.DataFrame], pl.DataFrame], ...] = (
    lambda records: _hash_keys(records, pl.col("number"), pl.col("number") != ""),
    lambda records: _hash_keys(records, pl.col("key"), _HAS_NAME),
    lambda records: _hash_keys(records, pl.struct("key", "postcode"), _HAS_NAME & _HAS_POSTCODE),
    lambda records: _hash_keys(records, pl.struct("key", "address"), _HAS_NAME),
    lambda records: _hash_keys(records, pl.col("words").list.join(""), _HAS_NAME),
    lambda records: _hash_keys(records, pl.col("postcode"), _HAS_POSTCODE),
    lambda records: _hash_keys(records, pl.col("address"), pl.col("address") != ""),
    lambda records: _hash_keys(
        _explode_words(records), pl.struct("word", "postcode"), _HAS_POSTCODE
    ),
    _hash_leave_one_out,
)


def find_candidate_pairs(entries: pl.DataFrame, firms: pl.DataFrame) -> pl.DataFrame:
    """Return the row indices, `entry` and `firm`, of normalized records that share a rare key."""
    pairs = []
    for rule in _BLOCKING_RULES:
        entry_keys = rule(entries).rename({"row": "entry"})
        firm_keys = rule(firms).rename({"row": "firm"}).join(entry_keys, on="block", how="semi")
        firm_keys = firm_keys.filter(pl.len().over("block") <= _MAX_BLOCK_SIZE)
        pairs.append(entry_keys.join(firm_keys, on="block").drop("block"))
    return pl.concat(pairs).unique()


def _compare_names(
    entry_words: Sequence[str], firm_words: Sequence[str], common_words: Container[str]
) -> _NameMatch:
    """Compare two normalized names. A word in `common_words` never counts as a typo of another."""
    extra = list((Counter(entry_words) - Counter(firm_words)).elements())
    missing = list((Counter(firm_words) - Counter(entry_words)).elements())
    designators = [
        list(filter(_DESIGNATOR.fullmatch, words)) for words in (entry_words, firm_words)
    ]
    entry_numbers, firm_numbers = (list(filter(str.isdigit, words)) for words in designators)
    if entry_numbers != firm_numbers and (
        len(entry_numbers) > 1 or set(entry_numbers).isdisjoint(firm_numbers)
    ):
        return _NameMatch.DIFFERENT
    if not extra and not missing:
        # Initials in another order name another firm: "A B Joinery" and "B A Joinery".
        entry_initials, firm_initials = ([w for w in words if len(w) == 1] for words in designators)
        return _NameMatch.EXACT if entry_initials == firm_initials else _NameMatch.SIMILAR
    if "".join(entry_words) == "".join(firm_words):
        return _NameMatch.EXACT
    if any(map(_DESIGNATOR.fullmatch, extra + missing)):
        return _NameMatch.DIFFERENT
    for word in extra:
        is_rare = word not in common_words
        intended = next((other for other in missing if _is_typo(word, other)), None)
        if intended and (is_rare or word.rstrip("s") == intended.rstrip("s")):
            missing.remove(intended)
        elif not (is_rare and any(OSA.distance(word, other) == 1 for other in _OPTIONAL_WORDS)):
            return _NameMatch.SIMILAR
    return _NameMatch.SIMILAR if missing or len(extra) > 2 else _NameMatch.TYPO


def _is_typo(word: str, intended: str) -> bool:
    # Three letters are likely initials, where one changed letter names another firm.
    return len(intended) > 3 and OSA.distance(word, intended) <= (2 if len(intended) > 8 else 1)


def _compare_pairs(pairs: pl.DataFrame, entries: pl.DataFrame, firms: pl.DataFrame) -> pl.DataFrame:
    """Drop implausible `pairs`, and add comparison columns. `location` is 1, 0 (unknown) or -1."""
    left, right = entries[pairs["entry"]], firms[pairs["firm"]]

    def is_comparable(column: str) -> pl.Series:
        return (left[column] != "") & (right[column] != "")

    def apply_scorer(scorer: Callable[..., Any], column: str) -> np.ndarray:
        return cpdist(left[column].to_list(), right[column].to_list(), scorer=scorer)

    same_number = is_comparable("number") & (left["number"] == right["number"])
    similar_name = pl.Series(
        (apply_scorer(fuzz.token_set_ratio, "key") >= _MIN_NAME_SIMILARITY)
        | (left["words"].list.join("") == right["words"].list.join("")).to_numpy()
        | (apply_scorer(OSA.distance, "key") <= 1)
    )
    is_plausible = same_number | (~is_comparable("number") & is_comparable("key") & similar_name)
    pairs, left, right = (frame.filter(is_plausible) for frame in (pairs, left, right))

    word_counts = firms["words"].explode().drop_nulls().value_counts()
    common_words = set(word_counts.filter(pl.col("count") > 2)["words"])
    name_pairs = zip(left["words"].to_list(), right["words"].to_list(), strict=True)
    name_matches = [_compare_names(*pair, common_words).value for pair in name_pairs]
    has_postcodes, has_addresses = is_comparable("postcode"), is_comparable("address")
    postcode_distance = pl.Series(apply_scorer(OSA.distance, "postcode"))
    address_similarity = pl.Series(apply_scorer(fuzz.token_set_ratio, "address"))
    same_address = has_addresses & (address_similarity >= _MIN_ADDRESS_SIMILARITY)
    same_location = (has_postcodes & (postcode_distance == 0)) | (
        same_address & (~has_postcodes | (postcode_distance <= 2))
    )
    other_location = (
        ~same_location & ~same_address & (has_postcodes | has_addresses) & (postcode_distance != 1)
    )
    return pairs.with_columns(
        same_number=same_number.filter(is_plausible),
        name_match=pl.Series(name_matches, dtype=pl.Int32),
        location=same_location.cast(pl.Int32) - other_location.cast(pl.Int32),
        same_address=same_address,
        same_form=left["form"] == right["form"],
        other_form=is_comparable("form") & (left["form"] != right["form"]),
    )
