import io
import time
from types import SimpleNamespace

import polars as pl
import pytest
from django.db import transaction
from django.utils import timezone
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st

from finbins_web.api import auth, limits, schemas, suggestions, throttling
from finbins_web.api.models import Token
from finbins_web.api.suggestions import warm_model
from finbins_web.core.sql import fetch_rows
from finbins_web.lifecycle.services import promote_version
from finbins_web.scoring import storage
from finbins_web.scoring.models import ModelVersion
from finbins_web.scoring.storage import ArtifactStore

LENDER = {"firm_id": "new", "description": "Building society offering savings and mortgages"}


def to_json_firms(rows, version):
    """Return a file's rows as a client would send them, with names in another letter case."""
    figures = {name: name.swapcase() for name in version.figures} | {"size": "FTEempt"}
    return [
        {field: row.get(field) for field in ("firm_id", "name", "description", "code", "period")}
        | {
            "figures": {
                alias: row[name] for name, alias in figures.items() if row[name] is not None
            },
            "categories": {name.swapcase(): row[name] for name in version.categories},
        }
        for row in rows.iter_rows(named=True)
    ]


def build_unseen_rows(synthetic):
    """Return rows of new firms: some with one period, some with several, some undated."""
    rows = pl.read_csv(
        io.StringIO(synthetic.to_wide_table().write_csv()),
        schema_overrides={"code": pl.String, "period": pl.String, "firm_id": pl.String},
    )
    rows = rows.unique("firm_id", keep="last", maintain_order=True).head(150)
    firm_ids = [f"N{index}" for index in [*range(90), *range(30), *range(20), *range(5, 15)]]
    periods = ["2022"] * 90 + ["2023Q2"] * 30 + ["2021"] * 20 + [None] * 10
    return rows.with_columns(firm_id=pl.Series(firm_ids), period=pl.Series(periods))


def test_file_and_both_endpoints_give_same_result(
    api, live_version, synthetic, import_text, get_export_row
):
    rows = build_unseen_rows(synthetic)
    firms = to_json_firms(rows, live_version)
    firms += [LENDER, {"firm_id": "bare"}, LENDER | {"firm_id": "coarse", "code": "64.19"}]
    firms += [LENDER | {"firm_id": "dormant", "code": "99999"}]
    firms += [LENDER | {"firm_id": "wrong", "code": "65120"}]
    firms += [LENDER | {"firm_id": "gone", "code": "65120", "ceased": True}]
    writes_before = count_register_writes()
    suggested = api.suggest_codes(*firms)
    assert count_register_writes() == writes_before
    assert {"auto_coded", "flagged", "unchallenged"} <= {result["status"] for result in suggested}
    assert all(set(result) == set(schemas.ResultOut.model_fields) for result in suggested)
    assert not any(result["unknown_figures"] + result["unknown_categories"] for result in suggested)
    for index in (-6, -5, -2, 50):
        assert_results_match(api.suggest_codes(firms[index]), [suggested[index]])

    with transaction.atomic():
        assert_results_match(api.submit_firms(*firms), suggested)
        transaction.set_rollback(True)

    # A file's undated row is a whole return, whose gaps erase. A client's only adds.
    revised = set(rows.filter(pl.col("period").is_null())["firm_id"])
    import_text(rows.write_csv())
    unrevised = [result for result in suggested[: rows.height] if result["firm_id"] not in revised]
    assert_results_match([get_export_row(result["firm_id"]) for result in unrevised], unrevised)


def count_register_writes():
    """Return the rows written in this transaction, even if rolled back, by permanent table."""
    return dict(
        fetch_rows("""
            SELECT relname, n_tup_ins + n_tup_upd + n_tup_del FROM pg_stat_xact_user_tables
            WHERE schemaname IN ('public', 'features')
              AND relname NOT IN ('api_token', 'accounts_ratelimitcounter')
        """)
    )


def assert_results_match(results, expected):
    """Models add 32-bit floats, in an order that depends on the size of the batch."""
    for result, expected_result in zip(results, expected, strict=True):
        scalars = {name: value for name, value in result.items() if type(value) is not list}
        assert scalars == pytest.approx({name: expected_result[name] for name in scalars}, abs=1e-4)


