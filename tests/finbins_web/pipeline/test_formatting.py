from finbins_web.pipeline.formatting import describe_import


def test_describe_import_truncates_long_column_lists():
    columns = [{"header": header, "role": "figure", "why": ""} for header in "abcdefghijklmn"]
    result = {"counts": {"new_firms": 1, "rows": 1200}, "columns": columns, "notes": []}
    assert list(describe_import("firms.csv", result)) == [
        "Imported firms.csv: 1,200 rows, 1 new firm.",
        "  figure         a, b, c, d, e, f, g, h, i, j, k, l and 2 more",
    ]
