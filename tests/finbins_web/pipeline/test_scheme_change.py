"""Changes of scheme."""

import io

import polars as pl
import pytest
from django.core.management import call_command
from django.urls import reverse

from finbins_web.core.exceptions import FinBinsError
from finbins_web.pipeline.scheme_change import change_scheme, prepare_recoding
from finbins_web.register.models import Code, CodeSource, Firm, Scheme
from finbins_web.register.schemes import get_or_create_scheme
from finbins_web.register.schemes.correspondence import get_built_in_successors, read_successors
from finbins_web.register.services.codes import assign_codes
from finbins_web.register.services.firms import merge_firms
from finbins_web.tables.options import ReadOptions

FIRMS = """firm_id,description,code
bank,High street bank,64191
life,Life insurer,65110
holding,Holding company of the group,64205
conduit,Financing conduit,64205
dormant,Dormant,99999
"""


def read_export(tmp_path, *options):
    call_command("export", "--out", str(tmp_path / "out.csv"), *options)
    rows = pl.read_csv(tmp_path / "out.csv", infer_schema=False)
    return {row["firm_id"]: row for row in rows.iter_rows(named=True)}


def test_recode_maps_codes_or_suggests_only_successors(import_text, tmp_path):
    import_text(FIRMS)
    decided = {Firm.objects.get(reference="life").pk: Code.objects.get(code="65120").pk}
    assign_codes(decided, scheme=Scheme.get_current(), source=CodeSource.CODER)
    call_command("recode", "--to", "nace-2.1", "--yes")

    new = read_export(tmp_path)
    assert (new["bank"]["code"], new["bank"]["code_source"]) == ("64.19", "source")
    assert (new["life"]["code"], new["life"]["code_source"]) == ("65.12", "coder")
    assert new["dormant"]["code"] == "99999"
    assert new["holding"]["status"] == new["conduit"]["status"] == "needs_coding"
    assert [new["holding"][f"code_{rank}"] for rank in (1, 2, 3)] == ["64.21", "64.22", None]
    assert new["conduit"]["code_1"] == "64.22"
    assert read_export(tmp_path, "--scheme", "uk-sic-2007")["holding"]["code"] == "64205"


def test_decided_splits_enable_automatic_coding(import_text, train_version, tmp_path):
    descriptions = {
        "64.21": "Holds the shares of subsidiaries",
        "64.22": "Raises funds as a conduit",
    }
    firms = {f"{code}-{number}": code for code in descriptions for number in range(60)}
    rows = "".join(f"{firm},{descriptions[code]},64.20\n" for firm, code in firms.items())
    import_text("firm_id,description,code\n" + rows, scheme="nace-2")
    call_command("recode", "--to", "nace-2.1", "--yes")
    ids = dict(Scheme.get_current().codes.values_list("code", "pk"))
    decided = Firm.objects.exclude(reference__endswith="9")
    codes = {firm.pk: ids[firms[firm.reference]] for firm in decided}
    assign_codes(codes, scheme=Scheme.get_current(), source=CodeSource.CODER)
    train_version()
    undecided = [row for firm, row in read_export(tmp_path).items() if firm.endswith("9")]
    automatic = [row for row in undecided if row["status"] == "auto_coded"]
    assert len(automatic) >= len(undecided) / 2
    assert all(row["code"] == firms[row["firm_id"]] for row in automatic)


def test_recode_requires_confirmation(import_text, monkeypatch, capsys):
    import_text(FIRMS)
    monkeypatch.setattr("sys.stdin", io.StringIO(""))
    with pytest.raises(FinBinsError, match="No firm was changed"):
        call_command("recode", "--to", "nace-2.1")
    assert "2 have several" in capsys.readouterr().out
    assert Scheme.get_current().key == "uk-sic-2007"


def test_correspondence_must_cover_codes_in_use(import_text, tmp_path):
    import_text(FIRMS)
    (tmp_path / "table.csv").write_text("old,new\n64.19,64.19\n65,65.11\n")
    with pytest.raises(FinBinsError, match="no successor for 1 of the codes in use: 64205"):
        prepare_recoding(new_scheme=get_or_create_scheme("nace-2.1"), table=tmp_path / "table.csv")


def test_recode_page_previews_and_then_changes_scheme(import_text, client, create_user, run_jobs):
    import_text(FIRMS)
    client.force_login(create_user("supervisor"))
    assert (
        b"The largest splits"
        in client.post(reverse("change-scheme"), {"scheme": "nace-2.1"}).content
    )
    assert Scheme.get_current().key == "uk-sic-2007"
    client.post(reverse("change-scheme"), {"scheme": "nace-2.1", "confirm": ""})
    run_jobs()
    assert Scheme.get_current().key == "nace-2.1"


def test_built_in_correspondence_matches_eurostat(db, shared):
    old, new = get_or_create_scheme("nace-2"), get_or_create_scheme("nace-2.1")
    table = shared / "data/schemes/nace_rev2_to_rev2_1.csv"
    assert get_built_in_successors(old, new) == read_successors(old, new, table, ReadOptions())


def test_merge_rejects_codes_of_outgoing_scheme(import_text):
    import_text(FIRMS)
    old, new = Scheme.get_current(), get_or_create_scheme("nace-2")
    prepare_recoding(new_scheme=new)
    change_scheme(new_scheme=new)
    late = pl.DataFrame({"line": [1], "firm_id": "late", "code": "64191"})
    with pytest.raises(FinBinsError, match="has just moved to NACE"):
        merge_firms([late], scheme=old, reason="")
