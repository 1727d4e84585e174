"""The JSON that import jobs store. The literals are what release 0.1.0 wrote."""

from finbins_web.register.importers import get_importers
from finbins_web.tables.options import ReadOptions

STORED_OPTIONS = {
    "columns": {"code": "SIC07"},
    "categories": ["region"],
    "ignore": ["split"],
    "sheet": "Firms",
    "skip_bad_rows": True,
    "decimal": "comma",
    "dates": "day-first",
}


def test_read_options_keep_their_stored_keys():
    options = ReadOptions(
        {"code": "SIC07"}, ["region"], ["split"], "Firms", True, "comma", "day-first"
    )
    assert ReadOptions.from_json(STORED_OPTIONS) == options
    assert options.to_json() == STORED_OPTIONS


def test_import_result_keeps_its_stored_keys(import_text):
    result = import_text("firm_id,code,sales,split\n1,64191,5,a\n", ignore=["split"])
    assert result == {
        "counts": {
            "rows": 1,
            "firms": 1,
            "new_firms": 1,
            "changed_firms": 0,
            "codes": 1,
            "returns": 1,
        },
        "columns": [
            {"header": "firm_id", "role": "firm_id", "why": ""},
            {"header": "code", "role": "code", "why": ""},
            {"header": "sales", "role": "figure", "why": ""},
            {"header": "split", "role": "ignored", "why": "by --ignore"},
        ],
        "bad_rows": None,
        "notes": [],
        "minor": False,
        "left_out": {},
    }


def test_importer_registry_has_every_documented_kind():
    expected = ["firms", "returns", "questions", "permissions", "codes", "index", "banks"]
    assert list(get_importers()) == expected
