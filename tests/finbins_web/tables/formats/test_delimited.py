import csv
import gzip
import io

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from finbins_web.tables import limits
from finbins_web.tables.formats import delimited

CLEAN_CSV = 'firm_id,name,turnover\n001,"Café £5, Ltd",12.5\n002,NA,\n'
EXPECTED_ROWS = [("001", "Café £5, Ltd", 12.5), ("002", "NA", None)]
VARIANTS = {
    "clean": CLEAN_CSV,
    "semicolons": "firm_id;name;turnover\n001;Café £5, Ltd;12,5\n002;NA;\n",
    "pipes": "firm_id|name|turnover\n001|Café £5, Ltd|12.5\n002|NA|\n",
    "tabs": "firm_id\tname\tturnover\n001\tCafé £5, Ltd\t12.5\n002\tNA\t",
    "windows-1252": CLEAN_CSV.encode("cp1252"),
    "utf-16": CLEAN_CSV.encode("utf-16"),
    "utf-16 big-endian": ("\ufeff" + CLEAN_CSV).encode("utf-16-be"),
    "bom": CLEAN_CSV.encode("utf-8-sig"),
    "gzip": gzip.compress(CLEAN_CSV.encode("cp1252")),
    "windows line ends": CLEAN_CSV.replace("\n", "\r\n"),
    "old mac line ends": CLEAN_CSV.replace("\n", "\r"),
    "title": 'Firms; by name, 2019\n"Name",all firms\n\n' + CLEAN_CSV,
    "empty rows": CLEAN_CSV.replace("\n", "\n\n,,\n  \n"),
    "separator ends each row": CLEAN_CSV.replace("\n", ",\n"),
    "separator ends data rows": CLEAN_CSV.replace("5\n", "5,\n").replace("NA,", "NA,,"),
    "separator ends the header": CLEAN_CSV.replace("turnover", "turnover,"),
    "spaces": 'Firm ID , NAME , turnover\n001 , "Café £5, Ltd" , 12.5\n002, NA, \n',
    "merged header": CLEAN_CSV.replace("name,turnover", "Latest,\n,name,turnover"),
    "header repeated": CLEAN_CSV.replace("002", "firm_id,name,turnover\n002"),
    "decomposed accent": CLEAN_CSV.replace("é", "e\u0301"),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_reader_gives_same_rows_for_each_csv_variant(read_rows, variant):
    assert read_rows(VARIANTS[variant]).drop("line").rows() == EXPECTED_ROWS


@pytest.mark.parametrize("name", ["£", "é", "Müller’s – €", "Ørsted Åre", "£££", "ÉTÉ"])
@pytest.mark.parametrize("encoding", ["cp1252", "utf-8"])
def test_reader_detects_encoding_from_one_late_accent(read_rows, name, encoding):
    rows = "".join(f"{n},{'plain ' * 100}\n" for n in range(2000))
    assert read_rows(f"id,name\n{rows}x,{name}\n".encode(encoding))["name"][-1] == name


def test_reader_rejects_change_of_encoding_at_its_line(get_error):
    mixed = "id,name\n1,Café\n".encode() + "2,Café\n".encode("cp1252")
    assert "line 3 is in another encoding" in get_error(mixed)


@pytest.mark.parametrize("content", [CLEAN_CSV.encode("utf-16-le"), b"\x89PNG\x81\x00\x8d"])
def test_reader_rejects_binary_file(get_error, content):
    assert "Save it as CSV UTF-8" in get_error(content)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    names=st.lists(st.text('aé,;"\n x', max_size=12), min_size=1, max_size=12),
    delimiter=st.sampled_from(delimited.DELIMITERS),
    block_size=st.integers(1, 80),
    stray_quote=st.booleans(),
)
def test_reader_returns_the_written_cells_and_lines(
    read_rows, names, delimiter, block_size, stray_quote
):
    text, expected = io.StringIO(), []
    writer = csv.writer(text, delimiter=delimiter, lineterminator="\n")
    writer.writerow(["id", "name"])
    for number, name in enumerate(names):
        expected.append((text.getvalue().count("\n") + 1, name.strip() or None))
        writer.writerow([number, name])
        if stray_quote and number % 3 == 0:
            expected.append((text.getvalue().count("\n") + 1, '5" pipes'))
            text.write(f'x{number}{delimiter}5" pipes\n\n')
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(delimited, "BLOCK_SIZE", block_size)
        assert read_rows(text.getvalue())["line", "name"].rows() == expected


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("2,Smith, Jones,5", "line 3: the row has 4 cells and the header has 3. Put quotes"),
        ("2,Smith, 5,", "line 3: the row has 4 cells"),
        ("2,Smith", "line 3: the row has 2 cells"),
        ('2,"Smith,5\n3,"Jones",6', 'line 3: a quote (") opens a cell and does not close it'),
        ('2,Smith,"5', "line 3: a quote"),
        ("2,Smi\0th,5", 'line 3, column name: "Smi th" holds a NUL character'),
        ("Total,North,5", "marks totals or a note"),
        (",Smith,5", "line 3, column id: a value is required"),
        (f"2,{'x' * 1001},5", "has 1,001 characters. The limit is 1,000"),
    ],
)
def test_reader_names_line_of_malformed_row(get_error, row, cause):
    assert cause in get_error(f"id,name,size\n1,Good,4\n{row}\n")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        ("\n,,\n", "is empty"),
        ("id,name\n\n", "has a header and no rows"),
        (gzip.compress(CLEAN_CSV.encode())[:-9], "cut short"),
        (b"PAR1 and no more", "damaged"),
        (b"PK\x03\x04 and no more", "damaged"),
        ("id," + ",".join(f"q{n}" for n in range(2000)), "2,001 columns. The limit is 2,000"),
        ("id,name\n1," + "x" * 10_000_000, "a line of over 1,000,000 characters"),
    ],
    ids=range(8),
)
def test_reader_rejects_unreadable_file(get_error, content, cause):
    assert cause in get_error(content)


def test_reader_checks_size_before_and_after_unpacking(get_error, monkeypatch, tmp_path):
    monkeypatch.setattr(limits, "MAX_FILE_BYTES", limits.MB)
    monkeypatch.setattr(limits, "MAX_UNPACKED_BYTES", 2 * limits.MB)
    assert "firms.csv is over the limit of 1 MB" in get_error(b"x" * 2 * limits.MB)
    assert "unpacked, is over the limit of 2 MB" in get_error(gzip.compress(b"x" * 3 * limits.MB))
    assert "No such file" in get_error(tmp_path / "absent.csv")


@pytest.mark.parametrize(
    "footer",
    [
        "Total,,9",
        ",Grand total (2 firms):,9",
        "Source: survey, 2019",
        ",Notes,",
        ",,£000",
        "Confidential,,",
        "* provisional",
        "Extracted by the register team,,",
    ],
)
def test_footer_filter_drops_and_reports_totals_and_notes(open_file, small_batches, footer):
    firms = "".join(f"{n},Total,4\n" for n in range(20))
    with open_file(f"id,name,size\n{firms}\n{footer}\n") as table:
        assert pl.concat(table.iter_batches())["name"].to_list() == ["Total"] * 20
        assert table.build_result({}).notes == ["Totals and notes were skipped: line 23."]


def test_footer_filter_keeps_references_that_are_names(read_rows):
    assert read_rows("id,code\nAcme Trading Ltd,\nBank of Leith,64191\n").height == 2