@seed(1)
@settings(
    max_examples=15,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(data=st.data())
def test_suggestions_match_stored_results_for_any_items(api, live_version, data):
    amounts = st.sampled_from([0, 3.5, 2500, "1,200", "..", "ten", None])
    item = st.fixed_dictionaries(
        {"firm_id": st.sampled_from(["a", " a", "b", 7])},
        optional={
            "description": st.sampled_from(["Retail bank", "Life insurance", "", None]),
            "code": st.sampled_from(["64.19/1", 65110, "99999", "4"]),
            "period": st.sampled_from([2021, "2022Q1", "2023", None]),
            "ceased": st.sampled_from([True, "no", None]),
            "size": amounts,
            "figures": st.dictionaries(st.sampled_from(live_version.figures[:3]), amounts),
        },
    )
    items = data.draw(st.lists(item, min_size=3, max_size=6))
    suggested = api.suggest_codes(*items)
    with transaction.atomic():
        stored = api.submit_firms(*items)
        transaction.set_rollback(True)
    assert [result.pop("error", None) for result in stored] == [
        result.pop("error", None) for result in suggested
    ]
    assert_results_match(stored, suggested)


def test_suggestions_ignore_stored_firm_with_same_id(api, live_version):
    figure = live_version.figures[0]
    items = [
        LENDER | {"period": "2021", "figures": {figure: 10}},
        LENDER | {"period": "2022", "figures": {figure: 20}},
        LENDER | {"figures": {figure: 90_000}},
    ]
    expected = api.suggest_codes(*items)
    api.submit_firms({"firm_id": "new", "code": "65110", "period": "2024", "figures": {figure: 1}})
    assert api.suggest_codes(*items) == expected


def test_results_list_five_suggestions_and_unknown_feature_names(api, live_version):
    firm = LENDER | {"figures": {"Llamas": 3, "Employees": 9}, "categories": {"Colour": "red"}}
    for result, rejected in (api.suggest_codes(firm, {}), api.submit_firms(firm, {})):
        schemas.ResultOut(**result)
        assert result["model_version"] == live_version.pk and len(result["suggestions"]) == 5
        assert result["suggestions"][0] == {
            "code": result["code_1"],
            "title": result["title_1"],
            "probability": result["probability_1"],
        }
        assert (result["unknown_figures"], result["unknown_categories"]) == (["Llamas"], ["Colour"])
        assert rejected["status"] == "error"
    assert api.suggest_codes() == []


def test_own_scheme_accepts_any_code_and_notation(api, import_text, train_version):
    examples = [("bakes bread", "10.1"), ("mends shoes", "20.2")] * 6
    lines = [f"{index},{text},{code}" for index, (text, code) in enumerate(examples)]
    import_text("\n".join(["id,text,code", *lines]), scheme="own")
    train_version()
    firms = [
        {"firm_id": f"N{code}", "description": "bakes bread", "code": code}
        for code in (101, "30.3")
    ]
    suggested = api.suggest_codes(*firms)
    assert [(result["code"], len(result["suggestions"])) for result in suggested] == [
        ("10.1", 2),
        ("30.3", 2),
    ]
    assert_results_match(api.submit_firms(*firms)[:1], suggested[:1])
    assert api.get("/firms/N30.3")["code"] == "30.3"


def test_warm_model_reads_no_artifact_for_new_firm(api, live_version, synthetic, monkeypatch):
    ModelVersion.objects.update(created_at=timezone.now())  # Part of the model cache key.
    warm_model(suggestions.get_live_model().model)
    monkeypatch.delattr(storage, "fetch_binary_rows")
    results = api.suggest_codes(
        LENDER, *to_json_firms(build_unseen_rows(synthetic).head(5), live_version)
    )
    assert all(result["code_1"] for result in results)


def test_suggestions_without_model_get_409(api):
    assert "finbins train" in api.post("/suggestions", {"firms": [LENDER]}, status=409)["detail"]


def test_caches_expire_after_promotion_and_revocation(
    api, live_version, monkeypatch, django_assert_num_queries
):
    # A stopped clock, so that only the test can expire the caches.
    now = time.monotonic()
    monkeypatch.setattr(limits, "CACHE_TTL", 1)
    for module in (suggestions, auth, throttling):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: now))
    for _ in range(3):  # The third request reserves quota for two.
        api.suggest_codes(LENDER)
    with django_assert_num_queries(0):
        api.suggest_codes(LENDER)

    successor = ModelVersion.objects.get(pk=live_version.pk)
    successor.pk, successor.status = None, ModelVersion.Status.WAITING
    successor.save()
    for name, content in ArtifactStore(live_version.pk).items():
        ArtifactStore(successor.pk).add_artifact(name, content)
    promote_version(version=successor)
    now += 1
    assert api.suggest_codes(LENDER)[0]["model_version"] == successor.pk
    auth.revoke_tokens(tokens=Token.objects.all())
    now += 1
    api.post("/suggestions", {"firms": [LENDER]}, status=401)
    time.sleep(max(0, now - time.monotonic()))  # Later tests need an expired cache.
