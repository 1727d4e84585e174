import stat
import tempfile

import polars as pl
import pytest

from finbins_web.tables.errors import RowError
from finbins_web.tables.schema import CodeType

CSV_WITH_ERRORS = 'id;name;q1\n1;"Two\nlines";1,5\n2;=Café;12,5O0\n3;Good;-2,25\n4;Short\n'


@pytest.mark.parametrize("copies", [1, 20])
def test_references_keep_zeros_and_digits(read_rows, build_csv, copies):
    ids = ["007", "7", "12345678901234567890", "1E5", "NA", "1.0", "1.10"]
    ids += [f"x{n}" for n in range(3 * copies)]
    rows = read_rows(
        build_csv(firm_id=ids, company_number=["n/a", "00123"] + [None] * (len(ids) - 2))
    )
    assert rows["firm_id"].to_list() == ids
    assert rows["company_number"][:2].to_list() == [None, "00123"]


def test_references_formatted_as_amounts_are_normalized(read_rows, build_csv):
    rows = read_rows(build_csv(firm_id=["1,750", "49\xa0900\xa0001", "12.0", "007"]))
    assert rows["firm_id"].to_list() == ["1750", "49900001", "12", "007"]


def test_reference_rounded_by_excel_is_rejected(get_error):
    assert "its digits are lost" in get_error("id\n1.23E+11\n")


def test_reader_lists_all_bad_rows(get_error):
    assert get_error(CSV_WITH_ERRORS).splitlines() == [
        'firms.csv line 4, column q1: "12,5O0" is not a number.',
        "firms.csv line 6: the row has 2 cells and the header has 3.",
        "Nothing was imported. Correct the file, or import its good rows with --skip-bad-rows.",
    ]


def test_skipped_rows_can_be_corrected_and_read(open_file, read_rows, small_batches):
    with open_file(CSV_WITH_ERRORS, skip_bad_rows=True) as table:
        assert pl.concat(table.iter_batches())["figure:q1"].to_list() == [1.5, -2.25]
        assert table.bad_rows.count == 2
        written = table.bad_rows.read_content().decode("utf-8-sig")
    assert written.splitlines()[:2] == [
        "id;name;q1;import_problem",
        '''2;'=Café;12,5O0;"line 4, column q1: ""12,5O0"" is not a number."''',
    ]
    corrected = read_rows(written.replace(";12,5O0;", ";12,50;"))
    assert corrected.rows() == [(2, "2", "=Café", 12.5), (3, "4", "Short", None)]


def test_reader_rejects_file_with_only_bad_rows(get_error):
    assert "is not a period" in get_error("id,period\n1,soon\n", skip_bad_rows=True)


def test_reader_truncates_list_of_errors(get_error, build_csv):
    message = get_error(build_csv(period=["soon"] * 150))
    assert message.count("is not a period") == 100
    assert "150 rows are bad" in message


def test_reader_keeps_identical_rows_once_and_rejects_conflicts(open_file, small_batches):
    other_rows = "".join(f"x{n},2019,A,{n}\n" for n in range(20))
    first, last = "1,2019,A,1000\n2,2019,B,5\n", '1,2019Q4,A,"1,000"\n2,2019,B,\n2,2020,C,6\n'
    with open_file(f"id,period,name,Q1\n{first}{other_rows}{last}", skip_bad_rows=True) as table:
        assert pl.concat(table.iter_batches())["line"].to_list() == [2, *range(4, 24), 26]
        cause = "it disagrees with line {}, which is also for id 2 and period 2019-12-31."
        assert table.bad_rows.errors == [
            RowError(3, "Q1", cause.format(25)),
            RowError(25, "Q1", cause.format(3)),
        ]


def test_conflict_error_suggests_period_column(get_error):
    assert "give --column period=HEADER" in get_error("id,year,q1\n1,2019,5\n1,2020,6\n")


def test_temporary_files_are_private_and_removed(open_file, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with open_file("id\n1\n"):
        assert [stat.S_IMODE(path.stat().st_mode) for path in tmp_path.iterdir()] == [0o700]
    assert not list(tmp_path.iterdir())


def test_reader_matches_polars_on_real_file(open_file, create_schema, shared):
    path = shared / "data/firms/us_listed_2017_2021.csv.gz"
    with open_file(path, create_schema(CodeType(None)), ignore=["description"]) as table:
        rows = pl.concat(table.iter_batches())
    expected = pl.read_csv(path, infer_schema=False)
    assert rows["code"].to_list() == expected["code"].to_list()
    assert rows["figure:bs_cash"].to_list() == expected["bs_cash"].cast(pl.Float64).to_list()
    assert "category:ticker" not in rows
