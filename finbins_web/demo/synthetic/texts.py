"""The text fields of synthetic firms: descriptions, names, addresses and permissions.

Strings come from vocabulary.toml, whose lists are separated by "|". `industries` and
`secondary_industries` hold one industry index per firm.
"""

import tomllib
from collections.abc import Sequence
from functools import cache
from importlib.resources import files
from typing import Any

import numpy as np
import polars as pl

from finbins_web.demo.synthetic.industries import CODES, INDUSTRIES

CHANNELS = ("formal", "casual")
_POSTCODE_LETTERS = "|".join("ABDEFGHJLNPQRSTUWXYZ")


def sample_descriptions(
    rng: np.random.Generator, industries: np.ndarray, secondary_industries: np.ndarray, channel: int
) -> pl.Series:
    """Return each firm's activity description in the style `CHANNELS[channel]`, or null."""
    style, count = CHANNELS[channel], len(industries)
    phrases = _load_vocabulary()[style]
    primary = _sample_by_code(rng, style, industries)
    secondary = _sample_by_code(rng, style, secondary_industries)
    conjunction = sample_strings(rng, phrases["joins"], count)
    activity = replace_randomly(rng, 0.08, primary + conjunction + secondary, primary)
    activity = replace_randomly(rng, 0.03, secondary + conjunction + primary, activity)
    # Some firms state only their secondary activity, or only their industry family.
    activity = replace_randomly(rng, 0.01, secondary, activity)
    activity = replace_randomly(rng, 0.08, _sample_by_family(rng, style, industries), activity)
    text = sample_strings(rng, phrases["openings"], count) + activity
    text += sample_strings(rng, phrases["closings"], count)
    text = replace_randomly(rng, 0.05, sample_strings(rng, phrases["vague"], count), text)
    if style == "formal":
        text = text.str.slice(0, 1).str.to_uppercase() + text.str.slice(1)
        text = replace_randomly(rng, 0.05, text.str.to_uppercase(), text)
    text = _add_typos(rng, 0.08 if style == "formal" else 0.2, text)
    return replace_randomly(rng, 0.05, None, text)


def sample_identities(
    rng: np.random.Generator, industries: np.ndarray, group_heads: np.ndarray, in_series: np.ndarray
) -> pl.DataFrame:
    """Return `name`, `address`, `postcode` and `legal_status`. Names use invented place names.

    `group_heads` has the row of the first firm in each firm's group, whose name stem and address it
    shares. Firms with `in_series` set differ from that firm only by a number.
    """
    count, rows = len(industries), np.arange(len(industries))
    words = _load_vocabulary()["names"]
    stem = _sample_place_names(rng, count)
    long_stem = stem + " " + sample_strings(rng, words["seconds"], count)
    stem = replace_randomly(rng, 0.7, long_stem, stem)
    activity = _sample_by_code(rng, "names", industries)
    activity = replace_randomly(rng, 0.35, _sample_by_family(rng, "names", industries), activity)
    activity = replace_randomly(rng, 0.35, sample_strings(rng, words["neutral"], count), activity)
    source_rows = np.where(in_series, group_heads, rows)
    name = stem.gather(group_heads) + " " + activity.gather(source_rows)
    status = _sample_by_family(rng, "statuses", industries).gather(source_rows)
    is_duplicate = ~pl.DataFrame({"head": group_heads, "name": name}).select(
        pl.struct(pl.all()).is_first_distinct()
    )[:, 0]
    numbered_name = name + " " + _to_strings(rows - group_heads + 1)
    name = replace_where(in_series | is_duplicate.to_numpy(), numbered_name, name)
    suffix = sample_strings(rng, " Ltd| Ltd| Ltd| Limited| Limited| Limited| Limited| plc", count)
    suffix = status.replace_strict({"Partnership": " LLP"}, default="").zip_with(
        status != "Company", suffix.gather(source_rows)
    )
    return _sample_addresses(rng, count)[group_heads].select(
        name=name + suffix, address="address", postcode="postcode", legal_status=status
    )


def _sample_place_names(rng: np.random.Generator, count: int) -> pl.Series:
    words = _load_vocabulary()["names"]
    prefixes = sample_strings(rng, words["beginnings"], count)
    return prefixes + sample_strings(rng, words["endings"], count)


def _sample_addresses(rng: np.random.Generator, count: int) -> pl.DataFrame:
    words = _load_vocabulary()["names"]
    town_and_area = sample_strings(rng, words["towns"], count).str.split(" ").list
    street = _sample_place_names(rng, count) + " " + sample_strings(rng, words["streets"], count)
    address = _to_strings(rng.geometric(0.03, count)) + " " + street + ", " + town_and_area.first()
    outward = town_and_area.last() + _to_strings(rng.integers(1, 21, count))
    inward = _to_strings(rng.integers(10, size=count))
    for _ in range(2):
        inward += sample_strings(rng, _POSTCODE_LETTERS, count)
    return pl.DataFrame({"address": address, "postcode": outward + " " + inward})


def _to_strings(numbers: np.ndarray) -> pl.Series:
    return pl.Series(numbers).cast(pl.String)


def sample_regulated_mask(rng: np.random.Generator, industries: np.ndarray) -> np.ndarray:
    """Return whether the regulator lists each firm."""
    rates = np.array([_load_vocabulary()["codes"][code]["regulated"] for code in CODES])
    return rng.random(len(industries)) < rates[industries]


