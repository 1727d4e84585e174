import datetime

import pytest
from django.db import DatabaseError, transaction
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from finbins_web.core.exceptions import FinBinsError
from finbins_web.core.sql import execute_sql
from finbins_web.register.models import (
    Code,
    CodeChange,
    CodeSource,
    Coding,
    Feature,
    Firm,
    Scheme,
    SurveyReturn,
)
from finbins_web.register.services.codes import assign_codes
from finbins_web.tables.models import Upload

FIRMS_CSV = """firm_id,name,code,period,employees,region,loans,deposits
007,Old Name,64191,2019,10,North,5,
007,New Name,64192,2020,12,,6,0
8,Fields,01110,2020,,North,,
9,Uncoded,,2020,3,North,1,2
"""


def get_figures(reference):
    names = dict(Feature.objects.values_list("pk", "name"))
    current_returns = SurveyReturn.objects.filter(firm__reference=reference, superseded_at=None)
    return {
        survey_return.period.year: dict(
            zip(map(names.get, survey_return.figure_ids), survey_return.amounts, strict=True)
        )
        for survey_return in current_returns
    }


def assign_code(reference, code, source):
    scheme = Scheme.get_current()
    codes = {Firm.objects.get(reference=reference).pk: Code.objects.get(code=code).pk}
    return assign_codes(codes, scheme=scheme, source=source)


def test_merge_takes_name_and_code_from_latest_period(import_text, get_export_row):
    import_text(FIRMS_CSV)
    firm = Firm.objects.get(reference="007")
    assert (firm.name, firm.size, firm.categories) == ("New Name", 12, {"region": "North"})
    assert firm.period == datetime.date(2020, 12, 31)
    assert [get_export_row(firm_id)["code"] for firm_id in ("007", "8", "9")] == [
        "64192",
        "01110",
        None,
    ]
    assert firm.history.count() == 1


def test_merge_distinguishes_empty_figure_from_zero(import_text):
    import_text(FIRMS_CSV)
    assert get_figures("007") == {2019: {"loans": 5}, 2020: {"loans": 6, "deposits": 0}}


def test_merge_is_idempotent(import_text):
    def dump_register():
        return [list(model.objects.values()) for model in (Firm, SurveyReturn, Coding, CodeChange)]

    import_text(FIRMS_CSV)
    before = dump_register()
    counts = import_text(FIRMS_CSV)["counts"]
    assert dump_register() == before
    assert counts["new_firms"] == counts["changed_firms"] == counts["returns"] == 0


def test_file_with_bad_row_imports_nothing(import_text):
    with pytest.raises(FinBinsError, match=r"line 6.*code.*12345"):
        import_text(FIRMS_CSV + "10,Bad,12345,2020,1,North,1,1\n")
    assert not Firm.objects.exists()


def test_bad_rows_can_be_skipped(import_text):
    result = import_text(FIRMS_CSV + "10,Bad,12345,2020,1,North,1,1\n", skip_bad_rows=True)
    assert Firm.objects.count() == 3
    bad_rows = b"".join(Upload.objects.get(pk=result["bad_rows"]).iter_chunks()).decode()
    assert [row.split(",")[0] for row in bad_rows.splitlines()] == ["firm_id", "10"]


def test_revised_return_supersedes_without_erasing(import_text):
    import_text(FIRMS_CSV)
    import_text("firm_id,period,LOANS\n007,2020,7\n")
    assert get_figures("007")[2020] == {"loans": 7, "deposits": 0}
    assert SurveyReturn.objects.exclude(superseded_at=None).count() == 1


def test_older_file_only_fills_gaps(import_text, get_export_row):
    import_text(FIRMS_CSV)
    import_text("firm_id,name,description,code,period\n007,Older,A bank,65110,2015\n")
    result = get_export_row("007")
    assert (result["name"], result["description"], result["code"]) == (
        "New Name",
        "A bank",
        "64192",
    )


def test_model_never_replaces_source_code(import_text, get_export_row):
    import_text(FIRMS_CSV)
    assert assign_code("007", "65110", CodeSource.MODEL) == 0
    assert assign_code("9", "65110", CodeSource.MODEL) == 1
    assert (get_export_row("007")["code"], get_export_row("9")["code"]) == ("64192", "65110")


def test_model_does_not_code_uncodable_firm(import_text):
    import_text(FIRMS_CSV)
    firm, scheme = Firm.objects.get(reference="9"), Scheme.get_current()
    assign_codes({firm.pk: None}, scheme=scheme, source=CodeSource.CODER)
    assert assign_code("9", "65110", CodeSource.MODEL) == 0


def test_history_records_user_model_and_reason(import_text, admin_user):
    import_text(FIRMS_CSV)
    firm, scheme = Firm.objects.get(reference="9"), Scheme.get_current()
    codes = {firm.pk: Code.objects.get(code="65110").pk}
    assign_codes(codes, scheme=scheme, source=CodeSource.MODEL, model_version=3, reason="Sure")
    assign_codes(codes, scheme=scheme, source=CodeSource.CODER, user=admin_user, reason="Rang them")
    changes = firm.history.order_by("created_at").values_list(
        "source", "created_by_name", "model_version", "reason"
    )
    assert list(changes) == [("model", "", 3, "Sure"), ("coder", "admin", None, "Rang them")]


def test_decision_survives_repeated_code_and_is_disputed_by_new_one(import_text, get_export_row):
    import_text(FIRMS_CSV)
    assign_code("007", "65110", CodeSource.CODER)
    import_text(FIRMS_CSV)
    assert (get_export_row("007")["code"], get_export_row("007")["status"]) == ("65110", "decided")

    import_text("firm_id,code\n007,66110\n")
    result = get_export_row("007")
    assert (result["code"], result["recorded_code"]) == ("65110", "66110")
    assert (result["status"], result["case"]) == ("flagged", "conflict")


@pytest.mark.parametrize(
    "statement",
    [
        "UPDATE register_codechange SET reason = ''",
        "DELETE FROM register_codechange",
        "DELETE FROM register_firm",
        "DELETE FROM register_code",
    ],
)
def test_permanent_rows_reject_update_and_delete(import_text, statement):
    import_text(FIRMS_CSV)
    with pytest.raises(DatabaseError, match="its rows are permanent"), transaction.atomic():
        execute_sql(statement)


@settings(
    max_examples=20,
    deadline=None,
    derandomize=True,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(
    st.lists(st.tuples(st.sampled_from(CodeSource), st.sampled_from(["64191", "65110", "66110"])))
)
def test_any_assignments_leave_history_ending_in_current_code(import_text, steps):
    with transaction.atomic():
        import_text("firm_id,name\n1,Firm\n")
        for source, code in steps:
            assign_code("1", code, source)
        changes = list(CodeChange.objects.order_by("pk"))
        assert [change.previous_id for change in changes[1:]] == [
            change.code_id for change in changes[:-1]
        ]
        for source in (CodeSource.CODER, CodeSource.SOURCE, CodeSource.MODEL):
            if codes := [code for step_source, code in steps if step_source == source]:
                coding = Coding.objects.get()
                assert coding.code.code == codes[-1] == changes[-1].code.code
                break
        transaction.set_rollback(True)
