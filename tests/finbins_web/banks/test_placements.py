import polars as pl
import pytest

from finbins_web.banks.models import Bank, Placement
from finbins_web.banks.report import render_study_file
from finbins_web.banks.selectors.placements import (
    compute_percentiles,
    get_stored_paths,
    predict_merger_path,
)
from finbins_web.banks.selectors.results import build_paths_table, get_study_summary
from finbins_web.banks.services.placements import place_banks, record_ruling
from finbins_web.banks.services.studies import discard_study, publish_study
from finbins_web.banks.tasks import PlaceBanksJob
from finbins_web.core.exceptions import FinBinsError
from finbins_web.jobs.models import Job
from finbins_web.jobs.schedules import enqueue_scheduled


def select_typical_bank(filings, business_model):
    """Return the seven filings of an eligible bank that always has `business_model`."""
    never_moves = pl.col("drawn_from").eq(business_model).sum().over("bank_id") == 7
    is_generalist = pl.col("other_consumer_loans") < pl.col("total_assets") / 2
    return filings.filter(never_moves, is_generalist, parent_id="").sort("bank_id", "year").head(7)


def test_scheduled_job_places_new_filings_and_keeps_rulings(study, import_banks, filings, run_jobs):
    def import_and_place(rows):
        import_banks(rows.with_columns(bank_id=pl.lit("NEW"), country=pl.lit("CH")))
        assert enqueue_scheduled(PlaceBanksJob)
        run_jobs()
        return get_stored_paths(study, [Bank.objects.get(reference="NEW")])[0]

    assert not enqueue_scheduled(PlaceBanksJob)
    original_members = render_study_file(study, "banks.csv")
    retail = select_typical_bank(filings, "Pure retail")
    investment = select_typical_bank(filings, "Investment")
    path = import_and_place(pl.concat([retail.head(3), investment.tail(4)]))
    assert path.steps[0].business_model == "Pure retail"
    assert path.latest.business_model == "Investment"
    assert [peer.business_model for peer in path.peers] == ["Investment"] * 5
    move = study.moves.get(bank__reference="NEW")
    with pytest.raises(FinBinsError, match="Give a reason"):
        record_ruling(move=move, cluster=move.from_cluster)
    record_ruling(move=move, cluster=move.from_cluster, reason="A one-off sale")
    with pytest.raises(FinBinsError, match="already overridden"):
        record_ruling(move=move, cluster=move.to_cluster)

    Job.objects.update(schedule_key=None)  # As if a schedule period had passed.
    revised_path = import_and_place(investment.tail(4).with_columns(pl.col("equity") + 1))
    [ruled_step] = [step for step in revised_path.steps if step.year == move.year]
    assert (ruled_step.business_model, ruled_step.placed_in) == ("Pure retail", "Investment")
    assert study.moves.get(pk=move.pk).reason == "A one-off sale"
    assert render_study_file(study, "banks.csv") == original_members
    with pytest.raises(FinBinsError, match="published is kept"):
        discard_study(study=study)


def test_yearly_figures_aggregate_the_placed_banks(study, filings):
    summary = get_study_summary(study)
    included = build_paths_table(study).filter(pl.col("set_aside").is_null())
    banks = included.filter(year=2024).join(filings, ["bank_id", "year"])
    sums = banks.filter(cluster=2).select(pl.selectors.numeric().sum()).row(0, named=True)
    earning_assets = sum(
        sums[name] for name in ("net_loans", "securities", "interbank_assets", "trading_assets")
    )
    [row] = [row for row in summary["by_year"] if (row["year"], row["cluster"]) == (2024, 2)]
    total_assets = banks["total_assets"].sum()
    assert row["share_of_assets"] == pytest.approx(sums["total_assets"] / total_assets)
    assert row["return_on_assets"] == pytest.approx(sums["net_income"] / sums["total_assets"])
    assert row["net_interest_margin"] == pytest.approx(sums["net_interest_income"] / earning_assets)
    outliers = study.members.filter(status="outlier").values_list("bank__reference", flat=True)
    assert outliers and set(outliers) <= set(banks["bank_id"])
    changes = included.filter(pl.col("cluster") != pl.col("cluster").shift().over("bank_id"))
    move_count = sum(move["banks"] for move in summary["moves"] if move["from"] != move["to"])
    assert move_count == len(changes) > 0
    assert min(move.year for move in study.moves.all()) > 2021


def test_merger_path_sums_amounts_and_percentiles_rank_within_cluster(study, filings):
    frames = [select_typical_bank(filings, name) for name in ("Pure retail", "Universal")]
    banks = [Bank.objects.get(reference=frame["bank_id"][0]) for frame in frames]
    sums = pl.concat(frames).filter(pl.col("year") > 2021).sum()
    path = predict_merger_path(study, *banks)
    expected_loans = sums["net_loans"][0] / sums["total_assets"][0]
    assert path.latest.variables["net_loans"] == pytest.approx(expected_loans)
    assert not {peer.bank_id for peer in path.peers} & {bank.reference for bank in banks}

    step = get_stored_paths(study, banks)[0].latest
    members = study.members.filter(cluster=step.cluster, status="clustered")
    is_lower = [member.variables[0] < step.variables["net_loans"] for member in members]
    expected_percentile = 100 * sum(is_lower) / len(is_lower)
    assert compute_percentiles(study, step)["net_loans"] == pytest.approx(expected_percentile)


def test_draft_study_places_new_filings_only_once_published(
    import_banks, run_study, filings, run_jobs
):
    import_banks(filings.filter(pl.col("year") <= 2020))
    study, discarded = run_study(), run_study(k=2)
    discard_study(study=discarded)
    import_banks(filings.filter(year=2021))
    assert not enqueue_scheduled(PlaceBanksJob)
    publish_study(study=study)
    run_jobs()
    expected = {(study.pk, year) for year in range(2018, 2022)}
    assert set(Placement.objects.values_list("study", "year")) == expected
    assert place_banks(study=study, bank_ids=[]) == 0
