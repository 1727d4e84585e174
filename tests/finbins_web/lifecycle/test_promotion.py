"""Challenger evaluation, promotion, stops, withdrawal and pruning."""

import io
from unittest.mock import Mock

import pytest
from django.core.management import call_command
from django.utils import timezone

from finbins_web.core.exceptions import FinBinsError
from finbins_web.jobs.schedules import enqueue_scheduled
from finbins_web.lifecycle.promotion import evaluate_challenger, stop_automatic_coding
from finbins_web.lifecycle.services import (
    promote_version,
    prune_versions,
    restart_automatic_coding,
    withdraw_version,
)
from finbins_web.monitoring.models import Alert
from finbins_web.monitoring.tasks import EnforceTargetJob, MailAlertsJob
from finbins_web.register.models import CodeChange, Firm
from finbins_web.review.models import Audit, Case
from finbins_web.review.services.decisions import decide_case, recode_firm, undo_decision
from finbins_web.scoring.models import ModelArtifact, ModelVersion, Suggestion, SuggestionSnapshot
from finbins_web.scoring.storage import load_model


def run_models_command(*arguments):
    call_command("models", *map(str, arguments), stdout=(output := io.StringIO()))
    return output.getvalue()


def test_challenger_with_more_data_or_other_options_goes_live(small_register, train_version):
    first = train_version()
    assert first.is_live and not first.reason
    small_register(120, 40)
    second = train_version(target_error=0.1)
    assert second.is_live and "no worse" in second.reason
    assert second.comparison["firms"] == 160
    coarser = train_version(level=2)
    assert coarser.is_live and "coarser of their levels" in coarser.reason
    assert coarser.comparison["right"] == 160
    assert set(Suggestion.objects.values_list("version", flat=True)) == {coarser.pk}


def test_comparison_uses_audited_codes_unless_later_changed(
    small_register, train_version, review_factory, coder
):
    train_version()
    first, second = (Firm.objects.get(reference=reference) for reference in "04")
    for firm in (first, second):
        result = {"final_code": review_factory.codes["6530"], "settled_at": timezone.now()}
        Audit.objects.create(firm=firm, scheme=review_factory.scheme, **result)
    recode_firm(
        firm_id=second.pk,
        scheme=review_factory.scheme,
        code=review_factory.codes["6419"],
        user=coder,
    )
    assert train_version().comparison.items() >= {"firms": 120, "right": 119}.items()


def test_worse_challenger_waits_and_can_be_promoted_and_rolled_back(
    live_version, clone_version, run_jobs
):
    # Without figures it is worse, unless they leak the code, so that neither may use them.
    exclusions = dict.fromkeys(live_version.figures, "A copy.")
    without_figures = clone_version(
        live_version, status="training", figures=[], exclusion_reasons=exclusions
    )
    evaluate_challenger(version=without_figures)
    assert (
        without_figures.is_live
        and without_figures.comparison["lost"] == without_figures.comparison["gained"] == 0
    )

    promote_version(version=live_version)
    worse = clone_version(live_version, status="training", figures=[])
    evaluate_challenger(version=worse)
    assert worse.status == "waiting" and f"worse than {live_version}" in worse.reason
    assert f"finbins models promote {worse.pk}" in run_models_command()

    assert f"{worse} is live" in run_models_command("promote", worse.pk)
    assert set(Suggestion.objects.values_list("version", flat=True)) == {worse.pk}
    assert f"{without_figures} is live again" in run_models_command("rollback")
    assert f"{live_version} is live again" in run_models_command("rollback")
    for arguments, cause in [
        (["rollback"], "no version before"),
        (["promote", live_version.pk], "already live"),
        (["promote", 999_999], "no model 999999"),
        (["promote"], "promote VERSION"),
    ]:
        with pytest.raises(FinBinsError, match=cause):
            run_models_command(*arguments)


def test_challenger_replaces_unreadable_live_model(small_register, train_version, clone_version):
    trained = train_version()
    for corrupt in (
        lambda artifacts: artifacts.delete(),
        lambda artifacts: artifacts.update(content=b"not a zip file"),
        lambda artifacts: artifacts.exclude(name__in=["about", "version"]).delete(),  # Read lazily.
    ):
        live, challenger = clone_version(trained), clone_version(trained, status="training")
        promote_version(version=live)
        corrupt(live.artifacts.all())
        evaluate_challenger(version=challenger)
        assert challenger.is_live
        assert challenger.reason == f"{live} could not be read, so the two were not compared."


def test_other_errors_do_not_skip_comparison(
    small_register, train_version, clone_version, monkeypatch
):
    live = train_version()
    challenger = clone_version(live, status="training")
    for error_type in (KeyError, ValueError):
        failing_model = Mock(**{"predict_with_diagnostics.side_effect": error_type("a bug")})
        models = {live: failing_model, challenger: load_model(challenger)}
        monkeypatch.setattr("finbins_web.lifecycle.promotion.load_model", models.get)
        with pytest.raises(error_type, match="a bug"):
            evaluate_challenger(version=challenger)
        assert ModelVersion.get_live(live.scheme) == live


