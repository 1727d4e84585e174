import zipfile
from datetime import date, datetime

import polars as pl
import pytest
import xlsxwriter

TABLE = [["id", "code", "period", "share"], [49900000001, 1110, date(2019, 3, 31), 1.234]]


@pytest.fixture
def write_workbook(tmp_path):
    def write_workbook(**sheets):
        path = tmp_path / "workbook"
        with xlsxwriter.Workbook(path, {"default_date_format": "dd/mm/yy"}) as workbook:
            for name, rows in sheets.items():
                sheet = workbook.add_worksheet(name)
                for number, row in enumerate(rows):
                    sheet.write_row(number, 1, row)
        return path

    return write_workbook


def test_workbook_is_read_from_the_sheet_with_the_table(read_rows, write_workbook):
    rows = [[], ["Our firms"], *TABLE, [], ["007", "64191", "2019Q2", 0.000123456789012]]
    assert read_rows(write_workbook(Notes=[["Read me"]], Empty=[], Firms=rows)).rows() == [
        (4, "49900000001", "01110", date(2019, 3, 31), 1.234),
        (6, "007", "64191", date(2019, 6, 30), 0.000123456789012),
    ]


def test_workbook_with_two_tables_needs_sheet_option(read_rows, get_error, write_workbook):
    path = write_workbook(Old=TABLE, New=[["id"], ["b"]])
    assert 'tables on "Old", "New". Choose one with --sheet' in get_error(path)
    assert read_rows(path, sheet="new")["firm_id"].to_list() == ["b"]
    assert 'no sheet "Newer"' in get_error(path, sheet="Newer")
    assert "--sheet is for Excel" in get_error("id\n1\n", sheet="New")


def test_workbook_error_describes_the_best_matching_sheet(get_error, write_workbook):
    path = write_workbook(Notes=[["Read me"]], Firms=[["unit", "name"], [1, "A"]])
    assert 'Its columns are "unit", "name"' in get_error(path)


def test_workbook_headers_merged_over_two_rows_are_joined(read_rows, write_workbook):
    rows = [["id", "Company", None, "Sales", None], [None, "name", "number", "2024", "2025"]]
    assert read_rows(write_workbook(Firms=[*rows, [1, "A", "07", 5, 6]])).to_dicts() == [
        {"line": 3, "firm_id": "1", "name": "A", "company_number": "07"}
        | {"figure:Sales 2024": 5, "figure:Sales 2025": 6}
    ]


def test_workbook_with_distant_cell_is_rejected_before_loading(get_error, write_workbook):
    path = write_workbook(Firms=TABLE + [[]] * 20_000 + [[None] * 1900 + ["x"]])
    assert "a sheet that reaches BUD20003" in get_error(path)


def test_zipped_csv_is_rejected_with_remedy(get_error, tmp_path):
    with zipfile.ZipFile(tmp_path / "firms.zip", "w") as archive:
        archive.writestr("firms.csv", "id\n1\n")
    assert "Unzip it first" in get_error(tmp_path / "firms.zip")


def test_parquet_gives_same_rows_as_csv(open_file, tmp_path):
    columns = {
        "id": [1750.0, 49900000001.0],
        "code": [64191.0, None],
        "period": [datetime(2019, 3, 31)] * 2,
        "ceased": [True, False],
        "share": [1.234, float("nan")],
        "region": pl.Series(["North", None], dtype=pl.Categorical),
        "tags": [["a"], []],
    }
    pl.DataFrame(columns).write_parquet(tmp_path / "[firms]")
    with open_file(tmp_path / "[firms]") as table:
        assert pl.concat(table.iter_batches()).rows() == [
            (2, "1750", "64191", date(2019, 3, 31), True, 1.234, "North"),
            (3, "49900000001", None, date(2019, 3, 31), False, None, None),
        ]
        assert "List" in table.columns[-1].reason
