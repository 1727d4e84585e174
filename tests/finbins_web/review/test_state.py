"""The rules for a firm's status, applied to firms that are not stored."""

import pytest

from finbins_web.review.state import NewFirmState, get_new_firm_status

GIVEN = NewFirmState("source", has_given_code=True, given_code_is_leaf=True, best_code_is_leaf=True)


@pytest.mark.parametrize(
    ("state", "expected"),
    [
        (NewFirmState(None), ("needs_coding", "uncoded")),
        (NewFirmState(None, ceased=True), ("needs_coding", None)),
        (NewFirmState("model"), ("auto_coded", None)),
        (NewFirmState("source", is_flagged=True), ("unchallenged", None)),
        (GIVEN, ("unchallenged", None)),
        (GIVEN._replace(is_flagged=True, is_anomaly=True), ("flagged", "flag")),
        (GIVEN._replace(is_flagged=True, ceased=True), ("unchallenged", None)),
        (GIVEN._replace(is_anomaly=True), ("unchallenged", "anomaly")),
        (GIVEN._replace(given_code_is_leaf=False, is_anomaly=True), ("unchallenged", "completion")),
        (GIVEN._replace(given_code_is_leaf=False, best_code_is_leaf=False), ("unchallenged", None)),
    ],
)
def test_get_new_firm_status_applies_case_and_status_rules(db, state, expected):
    assert get_new_firm_status(state) == expected
