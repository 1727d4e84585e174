from argparse import ArgumentParser

import orjson
import pytest

from finbins_web.tables.options import ReadOptions
from finbins_web.tables.schema import ColumnMapping

FIRMS = range(60)


@pytest.fixture
def get_roles(open_file):
    def get_roles(*arguments, **options):
        with open_file(*arguments, **options) as table:
            return [column.role for column in table.columns]

    return get_roles


@pytest.mark.parametrize(
    ("header", "cells", "role", "reason"),
    [
        ("turnover", [str(n * 997) for n in FIRMS], "figure", ""),
        ("pay_per_year", [str(30_000 + n) for n in FIRMS], "figure", ""),
        ("dividends_paid", [str(n**3) for n in FIRMS], "figure", ""),
        ("region", ["NA", "EU"] * 30, "category", ""),
        ("grade", ["1", "2", "3", "X"] * 15, "category", ""),
        ("band", ["0", "0", "0", "1-4", "250+"] * 12, "category", ""),
        ("form", ["041", "051"] * 30, "category", "leading zeros"),
        ("parent_id", ["7", "8"], "ignored", "identifier"),
        ("No.", ["1", "2"], "ignored", "identifier"),
        ("Ticker", ["AIR"], "ignored", "identifier"),
        ("symbol", [f"T{n}X" for n in FIRMS], "ignored", "its own value"),
        ("entref", [str(9_900_000 + n) for n in FIRMS], "ignored", "its own number"),
        ("site", ["https://example.org"], "ignored", "web"),
        ("filed", ["31.03.2019", "30.06.2019"], "ignored", "dates"),
        ("ReceiptDate", ["43555", "43556"], "ignored", "dates"),
        ("year", ["2019", "2020"], "ignored", "dates"),
        ("born", [str(20190101 + n % 28) for n in FIRMS], "ignored", "dates"),
        ("about", ["word " * 50], "ignored", "free text"),
        ("Comments", ["should be 64191", None], "ignored", "remarks"),
        ("spare", [None, "-", "#DIV/0!"], "ignored", "empty"),
    ],
)
def test_role_is_inferred_from_cells(open_file, build_csv, header, cells, role, reason):
    with open_file(build_csv(**{header: cells})) as table:
        assert table.columns[1].role == role
        assert reason in table.columns[1].reason


def test_role_name_takes_precedence_over_aliases(get_roles):
    assert get_roles("id,Firm ID,SIC,Code,employees,size\n1,2,3,64,5,6") == [
        *("ignored", "firm_id", "ignored", "code", "figure", "size")
    ]


def test_options_take_precedence_over_headers(get_roles):
    options = {"columns": {"Code": "sic 07"}, "categories": ["size"], "ignore": ["Q1", "name"]}
    content = "id,code,SIC_07,size,q1,name\n1,2,64,small,5,X"
    assert get_roles(content, **options) == [
        "firm_id",
        "ignored",
        "code",
        "category",
        *["ignored"] * 2,
    ]


def test_known_features_override_inference(open_file, create_schema):
    known = {"q1": "figure", "grade": "category"}
    schema = create_schema(known_features=known, ignored_headers={"FormType": "it is the survey's"})
    with open_file("id,Q1,grade,form type,,\n1,,3,4,5,", schema) as table:
        assert table.columns[1:] == [
            ColumnMapping("q1", "figure"),
            ColumnMapping("grade", "category"),
            ColumnMapping("form type", "ignored", "it is the survey's"),
            ColumnMapping("", "ignored", "it has no header"),
        ]


@pytest.mark.parametrize(
    ("header", "options", "cause"),
    [
        ("a,b,c", {}, "no column for firm_id. Give it that header"),
        ("id,ruref,c", {}, 'could be firm_id: "id", "ruref"'),
        ("id,q1,Q1", {}, 'two columns headed "q1"'),
        ("id,sector,c", {"ignore": ["sectr"]}, 'no column "sectr". Did you mean "sector"?'),
        ("id,b,c", {"categories": ["region"]}, "--categories: firms.csv has no column"),
        ("id,b,c", {"columns": {"code": "z"}}, "--column: firms.csv has no column"),
        ("id,b,c", {"columns": {"colour": "b"}}, '"colour" is not a role'),
        ("id,b,c", {"columns": {"name": "b"}, "ignore": ["b"]}, "named for two purposes"),
    ],
)
def test_ambiguous_headers_and_options_are_rejected(get_error, header, options, cause):
    assert cause in get_error(f"{header}\n1,2,3\n", **options)


def test_read_options_round_trip_from_arguments_through_json():
    parser = ArgumentParser()
    ReadOptions.add_arguments(parser)
    arguments = [
        "--column",
        "code=SIC, 2007",
        "--ignore",
        "a, b",
        "--ignore",
        "c",
        "--skip-bad-rows",
    ]
    options = ReadOptions.from_options(vars(parser.parse_args(arguments)))
    assert options == ReadOptions({"code": "SIC, 2007"}, [], ["a", "b", "c"], skip_bad_rows=True)
    assert ReadOptions.from_json(orjson.loads(orjson.dumps(options.to_json()))) == options
