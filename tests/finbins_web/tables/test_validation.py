from datetime import date

import pytest

from finbins_web.tables.errors import RowError
from finbins_web.tables.validation import validate_records


def validate_rows(schema, rows, prior_errors=()):
    names = dict.fromkeys(name for row in rows for name in row)
    columns = {name: [row.get(name) for row in rows] for name in names}
    return validate_records(columns, schema, len(rows), prior_errors)


@pytest.mark.parametrize("filler_count", [0, 40])
def test_validate_records_parses_values_and_reports_each_error(create_schema, filler_count):
    rows = [
        {"firm_id": 7.0, "code": "1610", "period": 2019, "figure:q1": 1.234, "category:r": True},
        {"firm_id": "b", "code": "9", "figure:q1": "x", "category:r": "a\0"},
        {"period": "soon", "figure:q2": 1},
        {"firm_id": ["c"], "figure:q1": 1e31},
        {"firm_id": "d\ud800"},
        {"firm_id": "e", "code": "", "figure:q1": float("nan"), "figure:q2": 10**20},
        *({"firm_id": f"x{index}", "code": "64191"} for index in range(filler_count)),
    ]
    result = validate_rows(create_schema(), rows)
    columns = ["line", "firm_id", "code", "period", "figure:q1", "figure:q2", "category:r"]
    assert result.rows[columns].rows()[:2] == [
        (0, "7", "16100", date(2019, 12, 31), 1.234, None, "true"),
        (5, "e", None, None, None, 1e20, None),
    ]
    assert result.rows.height == 2 + filler_count
    assert [(error.line, error.column) for error in result.errors] == [
        *((1, "code"), (1, "q1"), (1, "r")),
        *((2, "firm_id"), (2, "period"), (3, "firm_id"), (3, "q1"), (4, "firm_id")),
    ]


def test_validate_records_restores_zeros_of_numeric_codes_only(create_schema):
    rows = [{"firm_id": 1, "code": 1610}, {"firm_id": 2, "code": 64191}]
    result = validate_rows(create_schema(), [*rows, {"firm_id": 3, "code": "1610"}])
    assert result.rows["code"].to_list() == ["01610", "64191", "16100"]


def test_validate_records_keeps_identical_rows_once_and_rejects_conflicts(create_schema):
    rows = [
        {"firm_id": firm_id, "figure:q": q}
        for firm_id, q in zip("aabbcc", [1, 1, 1, 2, 1, 2], strict=True)
    ]
    prior_error = RowError(5, "colour", "it is unknown")
    result = validate_rows(create_schema(), rows, [prior_error])
    assert result.rows["line"].to_list() == [0, 4]
    assert result.duplicate_rows["line", "firm_id"].rows() == [(1, "a")]
    assert result.errors == [
        RowError(2, "q", "it disagrees with entry 3, which is also for firm_id b."),
        RowError(3, "q", "it disagrees with entry 2, which is also for firm_id b."),
        prior_error,
    ]


def test_validate_records_accepts_no_rows(create_schema):
    result = validate_records({}, create_schema(), 0)
    assert (result.rows.columns, result.rows.height, result.errors) == (["line", "firm_id"], 0, [])
