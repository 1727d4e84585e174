"""Exports of past states and of changes."""

import polars as pl
import pytest
from django.urls import reverse

from finbins_web.core.exceptions import FinBinsError
from finbins_web.features.selectors import get_snapshot_time
from finbins_web.pipeline.exporters import write_export


@pytest.fixture
def snapshot_time(import_text):
    import_text("firm_id,name,code,ceased\na,Alpha,64191,no\nb,Beta,65110,no\n")
    time = get_snapshot_time().isoformat()
    import_text("firm_id,name,code,ceased\na,Renamed,66110,yes\nc,Gamma,64191,no\n")
    return time


def read_export(tmp_path, *columns, **filters):
    write_export(tmp_path / "out.csv", **filters)
    return pl.read_csv(tmp_path / "out.csv", infer_schema=False).select(columns).rows()


def test_export_as_of_returns_past_state(snapshot_time, tmp_path):
    columns = ("firm_id", "name", "code", "ceased")
    assert read_export(tmp_path, *columns, as_of=snapshot_time) == [
        ("a", "Alpha", "64191", "false"),
        ("b", "Beta", "65110", "false"),
    ]
    assert read_export(tmp_path, "firm_id", as_of=snapshot_time[:10])[:2] == [("a",), ("b",)]
    assert read_export(tmp_path, *columns, as_of="2001-01-01") == []


def test_export_since_includes_previous_code(snapshot_time, tmp_path):
    changes = read_export(tmp_path, "firm_id", "previous_code", "code", since=snapshot_time)
    assert changes == [("a", "64191", "66110"), ("c", None, "64191")]


def test_export_rejects_ambiguous_date_and_unused_scheme(snapshot_time, tmp_path):
    with pytest.raises(FinBinsError, match="not a date like"):
        read_export(tmp_path, as_of="01/02/2026")
    with pytest.raises(FinBinsError, match="No firm has a code in NACE Rev. 2"):
        read_export(tmp_path, scheme="nace-2")


def test_export_page_allows_analyst_and_denies_coder(snapshot_time, client, create_user):
    client.force_login(create_user("analyst"))
    assert b"Renamed" in client.get(reverse("export"), {"format": "csv"}).getvalue()
    client.force_login(create_user("coder"))
    assert client.get(reverse("export"), {"format": "csv"}).status_code == 403