def sample_permissions(
    rng: np.random.Generator,
    firms: pl.DataFrame,
    industries: np.ndarray,
    secondary_industries: np.ndarray,
) -> pl.DataFrame:
    """Return the regulator's file: a row per firm and permission, with its own spellings."""
    typical = [_load_vocabulary()["codes"][code]["permissions"].split("|") for code in CODES]
    names = sorted({name for permissions in typical for name in permissions})
    rates = np.array([[0.65 * (name in permissions) for name in names] for permissions in typical])
    probabilities = rates[industries] + 0.2 * rates[secondary_industries] + 0.01
    draws = rng.random(probabilities.shape) / probabilities
    # The row minimum gives every firm at least one permission.
    rows, columns = np.nonzero((draws < 1) | (draws == draws.min(axis=1, keepdims=True)))
    address, postcode = firms["address"], firms["postcode"]
    abbreviated = address.str.replace_many([" Street", " Road"], [" St", " Rd"])
    unspaced = postcode.str.replace(" ", "")
    entries = firms.select(
        "regulator_id",
        name=_perturb_names(rng, firms["name"]),
        address=_add_typos(rng, 0.05, replace_randomly(rng, 0.5, abbreviated, address)),
        postcode=replace_randomly(rng, 0.03, None, replace_randomly(rng, 0.2, unspaced, postcode)),
        company_number=replace_randomly(rng, 0.5, None, firms["company_number"]),
    )
    return entries[rows].insert_column(4, pl.Series("permission", names).gather(columns))


def _perturb_names(rng: np.random.Generator, names: pl.Series) -> pl.Series:
    synonyms = names.str.replace_many([" Ltd", " Limited", "&"], [" Limited", " Ltd", "and"])
    names = replace_randomly(rng, 0.5, synonyms, names)
    names = replace_randomly(rng, 0.05, names.str.replace(r" (Ltd|Limited|plc|LLP)$", ""), names)
    names = replace_randomly(rng, 0.04, names.str.replace(r"^(\w+) (\w+) ", "$2 $1 "), names)
    names = _add_typos(rng, 0.1, names)
    return replace_randomly(rng, 0.3, names.str.to_uppercase(), names)


@cache
def _load_vocabulary() -> dict[str, Any]:
    return tomllib.loads((files(__package__) / "vocabulary.toml").read_text(encoding="utf-8"))


def sample_strings(rng: np.random.Generator, choices: str, count: int) -> pl.Series:
    """Return `count` items of the list `choices`, drawn uniformly."""
    options = pl.Series(choices.split("|"))
    return options.gather(rng.integers(len(options), size=count))


def _sample_by_code(rng: np.random.Generator, key: str, industries: np.ndarray) -> pl.Series:
    """Return an item of the list `key` of each industry index in `industries`."""
    codes = _load_vocabulary()["codes"]
    return _sample_from_lists(
        rng, [codes[industry.code][key] for industry in INDUSTRIES], industries
    )


def _sample_by_family(rng: np.random.Generator, key: str, industries: np.ndarray) -> pl.Series:
    """Return an item of the list `key` of the family of each industry index in `industries`."""
    families = _load_vocabulary()["families"]
    lists = [families[industry.family][key] for industry in INDUSTRIES]
    return _sample_from_lists(rng, lists, industries)


def _sample_from_lists(
    rng: np.random.Generator, lists: Sequence[str], list_indices: np.ndarray
) -> pl.Series:
    """Return an item of `lists[i]` for each i in `list_indices`. Earlier items are likelier."""
    lengths = np.array([choices.count("|") + 1 for choices in lists])
    starts = np.cumsum(lengths) - lengths
    offsets = (rng.random(len(list_indices)) ** 1.3 * lengths[list_indices]).astype(int)
    return pl.Series("|".join(lists).split("|")).gather(starts[list_indices] + offsets)


def replace_where(
    mask: np.ndarray, replacement: pl.Series | str | None, values: pl.Series
) -> pl.Series:
    """Return `values`, with `replacement` where `mask` is true."""
    expression = pl.when(pl.Series(mask)).then(pl.lit(replacement)).otherwise(values)
    return pl.select(expression).to_series()


def replace_randomly(
    rng: np.random.Generator, rate: float, replacement: pl.Series | str | None, values: pl.Series
) -> pl.Series:
    """Return `values`, with `replacement` in each row with probability `rate`."""
    return replace_where(rng.random(len(values)) < rate, replacement, values)


def _add_typos(rng: np.random.Generator, rate: float, texts: pl.Series) -> pl.Series:
    """Delete, double or transpose a character, never a digit, in the fraction `rate` of `texts`."""
    index_counts = np.maximum(texts.str.len_chars().fill_null(0).to_numpy().astype(int) - 2, 0)
    frame = pl.DataFrame(
        {
            "text": texts,
            "index": 1 + (rng.random(len(texts)) * index_counts).astype(int),
            "kind": np.where(rng.random(len(texts)) < rate, rng.integers(3, size=len(texts)), -1),
        }
    )
    text, index, kind = pl.col("text"), pl.col("index"), pl.col("kind")
    a, b = text.str.slice(index, 1), text.str.slice(index + 1, 1)
    typo = pl.when(kind == 0).then(b).when(kind == 1).then(a + a + b).otherwise(b + a)
    misspelled = text.str.slice(0, index) + typo + text.str.slice(index + 2)
    has_typo = (kind >= 0) & ~(a + b).str.contains(r"\d")
    return frame.select(pl.when(has_typo).then(misspelled).otherwise(text)).to_series()
