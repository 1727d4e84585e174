import polars as pl
import pytest
from django.core.management import call_command
from django.urls import reverse
from django.utils import timezone

from finbins_web.features.selectors import get_snapshot_time
from finbins_web.register.models import Scheme
from finbins_web.review.models import Case
from finbins_web.review.services.decisions import recode_firm
from finbins_web.statistics.models import SectorOverride, SectorRule
from finbins_web.statistics.selectors import compute_flows, compute_totals

FIRMS_CSV = """firm_id,code,period,size,assets,ceased
bank,64191,2019,10,100,
bank,64191,2020,10,150,
society,64192,2019,5,50,
central,64110,2020,1,,
fund,64302,2020,1,7,
ceased,64191,2020,99,999,yes
farm,01110,2020,2,3,
coarse,64,2020,1,1,
"""


def get_totals(by, *args):
    """Return [firm count, total] by group."""
    totals = compute_totals(Scheme.get_current(), by, *args)
    return {group: values for group, *values in totals["group", "firms", "total"].rows()}


def test_compute_totals_by_sector_excludes_ceased_firms(import_text):
    import_text(FIRMS_CSV)
    assert get_totals("sector", "Assets") == {
        "S.121": [1, 0],
        "S.122": [2, 200],
        "S.124": [1, 7],
        "other": [1, 3],
        "none": [1, 1],
    }
    assert get_totals("sector", "assets", 2019)["S.122"] == [2, 150]


@pytest.mark.parametrize(
    ("by", "group", "expected"),
    [("0", "K", [5, 18]), ("3", "641", [3, 16]), ("4", "6419", [2, 15]), ("5", "64191", [1, 10])],
)
def test_compute_totals_groups_by_any_level(import_text, by, group, expected):
    import_text(FIRMS_CSV)
    assert get_totals(by)[group] == expected


def test_statistics_page_follows_edited_rules_and_overrides(import_text, client, create_user):
    import_text(FIRMS_CSV)
    client.force_login(create_user("analyst"))
    client.post(reverse("admin:statistics_sectoroverride_add"), {"firm": "fund", "sector": "S.123"})
    assert SectorOverride.objects.get().firm.reference == "fund"
    url = reverse("statistics")
    assert "Money market funds" in client.get(url).text
    assert b"S.123,Money market funds,1," in client.get(url, {"download": "totals"}).content
    assert b"none,S.122,2,15" in client.get(url, {"download": "flows"}).content
    assert "ends before" in client.get(url, {"until": "2001-01-01"}).text
    SectorRule.objects.filter(code__code="6419").update(sector="S.125")
    assert set(get_totals("sector")) == {"S.121", "S.123", "S.125", "other", "none"}


def test_compute_totals_predicts_change_from_accepting_flags(live_version, coder):
    scheme = Scheme.get_current()
    totals_before = compute_totals(scheme, "5")
    assert totals_before["firms_change_if_accepted"].abs().sum() > 0
    for case in Case.objects.open().filter(kind="flag"):
        code_id = next(pk for pk in case.firm.suggestions.get().code_ids if pk != case.code_id)
        recode_firm(
            firm_id=case.firm_id, scheme=scheme, code=scheme.codes.get(pk=code_id), user=coder
        )
    predicted = totals_before.select("group", pl.col("firms") + pl.col("firms_change_if_accepted"))
    assert predicted.filter(pl.col("firms") > 0).equals(
        compute_totals(scheme, "5")["group", "firms"]
    )


def test_compute_flows_runs_from_start_of_period_to_end(import_text, tmp_path):
    import_text(FIRMS_CSV)
    scheme, since = Scheme.get_current(), get_snapshot_time()
    import_text("firm_id,code\nbank,64921\nsociety,64191\n")
    import_text("firm_id,code\nbank,65110\n")
    flows = compute_flows(scheme, "sector", since, timezone.now(), "assets")
    assert flows["from", "to", "firms", "total"].rows() == [("S.122", "S.128", 1, 150)]

    import_text("firm_id,code\nnew,64191\n")
    import_text("firm_id,code\nnew,65110\n")
    for include_first_codes, expected in ((True, ["S.122", "none"]), (False, ["S.122"])):
        flows = compute_flows(
            scheme, "sector", since, timezone.now(), include_first_codes=include_first_codes
        )
        assert flows["from"].to_list() == expected

    path = tmp_path / "flows.csv"
    call_command("statistics", "--by", "5", "--flows-since", since.isoformat(), "--out", str(path))
    assert pl.read_csv(path, infer_schema=False)["from", "to", "firms"].rows() == [
        ("64191", "65110", "1"),
        ("64192", "64191", "1"),
        ("none", "65110", "1"),
    ]
