"""Training options, the training job, and scheduled training."""

import io

import pytest
from django.core.management import call_command
from django.db import transaction
from django.urls import reverse
from django.utils import timezone
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from finbins_web.core.exceptions import InvalidInputError
from finbins_web.jobs.models import PLANNING_CHUNK
from finbins_web.jobs.schedules import enqueue_scheduled
from finbins_web.jobs.services import cancel_job
from finbins_web.jobs.worker import run_next_chunk
from finbins_web.lifecycle.cli import describe_version, has_option_changes
from finbins_web.lifecycle.services import (
    promote_version,
    prune_versions,
    start_training,
)
from finbins_web.lifecycle.tasks import TrainJob
from finbins_web.lifecycle.training import TrainingOptions, create_version, resolve_options
from finbins_web.monitoring.alerts import raise_alert
from finbins_web.pipeline.scheme_change import change_scheme, prepare_recoding
from finbins_web.pipeline.services import start_import
from finbins_web.register.models import Feature, Scheme
from finbins_web.register.schemes import get_or_create_scheme
from finbins_web.review.services.audits import answer_audit, claim_audit, draw_audits
from finbins_web.review.services.cases import claim_next_case
from finbins_web.review.services.decisions import decide_case
from finbins_web.scoring.models import ModelArtifact, ModelVersion
from finbins_web.tables.options import ReadOptions

FIRMS = "firm_id,code,loans,assets\n1,64191,5,9\n2,65110,0,7\n"


CHOSEN = {
    "target_error": 0.01,
    "level": 3,
    "figures": ["loans", "loans/assets"],
    "totals": ["assets"],
}


def get_live_options():
    return ModelVersion.get_live(Scheme.get_current()).options


def add_version(changes, *, promoted=True):
    """Create a version with the options that a training would give it, and no model."""
    version = create_version(scheme=Scheme.get_current(), changes=changes, user=None)
    version.status = ModelVersion.Status.WAITING
    version.save()
    if promoted:
        promote_version(version=version)
    return version


def test_every_caller_inherits_options_until_reset(import_text, api, run_jobs, client, create_user):
    import_text("firm_id,kind,code\n1,bank,64191\n2,life,65110\n")
    chosen = {"target_error": 0.01, "level": 3}
    call_command("train", "--target-error", "0.01", "--level", "3")

    api.post("/jobs", {"kind": "train"}, status=202)
    run_jobs()
    assert get_live_options() == chosen
    call_command("recode", "--to", "nace-2.1", "--yes")
    assert get_live_options() == chosen
    assert (
        ModelVersion.get_live(Scheme.get_current()).evaluation["automatic"]["target_error"] == 0.01
    )
    call_command("train", "--reset", "level")
    assert get_live_options() == {"target_error": 0.01}
    call_command("train", "--reset", "--level", "2")
    assert get_live_options() == {"target_error": 0.05, "level": 2}

    client.force_login(create_user("analyst"))
    assert client.get(reverse("train")).context["form"].initial["level"] == 2
    client.post(reverse("train"), {"target_error": "7", "level": ""})
    run_jobs()
    assert get_live_options() == {"target_error": 0.07}
    assert ModelVersion.objects.exclude(went_live_at=None).count() == 6


def test_training_inherits_from_one_queued_before_it(small_register, run_jobs):
    start_training(options={"target_error": 0.02})
    start_training(options={"level": 2})
    run_jobs()
    assert get_live_options() == {"target_error": 0.02, "level": 2}


def test_trial_options_are_inherited_only_after_promotion(import_text):
    import_text(FIRMS)
    add_version({"target_error": 0.01})
    trial = add_version({"figures": ["loans/assets"], "level": 2}, promoted=False)
    assert trial.options == {"target_error": 0.01, "figures": ["loans/assets"], "level": 2}
    assert resolve_options(trial.scheme, {}) == (TrainingOptions(0.01), [])
    promote_version(version=trial)
    assert resolve_options(trial.scheme, {}) == (TrainingOptions(0.01, 2, ["loans/assets"]), [])


def test_recode_drops_inherited_values_that_no_longer_fit(import_text):
    import_text(FIRMS)
    add_version(CHOSEN | {"level": 5})
    new_scheme = get_or_create_scheme("nace-2.1")
    prepare_recoding(new_scheme=new_scheme)
    change_scheme(new_scheme=new_scheme)
    new_scheme.refresh_from_db()
    Feature.objects.filter(name="assets").update(exclusion_reason="A copy of the code.")

    assert resolve_options(new_scheme, {}) == (
        TrainingOptions(0.01, None, ["loans"], None),
        [
            f"The inherited level 5 is not a level of {new_scheme}.",
            "These inherited figures are no longer usable: loans/assets.",
            "These inherited totals are no longer usable: assets.",
        ],
    )
    explicit = {"level": 5, "figures": ["assets"], "totals": None}
    assert resolve_options(new_scheme, explicit) == (TrainingOptions(0.01, 5, ["assets"]), [])


def test_options_follow_any_sequence_of_trainings(import_text):
    import_text(FIRMS)
    changes = st.fixed_dictionaries(
        {},
        optional={
            "target_error": st.sampled_from([None, 0.01, 0.03, 0.2]),
            "level": st.sampled_from([None, 0, 3]),
            "figures": st.sampled_from([None, ["loans"], ["size", "loans/assets"]]),
            "totals": st.sampled_from([None, ["assets"]]),
        },
    )

    @settings(
        max_examples=20, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
    )
    @given(st.lists(st.tuples(changes, st.booleans()), min_size=2, max_size=5))
    @transaction.atomic
    def check_sequence(trainings):
        live_options, held_target = {"target_error": 0.05}, 1
        for requested, promoted in trainings:
            inherited = {"target_error": min(live_options["target_error"], held_target)}
            merged = live_options | inherited | requested
            expected = {"target_error": 0.05} | {
                key: value for key, value in merged.items() if value is not None
            }
            assert add_version(requested, promoted=promoted).options == expected
            if promoted:
                live_options, held_target = expected, 1
            else:
                held_target = expected["target_error"]
        transaction.set_rollback(True)

    check_sequence()


