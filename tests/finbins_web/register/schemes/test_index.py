import pytest

from finbins_web.register.schemes.index import split_note


@pytest.mark.parametrize(
    ("note", "expected"),
    [
        ("", []),
        ("lending; pawnbroking", ["lending", "pawnbroking"]),
        ("- lending\n- non-bank leasing", ["lending", "non-bank leasing"]),
        (
            "This class includes: - lending such as: • loans • cards It also includes: - giro",
            ["lending", "lending loans", "lending cards", "giro"],
        ),
        (
            "Banks take deposits. Some lend, e.g. To firms",
            ["Banks take deposits", "Some lend, e.g. To firms"],
        ),
        ("This class includes banks. This class excludes: - insurers - brokers", ["banks"]),
        ("banks; insurers, see 65.11; brokers are classified in 66.22", ["banks"]),
        (
            "cereals (except rice) and seeds; fruit other than grapes",
            ["cereals and seeds", "fruit"],
        ),
    ],
)
def test_split_note_returns_included_activities(note, expected):
    assert split_note(note) == expected
