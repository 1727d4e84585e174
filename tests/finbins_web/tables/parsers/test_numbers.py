import pytest
from hypothesis import given, settings
from hypothesis import strategies as st


@pytest.mark.parametrize(
    ("delimiter", "cells", "expected"),
    [
        (",", ["1,234.50", "(500)", "£1,200", "-£3", "(£4.5)"], [1234.5, -500, 1200, -3, -4.5]),
        (",", ["500-", "−7", "1e3", "12.5%", " 8 ", "１２"], [-500, -7, 1000, 0.125, 8, 12]),
        (",", ["-", "..", "n/a", "NA", "NaN", "£ -", "0"], [None] * 6 + [0]),
        (",", ["1.234", "2.500"], [1.234, 2.5]),
        (",", ["1,234", "12,34,567", "1'000"], [1234, 1234567, 1000]),
        (",", ["12,5", "3,25", "1,234"], [12.5, 3.25, 1.234]),
        (";", ["1 234,50", "1.234", "1\u202f000 €", "1,5E+3"], [1234.5, 1234, 1000, 1500]),
        (";", ["1.234", "2.500", "1.234.567"], [1234, 2500, 1234567]),
        (";", ["1.234", "0.125"], [1.234, 0.125]),
        ("|", ["1,234", "5.5"], [1234, 5.5]),
    ],
)
def test_number_parser_reads_figures_by_their_column(
    read_rows, build_csv, delimiter, cells, expected
):
    assert read_rows(build_csv(delimiter, q1=cells))["figure:q1"].to_list() == expected


def test_number_parser_falls_back_to_the_files_decimal_separator(read_rows, build_csv):
    rows = read_rows(build_csv(";", a=["1.234", "5"], b=["0,5", "7,25"], size=["12", "3"]))
    assert rows.drop("line", "firm_id").rows() == [(1234, 0.5, 12), (5, 7.25, 3)]


@pytest.mark.parametrize(
    ("cell", "point", "comma"), [("1.234", 1.234, 1234), ("1,234", 1234, 1.234)]
)
def test_number_parser_needs_option_for_ambiguous_figure(
    read_rows, get_error, build_csv, cell, point, comma
):
    content = build_csv(";", q1=["5", cell])
    assert f'line 3, column q1: "{cell}" may have a decimal mark' in get_error(content)
    assert read_rows(content, decimal="point")["figure:q1"][1] == point
    assert read_rows(content, decimal="comma")["figure:q1"][1] == comma


@pytest.mark.parametrize(
    "cells",
    [
        ["12,5O0"],
        ["12,5O0", "1200"],
        ["twelve", None, "3", None],
        ["12,50", "1,200", "3,400"],
        ["1.2m", "3.4m", "900"],
        ["inf", "1"],
        ["1e39", "1"],
        ["12²", "1"],
        ["(-5)", "1"],
        ["withheld"] * 10 + [str(n) for n in range(100, 140)],
    ],
)
def test_reader_reports_malformed_figure_and_infers_no_category(get_error, build_csv, cells):
    assert f'line 2, column q1: "{cells[0]}" is not a number' in get_error(build_csv(q1=cells))


def test_reader_profiles_the_last_batch_too(read_rows, get_error, build_csv, small_batches):
    assert "line 42, column q1" in get_error(build_csv(q1=["1"] * 40 + ["x"]))
    thousands = read_rows(build_csv(";", q1=["1.200"] * 40 + ["0,5"]))
    assert thousands["figure:q1"].to_list() == [1200] * 40 + [0.5]
    grades = ["01"] * 20 + ["A", "B"] * 20
    assert read_rows(build_csv(grade=grades))["category:grade"].to_list() == grades


@settings(max_examples=30, derandomize=True, deadline=None)
@given(
    cents=st.lists(st.integers(-(10**13), 10**13), min_size=2, max_size=40),
    separators=st.sampled_from([",.", ".,", " ,", " .", "'.", "\xa0,"]),
    delimiter=st.sampled_from(",;|"),
    brackets=st.booleans(),
)
def test_number_parser_gives_same_figures_in_any_regional_format(
    read_rows, build_csv, cents, separators, delimiter, brackets
):
    cells = [f"{n / 100:,.2f}".translate(str.maketrans(",.", separators)) for n in cents]
    if brackets:
        cells = [f"({cell[1:]})" if cell[0] == "-" else cell for cell in cells]
    assert read_rows(build_csv(delimiter, q1=cells))["figure:q1"].to_list() == [
        n / 100 for n in cents
    ]
