"""Pages that list, show, train, control and try model versions."""

from collections.abc import Iterator
from typing import Any

from django.contrib import messages
from django.contrib.auth.models import User
from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect
from django.template.response import TemplateResponse
from django.views.decorators.http import require_POST

from classifier.data import FirmBatch
from finbins_web.core.exceptions import FinBinsError
from finbins_web.core.views import get_request_user, render_page, require_permission
from finbins_web.jobs.models import Job
from finbins_web.lifecycle import plots, promotion, selectors, services
from finbins_web.lifecycle.forms import TrainingForm
from finbins_web.lifecycle.tasks import TrainJob
from finbins_web.register.models import Feature, Scheme
from finbins_web.register.schemes import get_scheme_index
from finbins_web.scoring.models import ModelVersion
from finbins_web.scoring.storage import load_model

PROMOTE_PERMISSION = "scoring.change_modelversion"
CONTROL_PERMISSION = "scoring.control_automatic"
MAX_LISTED_VERSIONS = 200
MAX_TEXT_LENGTH = 5000


def list_versions(request: HttpRequest) -> HttpResponse:
    """List the versions, with the progress towards the next scheduled training."""
    scheme = Scheme.get_current()
    live = ModelVersion.get_live(scheme)
    versions = selectors.list_version_summaries()[:MAX_LISTED_VERSIONS]
    context: dict[str, Any] = {"versions": versions, "live": live}
    if live and (newest := selectors.get_newest_version(live.scheme)):
        context["rollback_version"] = selectors.get_rollback_version(live)
        context["decision_count"] = selectors.count_decisions_since(newest)
        context["retraining_threshold"] = selectors.get_retraining_threshold(newest)
    return render_page(request, "lifecycle/versions.html", "Model versions", **context)


def show_version(request: HttpRequest, version_id: int) -> HttpResponse:
    """Show a version's evaluation, features, settings and controls."""
    versions = ModelVersion.objects.select_related("scheme", "created_by")
    version = get_object_or_404(versions, pk=version_id)
    labels = dict(Feature.objects.exclude(label="").values_list("name", "label"))
    figures = version.options.get("figures") or version.figures
    return render_page(
        request,
        "lifecycle/version.html",
        str(version),
        version=version,
        live=version.is_live and version,
        rollback_version=version.is_live and selectors.get_rollback_version(version),
        can_promote=not selectors.get_promotion_denial_reason(version),
        auto_coded_count=version.went_live_at and selectors.get_automatic_codings(version).count(),
        figures=[(name, labels.get(name)) for name in figures],
        hyperparameters=list(_flatten_settings(version.settings.get("tuned", {}))),
        evaluation=version.evaluation,
        **_get_evaluation_context(version),
    )


def _flatten_settings(settings: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[str, str]]:
    """Yield the key path and the formatted scalar values of each nested dictionary."""
    if not isinstance(settings, dict):
        return
    scalars = [
        f"{key} {value:.4g}" if type(value) is float else f"{key} {value}"
        for key, value in settings.items()
        if not isinstance(value, dict | None)
    ]
    if scalars:
        yield ", ".join(dict.fromkeys(path)), ", ".join(scalars).replace("_", " ")
    for key, value in settings.items():
        yield from _flatten_settings(value, (*path, key))


def _get_evaluation_context(version: ModelVersion) -> dict[str, Any]:
    """Return the charts and tables of the evaluation, or nothing if it covers no firm."""
    evaluation, titles = version.evaluation, get_scheme_index(version.scheme).titles
    if not evaluation.get("firms"):
        return {}
    return {
        "charts": plots.plot_evaluation(evaluation),
        "calibration_chart": plots.plot_calibration(evaluation),
        "top_k": evaluation["top_k"][-1],
        "confused_pairs": [
            pair | {f"{role}_title": titles.get(pair[role]) for role in ("recorded", "suggested")}
            for pair in evaluation["confused"]
        ],
        "code_metrics": [row | {"title": titles.get(row["code"])} for row in evaluation["by_code"]],
    }