@pytest.mark.parametrize(
    ("options", "expected"),
    [({}, False), ({"target_error": 0.05}, False), ({"target_error": 0.01}, True)],
)
def test_has_option_changes_compares_with_version(options, expected):
    version = ModelVersion(options={"level": 3}, as_of=timezone.now())
    assert has_option_changes(options, version) is expected


@pytest.mark.parametrize("target_error", [0, 1, 5, float("nan")])
def test_start_training_rejects_target_error_out_of_range(target_error):
    with pytest.raises(InvalidInputError, match=f"between 0 and 1.* got {target_error}"):
        start_training(options={"target_error": target_error})


def test_train_job_stores_released_stage_indexes_and_chunk_keys(small_register, run_jobs):
    """A job that an earlier release left unfinished continues from these rows."""
    job = start_training()
    run_jobs()
    version_id = ModelVersion.objects.get().pk
    chunks = job.chunks.exclude(number=PLANNING_CHUNK).order_by("stage", "number")
    assert chunks.values_list("stage", "arguments").first() == (1, {"open": True})
    assert chunks.first().result.keys() == {"version", "stages"}
    assert chunks.filter(stage=3).last().arguments == {"version": version_id, "step": "peers"}
    assert chunks.values_list("stage", "arguments").last() == (4, {"version": version_id})


def test_failed_or_cancelled_training_leaves_no_version(small_register, run_jobs):
    job = start_training()
    while not ModelArtifact.objects.exists():
        assert run_next_chunk("bulk")
    cancel_job(job=job)
    assert not ModelVersion.objects.exists() and not ModelArtifact.objects.exists()

    job = start_training(options={"figures": ["llamas"]})
    run_jobs()
    job.refresh_from_db()
    assert "llamas" in job.error and not ModelVersion.objects.exists()

    ModelVersion.objects.create(scheme_id=job.arguments["scheme"], as_of=timezone.now())
    assert prune_versions()["deleted"] == 1


def test_training_accepts_codes_with_one_firm(import_text, train_version, get_export_row):
    import_text("firm_id,text,code,loans\n1,Bank,64191,5\n2,Life insurer,65110,0\n3,A bank,,4\n")
    assert train_version().firm_count == 2
    assert get_export_row("3")["status"] == "needs_coding"


@pytest.mark.parametrize("pretrained", ["off", ""])
def test_version_report_mentions_missing_pretrained_vectors(
    import_text, train_version, monkeypatch, pretrained
):
    monkeypatch.setenv("FINBINS_PRETRAINED", pretrained)
    import_text("firm_id,text,code\n1,A bank,6419\n2,An insurer,6511\n", scheme="own")
    is_mentioned = "FINBINS_PRETRAINED" in "".join(describe_version(train_version()))
    assert is_mentioned == (pretrained == "off")


def test_scheduled_training_uses_live_options_and_audits(
    small_register,
    train_version,
    review_factory,
    coder,
    other_coder,
    import_text,
    run_jobs,
    monkeypatch,
):
    assert not TrainJob.should_run()
    first = train_version(target_error=0.01)
    draw_audits(scheme=review_factory.scheme, count=5, seed=0)
    while audit := claim_audit(user=other_coder):
        answer_audit(audit_id=audit.pk, code=review_factory.codes["6530"], user=other_coder)
    import_text("firm_id,name\na,One\nb,Two\n")
    monkeypatch.setenv("FINBINS_RETRAIN_AFTER", "2")
    for _ in range(2):
        assert not TrainJob.should_run()
        decide_case(
            case_id=claim_next_case(user=coder).pk, code=review_factory.codes["6419"], user=coder
        )
    assert enqueue_scheduled(TrainJob) and not TrainJob.should_run()
    run_jobs()
    second = ModelVersion.get_live(review_factory.scheme)
    assert second.pk > first.pk and second.options == first.options
    assert second.evaluation["wrong_codes"]["audits_wrong"] == 5
    assert not TrainJob.should_run()


def test_scheduled_training_creates_first_model_for_api_firms(review_factory, api, run_jobs):
    review_factory.version.delete()
    [result] = api.submit_firms({"firm_id": "1", "description": "A savings bank"})
    assert result["status"] == "pending"
    assert enqueue_scheduled(TrainJob)
    run_jobs()
    assert api.get("/firms/1")["code_1"] == "6419"


def test_alert_lowers_new_code_count_for_scheduled_training(small_register, train_version):
    version = train_version()
    ModelVersion.objects.update(firm_count=10_000)  # Without an alert, 2,500 codes are needed.
    small_register(1000, 200)
    assert not TrainJob.should_run()
    raise_alert(scheme=version.scheme, measure="codes", week=version.as_of.date(), message="Drift")
    small_register(2000, 199)
    assert not TrainJob.should_run()
    small_register(3000, 1)
    assert TrainJob.should_run()

    options = ReadOptions()
    start_import(kind="firms", file=io.BytesIO(b"firm_id\n1\n"), name="firms.csv", options=options)
    assert not TrainJob.should_run()
