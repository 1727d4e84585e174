from datetime import date

import pytest

MARCH_2019 = (
    "201903|201903.0|201,903|2019Q1|2019-q1|Q1 2019|2019-03|2019M03|03/2019|20190331|2019-03-31|"
    "31/03/2019|3/31/2019|31.03.19|43555|Mar-19|March 2019|31 Mar 2019|March 31, 2019|"
    "2019-03-31 00:00:00|2019-03-31T23:00:00+01:00"
)


def test_period_parser_returns_last_day(read_rows, build_csv):
    assert set(read_rows(build_csv(period=MARCH_2019.split("|")))["period"]) == {date(2019, 3, 31)}
    rows = read_rows(build_csv(period=["2019", "2020H1", "202002", "n/a"]))
    assert list(rows["period"]) == [date(2019, 12, 31), date(2020, 6, 30), date(2020, 2, 29), None]


def test_period_parser_infers_day_month_order_from_column(read_rows, get_error, build_csv):
    assert read_rows(build_csv(period=["01/02/2019", "31/03/2019"]))["period"][0] == date(
        2019, 2, 1
    )
    assert read_rows(build_csv(period=["01/02/2019", "03/31/2019"]))["period"][0] == date(
        2019, 1, 2
    )
    ambiguous = build_csv(period=["01/02/2019"])
    assert "may be 2019-02-01 or 2019-01-02" in get_error(ambiguous)
    assert read_rows(ambiguous, dates="month-first")["period"][0] == date(2019, 1, 2)


@pytest.mark.parametrize(
    "cell", ["201913", "2019Q5", "30/02/2019", "2019/20", "2019.1", "19", "soon"]
)
def test_period_parser_rejects_invalid_period(get_error, build_csv, cell):
    assert f'"{cell}" is not a period' in get_error(build_csv(period=[cell]))


def test_boolean_parser_accepts_yes_no_or_date(read_rows, get_error, build_csv):
    rows = read_rows(
        build_csv(ceased=["Y", "TRUE", "01/02/2019", "no", "0", "9999-12-31", "2099", "-"])
    )
    assert list(rows["ceased"]) == [True] * 3 + [False] * 4 + [None]
    assert "is not yes, no or a date" in get_error(build_csv(ceased=["maybe"]))