@require_POST
def control_version(request: HttpRequest, version_id: int) -> HttpResponse:
    """Apply the posted `action`: promote, stop, restart or withdraw."""
    version = get_object_or_404(ModelVersion, pk=version_id)
    action = request.POST.get("action", "")
    permission = PROMOTE_PERMISSION if action == "promote" else CONTROL_PERMISSION
    user = require_permission(request, permission)
    try:
        messages.success(request, _apply_action(action, version, user))
    except FinBinsError as error:
        messages.error(request, str(error))
    return redirect("model", version.pk)


def _apply_action(action: str, version: ModelVersion, user: User) -> str:
    """Return the message that confirms `action`."""
    match action:
        case "promote":
            services.promote_version(version=version)
            return f"{version} is live. Firms are being rescored with it."
        case "stop":
            reason = f"Stopped by {user}."
            promotion.stop_automatic_coding(version=version, reason=reason, persistent=True)
            return "No firm is coded automatically until you restart it."
        case "restart":
            services.restart_automatic_coding(version=version)
            return "Automatic coding has restarted. Firms that wait for a code are being rescored."
        case "withdraw":
            services.withdraw_version(version=version, user=user)
            return f"The automatic codes of {version} are being sent back to review."
    raise Http404


def train_version(request: HttpRequest) -> HttpResponse:
    """Show the form of training options. A valid POST starts the training."""
    context: dict[str, Any] = {}
    if scheme := Scheme.get_current():
        form = TrainingForm(scheme, request.POST or None)
        if form.is_valid():
            user = get_request_user(request)
            job = services.start_training(options=form.get_option_changes(), user=user)
            return redirect("admin:jobs_job_change", job.pk)
        active_job = Job.objects.active().filter(kind=TrainJob.kind).first()
        context = {"form": form, "live": ModelVersion.get_live(scheme), "active_job": active_job}
    return render_page(request, "lifecycle/train.html", "Train a model", **context)


def try_description(request: HttpRequest, version_id: int | None = None) -> HttpResponse:
    """Predict from a name and a description, and store nothing. The default version is live.

    The text is posted, so that it appears in no URL or proxy log.
    """
    loadable = ModelVersion.objects.exclude(status=ModelVersion.Status.TRAINING).filter(
        pruned=False
    )
    version = (
        get_object_or_404(loadable.defer("evaluation", "settings"), pk=version_id)
        if version_id
        else ModelVersion.get_live(Scheme.get_current())
    )
    name, description = (
        request.POST.get(key, "")[:MAX_TEXT_LENGTH] for key in ("name", "description")
    )
    context: dict[str, Any] = {"version": version, "name": name, "description": description}
    if version and (name + description).strip():
        context["prediction"] = _predict_from_text(version, name, description)
    if "X-Partial" in request.headers:
        return TemplateResponse(request, "lifecycle/parts/prediction.html", context)
    return render_page(request, "lifecycle/try.html", "Try a description", **context)


def _predict_from_text(version: ModelVersion, name: str, description: str) -> dict[str, Any]:
    model, titles = load_model(version), get_scheme_index(version.scheme).titles
    firm = FirmBatch.from_columns([""], names=[name], descriptions=[description])
    predictions = model.predict_with_diagnostics(firm, [None])
    explanation = model.explain_prediction(firm, None, predictions.codes[0, 0])

    def build_rows(codes: Any, probabilities: Any) -> list[tuple[str, str, float]]:
        unique = dict(zip(codes[0], probabilities[0].tolist(), strict=True))
        return [(code, titles[code], probability) for code, probability in unique.items()]

    return {
        "suggestions": build_rows(predictions.codes, predictions.probabilities),
        "levels": build_rows(predictions.level_codes, predictions.level_probabilities),
        "words": [word for word, _ in explanation.words],
        "confidence": float(predictions.confidence[0]),
        "is_auto_codable": bool(predictions.is_auto_codable[0]),
        "unknown_word_ratio": max(0.0, float(predictions.unknown_word_ratio[0])),
    }