def test_failed_audits_stop_automatic_coding_until_restart(
    live_version,
    answer_audits,
    automatic_codings,
    import_copies,
    clone_version,
    create_user,
    run_jobs,
    mailoutbox,
    client,
):
    supervisor = create_user("supervisor")
    supervisor.email = "supervisor@example.org"
    supervisor.save()
    answer_audits(live_version.scheme, 3, wrong_count=1)
    assert not enqueue_scheduled(EnforceTargetJob)
    answer_audits(live_version.scheme, 20, wrong_count=12)
    assert enqueue_scheduled(EnforceTargetJob)
    run_jobs()
    assert enqueue_scheduled(MailAlertsJob)
    run_jobs()
    [mail] = mailoutbox
    assert mail.to == [supervisor.email] and "13 of 23 automatic codes wrong" in mail.body
    client.force_login(supervisor)
    assert "The error target is broken" in client.get("/admin/").text

    initial_count = automatic_codings.count()
    import_copies(automatic_codings, "new")
    assert automatic_codings.count() == initial_count

    challenger = clone_version(live_version, status="training")
    evaluate_challenger(version=challenger)
    assert challenger.status == "waiting" and "misses the error target" in challenger.reason

    run_models_command("restart")
    assert automatic_codings.count() > initial_count * 1.5
    assert not Alert.objects.open().exists()
    assert "no alert" in run_models_command("check")


def test_persistent_stop_applies_to_running_scoring_and_to_next_version(
    live_version, automatic_codings, import_copies, clone_version, run_jobs, monkeypatch
):
    initial_count, model = automatic_codings.count(), load_model(live_version)
    predict, auto_codable_counts = model.predict_with_diagnostics, []

    def predict_then_stop(*arguments, **options):
        predictions = predict(*arguments, **options)
        auto_codable_counts.append(predictions.is_auto_codable.sum())
        stop_automatic_coding(version=live_version, reason="By a user.", persistent=True)
        return predictions

    with monkeypatch.context() as patch:
        patch.setattr(model, "predict_with_diagnostics", predict_then_stop)
        import_copies(automatic_codings, "new")
    assert sum(auto_codable_counts) > 0
    assert automatic_codings.count() == initial_count
    output = run_models_command("promote", clone_version(live_version).pk)
    assert "Automatic coding is stopped. By a user." in output
    assert automatic_codings.count() == initial_count


def test_withdrawn_codes_wait_for_coder_and_snapshots_survive_pruning(
    live_version, automatic_codings, clone_version, coder, get_export_row, run_jobs
):
    code_ids = dict(automatic_codings.values_list("firm", "code"))
    run_models_command("promote", clone_version(live_version).pk)
    assert f"Sent {len(code_ids)} automatic codes" in run_models_command(
        "withdraw", live_version.pk
    )
    cases = Case.objects.open().filter(firm__in=code_ids, kind="uncoded")
    assert cases.count() == len(code_ids) > 0
    case = cases.first()
    undo_decision(
        decision_id=decide_case(case_id=case.pk, code=case.code, user=coder).pk, user=coder
    )

    for _ in range(3):
        promote_version(version=clone_version(live_version))
    unused = [clone_version(live_version).pk for _ in range(3)]
    run_jobs()
    assert not automatic_codings.exists()
    assert get_export_row(case.firm.reference)["status"] == "needs_coding"

    assert prune_versions() == {"pruned": 1, "deleted": 1}
    assert not ModelArtifact.objects.filter(version__in=[live_version.pk, unused[0]]).exists()
    referenced_ids = CodeChange.objects.exclude(model_version=None).values_list(
        "model_version", flat=True
    )
    assert set(referenced_ids) <= set(ModelVersion.objects.values_list("pk", flat=True))
    snapshots = SuggestionSnapshot.objects.filter(version=live_version)
    assert {snapshot.firm_id: snapshot.code_ids[0] for snapshot in snapshots} == code_ids
    with pytest.raises(FinBinsError, match="pruned"):
        run_models_command("promote", live_version.pk)


def test_lifecycle_events_are_logged(small_register, train_version, clone_version, caplog):
    live = train_version()
    evaluate_challenger(version=clone_version(live, status="training"), hold_reason="A trial.")
    withdraw_version(version=live)
    restart_automatic_coding(version=live)
    assert [event for event in caplog.messages if event != "job_done"] == [
        "model_promoted",
        "model_held_back",
        "automatic_coding_stopped",
        "model_withdrawn",
        "automatic_coding_restarted",
    ]
