"""Imports of realistic files, through the reader and the merge."""

import io
import re
from concurrent.futures import ThreadPoolExecutor

import polars as pl
import psycopg
import pytest
from django.core.management import call_command
from django.db import connection
from fixtures.command import wait_until

from finbins_web.core.exceptions import FinBinsError
from finbins_web.core.sql import execute_sql, fetch_rows
from finbins_web.pipeline.exporters import write_export
from finbins_web.register.models import (
    CodeChange,
    CodeSource,
    Coding,
    Feature,
    Firm,
    RegulatorEntry,
    Scheme,
    SurveyReturn,
)
from finbins_web.register.schemes import get_scheme_index, select_scheme
from finbins_web.register.services.codes import assign_codes
from finbins_web.register.services.firms import merge_firms
from finbins_web.tables.models import Upload

EXPORT = """firm_id,name,code,code_source,recorded_code,status,code_1,probability_1,confidence
001,Given,01610,source,01610,unchallenged,01610,0.9,0.8
002,Automatic,01110,model,,auto_coded,01110,0.99,0.98
003,Decided,16100,coder,6419,decided,01610,0.5,0.1
004,Uncodable,,,64191,uncodable,64191,0.4,0.1
005,=1+1,,,,needs_coding,01610,0.3,0.1
"""
EXPORTED = {
    "001": ("01610", "source", "01610"),
    "002": ("01110", "model", None),
    "003": ("16100", "coder", "6419"),
    "004": (None, "coder", "64191"),
}


def get_codings():
    rows = Coding.objects.values_list("firm__reference", "code__code", "source", "recorded__code")
    return {reference: tuple(rest) for reference, *rest in rows}


def dump_register():
    models = (Firm, SurveyReturn, Coding, CodeChange, Feature)
    return [list(model.objects.order_by("pk").values()) for model in models]


def get_returns():
    names = dict(Feature.objects.values_list("pk", "name"))
    return {
        survey_return.period.year: dict(
            zip(map(names.get, survey_return.figure_ids), survey_return.amounts, strict=True)
        )
        for survey_return in SurveyReturn.objects.filter(superseded_at=None)
    }


def strip_zeros(text):
    return re.sub(r"(?m)(^|,)0+(\d)", r"\1\2", text)


def read_bad_rows(result):
    return b"".join(Upload.objects.get(pk=result["bad_rows"]).iter_chunks()).decode()


def test_import_derives_ids_for_list_of_texts(import_text):
    texts = "text,code\nA bank,64191\nA bank,64192\nA farm,\n"
    assert "made from its text" in import_text(texts)["notes"][0]
    before = dump_register()
    import_text(texts)
    assert dump_register() == before
    assert import_text("text,code\nA mill,16100\nA farm,01110\n")["counts"]["new_firms"] == 1
    coded = Coding.objects.order_by("firm").values_list("firm__description", "code__code")
    assert [*map(" ".join, coded)] == [
        "A bank 64191",
        "A bank 64192",
        "A farm 01110",
        "A mill 16100",
    ]


def test_import_derives_no_id_if_a_column_may_be_the_id(import_text):
    file = "unit,text\n17,A bank\n203,A farm\n"
    with pytest.raises(FinBinsError, match="--column firm_id=HEADER"):
        import_text(file)
    import_text(file, columns={"firm_id": "unit"})
    assert {firm.reference for firm in Firm.objects.all()} == {"17", "203"}


def test_import_treats_status_and_reason_as_data_outside_exports(import_text):
    import_text("id,code,status,reason,code_1,confidence\n1,64191,Active,Birth,B7,3\n")
    assert Firm.objects.get().categories == {"status": "Active", "reason": "Birth", "code_1": "B7"}
    assert get_returns() == {1: {"confidence": 3}}


def test_import_normalizes_spaces_and_integers_in_categories(import_text):
    file = "id,region,band\n1,North  East ,2.0\n1,north east,2\n2,North\u00a0East,X\n"
    import_text(file, categories=["band"])
    assert [firm.categories for firm in Firm.objects.order_by("pk")] == [
        {"region": "North East", "band": "2"},
        {"region": "North East", "band": "X"},
    ]


