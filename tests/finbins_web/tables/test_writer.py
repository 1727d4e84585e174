import csv
import stat
from datetime import date

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from finbins_web.core.exceptions import InvalidInputError
from finbins_web.tables import writer as writing
from finbins_web.tables.writer import to_csv_bytes, write_table

FIRMS = pl.DataFrame(
    {
        "firm_id": ["007", "12345678901234567890", "-5", "@4"],
        "name": ["=1+1", "'=Café", 'A "B",\nC', "{=SUM(1)}"],
        "code": ["01110", "6419", None, "16100"],
        "period": [date(2019, 3, 31)] * 4,
        "size": [-1.234, 0.000123456789012, None, 1e15],
        "ceased": [True, False, None, False],
    }
)


@pytest.mark.parametrize("name", ["out.csv", "out.csv.gz", "OUT.XLSX", "out[1].parquet"])
def test_write_table_round_trips_through_reader(read_rows, tmp_path, name):
    write_table(FIRMS.iter_slices(3), tmp_path / name)
    assert read_rows(tmp_path / name).drop("line").rows() == FIRMS.rows()
    assert [stat.S_IMODE(path.stat().st_mode) for path in tmp_path.iterdir()] == [0o600]


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(st.text("=+-@'\"1,;é\n", min_size=1).map(str.strip).filter(bool), min_size=1))
def test_to_csv_bytes_escapes_formulas_reversibly(read_rows, names):
    frame = pl.DataFrame({"name": names}).with_row_index("id")
    content = to_csv_bytes(frame)
    assert read_rows(content)["name"].to_list() == names
    assert not pl.read_csv(content, infer_schema=False)["name"].str.contains("^[=+@]").any()


def test_write_table_adds_bom_only_beyond_ascii(tmp_path):
    write_table([FIRMS[:1]], path := tmp_path / "out.csv")
    with path.open(encoding="utf-8") as file:
        assert next(csv.DictReader(file))["firm_id"] == "007"
    write_table(FIRMS.iter_slices(1), path)
    assert path.read_bytes().startswith(b"\xef\xbb\xbffirm_id,")


def test_write_table_failure_keeps_existing_file(tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "MAX_EXCEL_ROWS", 4)
    (path := tmp_path / "out.xlsx").write_text("old")
    with pytest.raises(InvalidInputError, match="Excel holds 3 rows at most"):
        write_table(FIRMS.iter_slices(2), path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize(
    ("name", "cause"),
    [("", "is a directory"), ("no/out.csv", "no directory"), ("out.xls", "must end in")],
)
def test_write_table_rejects_invalid_destination(tmp_path, name, cause):
    with pytest.raises(InvalidInputError, match=cause):
        write_table([FIRMS], tmp_path / name)
