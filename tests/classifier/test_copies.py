from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from fixtures.registers import TITLES_AND_WORDS, build_code_tree, generate_coded_firms

from classifier import CodeTree, FirmBatch
from classifier.copies import find_copies

REGISTER = generate_coded_firms(600, error_rate=0.05)
CODES = np.array(REGISTER.codes)
RNG = np.random.default_rng(7)
UNIFORM, SIZE_BAND, SHUFFLED = RNG.random(600), RNG.integers(0, 4, 600), RNG.permutation(CODES)
DIVISION = np.array([code[:2] for code in CODES])
CODE_INDEX = np.unique(CODES, return_inverse=True)[1]

LEAKY_COLUMNS = {
    "the code": CODES,
    "as a number": CODES.astype(float),
    "with a point": CODES.astype(float) / 100,
    "padded": CODES.astype(float) * 10,
    "stale": np.where(UNIFORM < 0.3, SHUFFLED, CODES),
    "for a few firms": np.where(UNIFORM < 0.05, CODES.astype(float), np.nan),
    "coarser": DIVISION.astype(float),
    "its title": np.array([TITLES_AND_WORDS[code][0].upper() for code in CODES]),
    "in a label": np.where(UNIFORM < 0.3, "unknown", np.char.add("SIC ", CODES)),
    "another scheme": np.array(list("WXYZ"))[CODE_INDEX],
    "sampling cell": np.char.add(np.array(list("WXYZ"))[CODE_INDEX], SIZE_BAND.astype(str)),
    "numbered cell": (CODE_INDEX * 4 + SIZE_BAND + 101).astype(float),
    "form": np.where(np.isin(CODES, ["6419", "6511"]), "A", "B"),
    "form by size": np.char.add(np.where(CODE_INDEX % 2, "A", "B"), (SIZE_BAND > 1).astype(str)),
}
LEGITIMATE_COLUMNS = {
    "nearly unique": np.array([f"firm {row // 2 if row < 20 else row}" for row in range(600)]),
    "serial number": np.arange(6000.0, 6600.0),
    "constant": np.full(600, "64"),
    "region": SIZE_BAND.astype(str),
    "right four times in five": np.array(list("WXYZ"))[
        np.where(UNIFORM < 0.2, SIZE_BAND, CODE_INDEX)
    ],
    "only some banks": np.where((CODES == "6419") & (UNIFORM < 0.3), "society", "company"),
    "branches": np.where(REGISTER.truth == "6419", RNG.integers(5, 60, 600), 0).astype(float),
    "only banks have it": np.where(CODES == "6419", UNIFORM * 1e6, np.nan),
}


def find_copies_with_column(column):
    if column.dtype.kind == "f":
        firms = FirmBatch.from_columns(REGISTER.firms.references, figures={"feature": column})
    else:
        firms = replace(REGISTER.firms, categories={"feature": column.tolist()})
    return list(find_copies(firms, REGISTER.codes, build_code_tree()))


@pytest.mark.parametrize("kind", LEAKY_COLUMNS)
def test_find_copies_detects_column_derived_from_code(kind):
    assert find_copies_with_column(LEAKY_COLUMNS[kind]) == ["feature"]


@pytest.mark.parametrize("kind", LEGITIMATE_COLUMNS)
def test_find_copies_ignores_legitimate_column(kind):
    assert find_copies_with_column(LEGITIMATE_COLUMNS[kind]) == []


def test_find_copies_detects_question_specific_to_leaky_form():
    answers = np.where((LEAKY_COLUMNS["form"] == "A") & (UNIFORM < 0.5), UNIFORM, np.nan)
    figures = {"Assets": UNIFORM + 1, "Cash": UNIFORM + 2, "q1": answers}
    firms = FirmBatch.from_columns(REGISTER.firms.references, figures=figures)
    assert find_copies(firms, REGISTER.codes, build_code_tree()) == {}
    firms = replace(firms, categories={"FormType": LEAKY_COLUMNS["form"].tolist()})
    assert set(find_copies(firms, REGISTER.codes, build_code_tree())) == {"FormType", "q1"}


@pytest.mark.parametrize(
    ("file", "copy"), [("us_listed_2017_2021", "code_earlier"), ("sec_xbrl_2010", "code_2021")]
)
def test_find_copies_detects_only_other_code_in_real_files(shared, file, copy):
    table = pl.read_csv(shared / "data" / "firms" / f"{file}.csv.gz", infer_schema=False)
    table = table.unique("firm_id", keep="last", maintain_order=True)
    names = [copy, *table.columns[table.columns.index("description") + 1 :]]
    firms = FirmBatch.from_columns(
        table["firm_id"].to_list(),
        categories={"name": table["name"].to_list()},
        figures={name: table[name].cast(float).to_numpy() for name in names},
    )
    codes = table["code"].to_list()
    assert list(find_copies(firms, codes, CodeTree.from_prefixes(codes))) == [copy]