@pytest.mark.parametrize("transform", [str, strip_zeros])
def test_import_of_export_preserves_code_sources(import_text, transform):
    import_text(transform(EXPORT))
    assert {reference.zfill(3): coding for reference, coding in get_codings().items()} == EXPORTED
    assert not Feature.objects.exists()


def test_import_of_export_saved_by_spreadsheet_changes_nothing(import_text, tmp_path):
    import_text(EXPORT)
    before = dump_register()
    write_export(tmp_path / "out.csv")
    saved = strip_zeros((tmp_path / "out.csv").read_text()).replace("false", "FALSE")
    assert '"1" was read as "001"' in import_text(saved)["notes"][0]
    assert dump_register() == before


def test_import_of_export_infers_code_source_from_status(import_text):
    import_text("firm_id,code,status\n1,64191,auto_coded\n2,64191,unchallenged\n")
    assert get_codings() == {"1": ("64191", "model", None), "2": ("64191", "source", "64191")}


def test_import_of_edited_export_treats_code_as_from_source(import_text):
    import_text(EXPORT)
    edited = EXPORT.replace("Automatic,01110", "Automatic,65110").replace("16100", "65120")
    import_text(edited)
    assert get_codings()["002"] == ("65110", "source", "65110")
    assert get_codings()["003"] == ("16100", "coder", "65120")
    assert Coding.objects.get(disputed=True).firm.reference == "003"


def test_import_of_old_export_keeps_later_decision(import_text):
    import_text(EXPORT)
    scheme = Scheme.get_current()
    later = {Firm.objects.get(reference="003").pk: get_scheme_index(scheme).ids["65110"]}
    assign_codes(later, scheme=scheme, source=CodeSource.CODER)
    before = dump_register()
    import_text(EXPORT)
    assert dump_register() == before


def test_import_matches_reference_without_zeros_by_name(import_text):
    import_text("id,name\n007,Seven\n")
    with pytest.raises(FinBinsError, match='"7" may be the register\'s "007"'):
        import_text("id,code\n7,64191\n")
    assert import_text("id,name\n7,SEVEN\n")["counts"]["new_firms"] == 0
    assert import_text("id,period,loans\n7,2020,1\n", "returns")["counts"]["returns"] == 1
    assert import_text("id,name\n7,Another\n")["counts"]["new_firms"] == 1


def test_import_matches_reference_with_zeros_to_firm_without(import_text):
    import_text("id,name\n7,Seven\n")
    with pytest.raises(FinBinsError, match='"007" may be the register\'s "7"'):
        import_text("id,code\n007,64191\n")
    for _ in range(2):
        import_text("id,name,code\n007,Seven,64191\n008,Eight,01110\n")
    assert get_codings().keys() == {"7", "008"}
    assert import_text("id,name\n7,Seven\n07,Seven\n")["counts"]["new_firms"] == 1


@pytest.mark.parametrize(
    ("ids", "cause"),
    [(range(100, 126), "in the register already"), (range(25, -1, -1), "firms with other names")],
)
def test_import_rejects_foreign_ids_unless_declared(import_text, ids, cause):
    def build_csv(ids, form):
        return "id,name\n" + "".join(f"{i},{chr(65 + n) * 4} {form}\n" for n, i in enumerate(ids))

    import_text(build_csv(range(26), "Ltd"))
    assert import_text(build_csv(range(26), "Limited"))["counts"]["changed_firms"] == 26
    with pytest.raises(FinBinsError, match=cause):
        import_text(build_csv(ids, "LIMITED"))
    assert (
        import_text(build_csv(ids, "LIMITED"), columns={"firm_id": "id"})["counts"]["firms"] == 26
    )


def test_import_drops_descriptions_copied_from_titles(import_text):
    file = (
        "id,code,description\nx,64191,Lends to farms\ny,,Banks\na,01110,Cereals\nb,01110,Cereals\n"
    )
    file += "".join(f"{n},64191,64191 - BANKS\n" for n in range(10))
    assert "12 descriptions only repeat the title" in import_text(file)["notes"][0]
    assert Firm.objects.exclude(description="").count() == 2
    import_text(file, columns={"description": "description"})
    assert not Firm.objects.filter(description="").exists()


