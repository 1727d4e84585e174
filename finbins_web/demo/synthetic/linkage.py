"""Record-linkage data with a ground truth: given names, with synthetic addresses and typos."""

import random
import string

import polars as pl

_SYNONYMS = [(" LTD", " LIMITED"), (" LIMITED", " LTD."), (" & ", " AND "), (" AND ", " & ")]
_STREETS = ["HIGH STREET", "STATION ROAD", "MILL LANE", "CHURCH STREET", "PARK AVENUE"]


def generate_linkage_data(
    names: list[str], entry_count: int, seed: int
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Return entries and firms for the upper-case `names`. An entry's `truth` is its firm's row.

    A fifth of the entries have no firm. Names with the same first two words share an address, as
    sister companies do, and a tenth of all names share twenty, as clients of formation agents do.
    """
    rng = random.Random(seed)
    address_ids: dict[str, int] = {}
    records = []
    for name in names:
        has_agent = rng.random() < 0.1
        address_id = rng.randrange(20) if has_agent else rng.randrange(20, 20 + len(names) // 3)
        address_id = address_ids.setdefault(" ".join(name.split()[:2]), address_id)
        records.append((name, *_generate_address(address_id)))
    rng.shuffle(records)
    unmatched_count = entry_count // 5
    entry_rows = [
        (*_perturb_record(*record, rng), row - unmatched_count if row >= unmatched_count else None)
        for row, record in enumerate(records[:entry_count])
    ]
    columns = ["name", "address", "postcode"]
    entries = pl.DataFrame(entry_rows, [*columns, "truth"], orient="row", infer_schema_length=None)
    firms = pl.DataFrame(records[unmatched_count:], columns, orient="row")
    no_number = pl.lit("").alias("company_number")
    return entries.with_columns(no_number), firms.with_columns(no_number)


def _generate_address(address_id: int) -> tuple[str, str]:
    rng = random.Random(address_id)
    letters = "".join(rng.choices(string.ascii_uppercase, k=4))
    postcode = f"{letters[:2]}{rng.randint(1, 99)} {rng.randint(1, 9)}{letters[2:]}"
    return f"{rng.randint(1, 200)} {rng.choice(_STREETS)}", postcode


def _perturb_record(
    name: str, address: str, postcode: str, rng: random.Random
) -> tuple[str, str, str]:
    if rng.random() < 0.5:
        name = next((name.replace(old, new) for old, new in _SYNONYMS if old in name), name)
    if rng.random() < 0.1:
        first_word, _, rest = name.partition(" ")
        name = f"{rest}, {first_word}"
    if rng.random() < 0.25:
        name = _add_typo(name, rng)
    if rng.random() < 0.3:
        address = address.replace("STREET", "ST").replace("ROAD", "RD")
    if rng.random() < 0.05:
        postcode = rng.choice(["", _add_typo(postcode, rng)])
    return name.title(), address, postcode.replace(" ", "") if rng.random() < 0.3 else postcode


def _add_typo(text: str, rng: random.Random) -> str:
    """Delete, double, replace or transpose one letter of `text`."""
    letter_indices = [index for index, character in enumerate(text) if character.isalpha()]
    if not letter_indices:
        return text
    i = rng.choice(letter_indices)
    replacements = ["", text[i] * 2, rng.choice(string.ascii_uppercase)]
    transposed = text[:i] + text[i + 1 : i + 2] + text[i] + text[i + 2 :]
    return rng.choice([*(text[:i] + new + text[i + 1 :] for new in replacements), transposed])
