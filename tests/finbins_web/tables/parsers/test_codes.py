import csv

import pytest

from finbins_web.tables.schema import CodeType

NACE = "01 01.1 01.11 01.6 01.61 12 12.0 12.00 16.1 16.10 64 64.1 64.19 64.2 64.20"


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["64.19", "64.19/1", "64191 - Banks", "64191.0", "k"], "6419 64191 64191 64191 K"),
        (["64.19/1 Banks", "K - Finance", '="01110"', "65.11"], "64191 K 01110 65110"),
        (["1110", "64191", "12000"], "01110 64191 12000"),
        (["1610", "64191"], "01610 64191"),
        (["1610.0", "64191.0"], "01610 64191"),
        (["1610", "1110"], "01610 01110"),
        (["1610", "6419", "161"], "16100 6419 01610"),
        (["161", "641"], "161 641"),
        (["16.10", "64191"], "16100 64191"),
        (["1.61", "16.1", "64.19", "64.2", "12"], "01610 16100 6419 6420 12000"),
        (["01110", "64191", "161", "16", "642", "6420"], "01110 64191 161 16 642 6420"),
    ],
)
def test_code_parser_resolves_sic_codes_by_their_column(read_rows, build_csv, cells, expected):
    assert read_rows(build_csv(code=cells))["code"].to_list() == expected.split()


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["64.2", "64.19", "1.11", "12.0"], "64.20 64.19 01.11 12.00"),
        (["64,2", "64,19"], "64.20 64.19"),
        (["64.2", "64.1"], "64.2 64.1"),
        (["64.2", "64.20", "64.19"], "64.2 64.20 64.19"),
        (["6419", "111", "64.0"], "64.19 01.11 64"),
    ],
)
def test_code_parser_resolves_dotted_codes_by_their_column(
    read_rows, build_csv, create_schema, cells, expected
):
    schema = create_schema(CodeType(dict.fromkeys(NACE.split(), "")))
    assert read_rows(build_csv(code=cells), schema)["code"].to_list() == expected.split()


@pytest.mark.parametrize("other_cells", [[], ["6419", "64191"], ["01110", "64191"]])
def test_code_parser_rejects_ambiguous_code(get_error, build_csv, other_cells):
    expected = '"1610" may be 16100 (Title of 16100) or 01610 (Title of 01610)'
    assert expected in get_error(build_csv(code=["1610", *other_cells]))


@pytest.mark.parametrize(
    ("cell", "hint"),
    [
        ("43990", "The nearest are 43991 (Title of 43991), 43999"),
        ("64191, 64192", "Give one code"),
        ("64191 and 64192", "Give one code"),
        ("111", "If it has lost a zero, write 01110"),
        ("-16", ""),
    ],
)
def test_code_parser_gives_hint_for_unknown_code(get_error, build_csv, cell, hint):
    message = get_error(build_csv(code=[cell, "64191", "64192"]))
    assert f'"{cell}" is not a code in UK SIC. {hint}' in message


def test_reader_rejects_codes_of_another_scheme_even_when_skipping(get_error, build_csv):
    content = build_csv(code=["6419", "7372", "2834", "3674", "6022", "6798"])
    assert "name it with --scheme" in get_error(content, skip_bad_rows=True)


def test_code_parser_reads_placeholders_as_missing(read_rows, build_csv):
    cells = ["None Supplied", "TBC", "unknown", "?", "64191"]
    assert read_rows(build_csv(code=cells))["code"].to_list() == [None] * 4 + ["64191"]


def test_own_code_parser_keeps_codes_as_written(read_rows, build_csv, create_schema):
    schema = create_schema(CodeType(None))
    assert list(read_rows(build_csv(code=["01", "64.0", "a/1", "-"]), schema)["code"]) == [
        "01",
        "64.0",
        "a/1",
        None,
    ]
    assert list(read_rows(build_csv(code=["3720.0", "100.0"]), schema)["code"]) == ["3720", "100"]


def test_code_parser_restores_every_nace_class_after_a_spreadsheet(
    read_rows, build_csv, create_schema, shared
):
    with (shared / "data/schemes/nace_rev2.csv").open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    schema = create_schema(CodeType({row["code"]: row["title"] for row in rows}))
    classes = [row["code"] for row in rows if row["level"] == "class"]
    for corrupt in (lambda code: f"{float(code):g}", lambda code: str(int(code.replace(".", "")))):
        assert (
            list(read_rows(build_csv(code=list(map(corrupt, classes))), schema)["code"]) == classes
        )