def test_rejected_first_import_creates_no_scheme(import_text):
    with pytest.raises(FinBinsError, match="is not a code in NACE"):
        import_text("id,code\n1,64191\n", scheme="nace-2")
    assert not Scheme.objects.exists()
    import_text("id,code\n1,64191\n")
    assert Scheme.get_current().key == "uk-sic-2007"


def test_new_edition_of_code_list_retires_absent_codes(run_jobs, tmp_path, capsys):
    def import_and_get_leaves(codes):
        (tmp_path / "codes.csv").write_text(f"code\n{codes}")
        call_command("import", "firms", f"{tmp_path}/firms.csv", scheme=f"{tmp_path}/codes.csv")
        return get_scheme_index(Scheme.get_current()).leaves

    (tmp_path / "firms.csv").write_text("id,code\n1,6419\n")
    assert import_and_get_leaves("6411\n6419\n") == {"6411", "6419"}
    assert import_and_get_leaves("6411\n") == {"6411"}
    assert "no longer lists are not suggested: 6419" in capsys.readouterr().out
    assert get_codings()["1"][0] == "6419"
    assert import_and_get_leaves("6411\n6419\n") == {"6411", "6419"}
    assert not Upload.objects.exists()


@pytest.mark.parametrize(
    ("first", "second"),
    [("01110 64191", "1110 64191.0"), ("01.10 64.20 64.19", "1.1 64.2 64.19")],
)
def test_import_restores_zeros_of_own_codes(import_text, first, second):
    def build_csv(codes):
        return "id,code\n" + "".join(f"{i},{code}\n" for i, code in enumerate(codes.split()))

    import_text(build_csv(first), scheme="own")
    import_text(build_csv(second))
    assert [code for code, _, _ in get_codings().values()] == first.split()


def test_label_or_empty_column_does_not_fix_feature_kind(import_text):
    import_text("id\n1\n")
    import_text("question,label\n9100,Comments\n10,Staff\n", "questions")
    import_text("id|period|q0010|q9100|q9200\n1|2019|4||\n", "returns")
    import_text("id|period|q0010|q9100|q9200\n1|2020|5|late|nil\n", "returns")
    assert sorted(Feature.objects.values_list("name", "kind", "label")) == [
        ("q0010", "figure", "Staff"),
        ("q9100", "category", "Comments"),
        ("q9200", "category", ""),
    ]
    with pytest.raises(FinBinsError, match="one question, with two labels"):
        import_text("question,label\nQ0010,Staff\nq0010,Heads\n", "questions")


def test_ons_returns_give_only_answers_as_features(import_text):
    import_text("ruref,frosic2007,FTEempt\n49900000001,64191.0,12\n")
    survey = {
        "InquiryIDBRCode": "266",
        "IDBRPeriod": "201703",
        "RUReference": "49900000001",
        "FormStatus": "2",
        "Update": "N",
        "Emplyees": "14",
        "DataSource": "P",
        "FormType": "0001",
        "ReceiptDate": "12/04/2017",
        "Region": "HH",
        "CellSelection": "17",
        "CurrentSIC": "64191",
        "Turnover": "900",
        "Instance": "0",
        "KeyContributor": "Y",
    }
    answers = {f"q{number}": None for number in range(1000, 1271)} | {"q1003": "1.5"}
    row = pl.DataFrame([survey | answers | {"q9100": "See | note", "q9200": None}])
    assert row.width == 288
    import_text(row.write_csv(separator="|"), "returns")
    assert get_returns() == {2017: {"Emplyees": 14, "Turnover": 900, "q1003": 1.5}}
    firm = Firm.objects.get()
    assert (firm.size, firm.categories) == (12, {"Region": "HH", "q9100": "See | note"})
    assert get_codings()[firm.reference][0] == "64191"


def test_late_returns_only_fill_gaps(import_text):
    import_text("id,name\n1,Firm\n")
    header = "id,name,period,employees,region,loans\n"
    import_text(header + "1,A,2020,20,South,2\n", "returns")
    import_text(header + "1,B,2019,19,North,1\n", "returns")
    firm = Firm.objects.get()
    assert (firm.name, firm.size, firm.categories) == ("Firm", 20, {"region": "South"})


def test_undated_row_revises_latest_return_without_erasing(import_text):
    mixed = "id,period,loans,deposits\n1,2019,1,1\n1,2020,2,2\n1,,3,\n"
    import_text(mixed)
    before = dump_register()
    import_text(mixed)
    import_text("id,loans,deposits\n1,,\n")
    assert dump_register() == before
    assert get_returns() == {2019: {"loans": 1, "deposits": 1}, 2020: {"loans": 3, "deposits": 2}}


def test_import_rejects_revision_when_year_column_is_ignored(import_text):
    import_text("id,period,loans\n1,2020,2\n")
    file = "id,Year,loans\n1,2019,1\n"
    with pytest.raises(FinBinsError, match="period=Year"):
        import_text(file, "returns")
    import_text(file, "returns", columns={"period": "Year"})
    assert get_returns() == {2019: {"loans": 1}, 2020: {"loans": 2}}


def test_skipped_rows_can_be_corrected_and_imported(import_text):
    clean = "id;name;code;period;loans\n01;=A;01110;2020;1,5\n02;=É;01610;2020;12,50\n"
    result = import_text(clean.replace("12,50", "12,5O"), skip_bad_rows=True)
    import_text(read_bad_rows(result).replace("12,5O", "12,50"))
    before = dump_register()
    import_text(clean)
    assert (Firm.objects.count(), dump_register()) == (2, before)


def test_partial_permissions_file_removes_no_permission(import_text):
    listed = "regulator_id,name,permission\n1,Firm,Lending\n1,Firm,Advising,?\n"
    result = import_text(listed, "permissions", skip_bad_rows=True)
    corrected = pl.read_csv(io.StringIO(read_bad_rows(result))).with_columns(
        permission=pl.lit("Advising")
    )
    import_text(corrected.write_csv(), "permissions")
    import_text("regulator_id,postcode\n1,AB1 2CD\n", "permissions")
    assert RegulatorEntry.objects.get().permissions == ["Advising", "Lending"]

    import_text("firmId|permission\n1|LENDING\n", "permissions")
    assert RegulatorEntry.objects.get().permissions == ["Lending"]
    with pytest.raises(FinBinsError, match='"2" has no name'):
        import_text("firmId|permission\n2|Lending\n", "permissions")


def test_merge_does_not_rescan_tables_analyzed_as_empty(import_text):
    def count_scanned_rows():
        return fetch_rows("SELECT sum(seq_tup_read) FROM pg_stat_xact_user_tables")[0][0]

    import_text("id\n0\n")
    execute_sql("TRUNCATE register_surveyreturn, register_coding")
    execute_sql("ANALYZE register_firm, register_surveyreturn, register_coding")
    firms = pl.DataFrame({"line": range(1000)}).with_columns(
        firm_id=pl.col("line").cast(pl.String), code=pl.lit("64191"), **{"figure:loans": 1.0}
    )
    before = count_scanned_rows()
    merged = merge_firms([firms], scheme=Scheme.get_current(), reason="")
    assert (merged.new_firms, merged.codes, merged.returns) == (999, 1000, 1000)
    assert count_scanned_rows() - before < 50 * firms.height


def test_large_merge_updates_concurrently_inserted_firm(transactional_db, monkeypatch):
    def commit_when_blocking():
        blocked = "SELECT FROM pg_locks WHERE NOT granted"
        wait_until(lambda: other.execute(blocked).rowcount)
        other.commit()

    monkeypatch.setattr("finbins_web.register.services.firms.MIN_OPTIMISTIC_INSERT_FIRMS", 1)
    scheme = select_scheme(name="own")
    firms = pl.DataFrame({"line": [1, 2], "firm_id": ["1", "2"], "name": "Firm", "code": "11"})
    with psycopg.connect(host=connection.settings_dict["HOST"], user="finbins") as other:
        other.execute("INSERT INTO register_firm (reference) VALUES ('2')")
        with ThreadPoolExecutor() as executor:
            executor.submit(commit_when_blocking)
            merged = merge_firms([firms], scheme=scheme, reason="")
    assert (merged.new_firms, merged.changed_firms, merged.codes) == (1, 1, 2)
