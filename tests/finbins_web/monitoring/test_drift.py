"""Weekly drift, alerts, and the metrics and logs that report them."""

import datetime
import json
import logging
from itertools import count

import numpy as np
import pytest
from django.utils import timezone
from prometheus_client.parser import text_string_to_metric_families

from finbins_web.features.services import refresh_features
from finbins_web.jobs.schedules import enqueue_scheduled
from finbins_web.local.logs import JsonLinesFormatter
from finbins_web.monitoring import alerts
from finbins_web.monitoring.drift import prune_weeks
from finbins_web.monitoring.models import Alert, WeeklyMetrics
from finbins_web.monitoring.tasks import CheckReturnsJob, MailAlertsJob, MonitorJob
from finbins_web.register.models import Firm, SurveyReturn
from finbins_web.scoring.models import FirstScoring, ModelVersion, Suggestion

START = datetime.datetime(2025, 1, 8, tzinfo=datetime.UTC)


@pytest.fixture
def monitor_week(review_factory, run_jobs):
    """Monitor a week of random first scorings, and return the new alerts' messages by measure."""
    rng, serial = np.random.default_rng(0), count()

    def monitor_week(
        week,
        client="surveys",
        firm_count=60,
        mean_confidence=0.8,
        unknown_ratio=0.1,
        size=10,
        codes=None,
    ):
        firms = Firm.objects.bulk_create(
            Firm(reference=f"secret{next(serial)}", client=client, size=size * rng.lognormal())
            for _ in range(firm_count)
        )
        refresh_features([firm.pk for firm in firms])
        FirstScoring.objects.bulk_create(
            FirstScoring(
                firm=firm,
                scheme=review_factory.scheme,
                version=review_factory.version,
                code=review_factory.codes[rng.choice(codes or ["6419", "6420", "6511", "6512"])],
                uncoded=True,
                is_auto_codable=(
                    confidence := rng.beta(2 * mean_confidence, 2 - 2 * mean_confidence)
                )
                > 0.9,
                confidence=confidence,
                unknown_words=rng.binomial(6, unknown_ratio) / 6,
                scored_at=START + datetime.timedelta(weeks=week),
            )
            for firm in firms
        )
        old_ids = list(Alert.objects.values_list("pk", flat=True))
        MonitorJob.enqueue()
        run_jobs()
        return {alert.measure: alert.message for alert in Alert.objects.exclude(pk__in=old_ids)}

    return monitor_week


@pytest.mark.parametrize(
    ("change", "measure", "phrase"),
    [
        ({"mean_confidence": 0.45}, "confidence", "index fell from 0.8"),
        ({"unknown_ratio": 0.4}, "unknown_words", "unknown words rose"),
        ({"codes": ["6530", "6530", "6419"]}, "codes", "6530 Pension funds rose from 0%"),
        ({"size": 10_000}, "figures", '"size"'),
    ],
)
def test_drift_raises_one_alert_per_change(monitor_week, change, measure, phrase):
    assert not any(monitor_week(week) for week in range(4))
    messages = monitor_week(4, **change)
    assert (
        list(messages) == [measure]
        and phrase in messages[measure]
        and "surveys" in messages[measure]
    )
    assert not any(monitor_week(week, **change) for week in (4, 5, 6))


def test_new_client_baseline_includes_files_only_for_unknown_words(monitor_week):
    monitor_week(0, client="", firm_count=200)
    assert not monitor_week(0, client="names only", firm_count=120, mean_confidence=0.5)
    assert list(monitor_week(1, client="web", mean_confidence=0.15, unknown_ratio=0.5)) == [
        "unknown_words",
        "confidence",
    ]


def test_small_weeks_are_pooled(monitor_week):
    monitor_week(0, firm_count=150)
    assert not monitor_week(5, firm_count=15, unknown_ratio=0.6)
    assert list(monitor_week(6, firm_count=15, unknown_ratio=0.6)) == ["unknown_words"]


def test_model_of_another_level_raises_no_alert(monitor_week, review_factory):
    monitor_week(0, firm_count=150)
    review_factory.version = ModelVersion.objects.create(
        scheme=review_factory.scheme, as_of=timezone.now(), options={"level": 2}
    )
    assert not monitor_week(1, codes=["64", "65"])


def test_unit_change_in_returns_raises_one_alert(import_text, run_jobs):
    def import_returns(year, loans, assets):
        rows = (f"f{n},{year},{loans * n},{assets * n}\n" for n in range(40))
        import_text("firm_id,period,loans,assets\n" + "".join(rows))
        CheckReturnsJob.enqueue()
        run_jobs()
        return [alert.message for alert in Alert.objects.all()]

    assert import_returns(2020, 10, 1000) == import_returns(2021, 40, 1000) == []
    SurveyReturn.objects.update(received_at=START)
    [message] = import_returns(2022, 45, 1)
    assert '"assets" is typically 1,000 times smaller' in message and "In all" not in message
    assert not CheckReturnsJob.should_run()


def test_prune_weeks_clears_histograms_and_then_rows(monitor_week):
    for week in (0, 200, 300):
        monitor_week(week, firm_count=2)
    prune_weeks()
    assert [bool(week.code_counts) for week in WeeklyMetrics.objects.order_by("start")] == [
        False,
        True,
    ]
    assert not FirstScoring.objects.exists()


def test_alert_is_mailed_after_mail_server_outage(
    monitor_week, create_user, run_jobs, monkeypatch, mailoutbox, django_user_model
):
    monitor_week(0, firm_count=150)
    monitor_week(1, unknown_ratio=0.6)
    assert not enqueue_scheduled(MailAlertsJob)
    for group in ("supervisor", "coder", "analyst"):
        django_user_model.objects.filter(pk=create_user(group).pk).update(
            email=f"{group}@example.org"
        )
    django_user_model.objects.create_superuser("root", "root@example.org")
    django_user_model.objects.create_superuser("gone", "gone@example.org", is_active=False)

    def refuse_connection(*_):
        raise ConnectionRefusedError

    with monkeypatch.context() as patched:
        patched.setattr(alerts, "send_mail", refuse_connection)
        job = MailAlertsJob.enqueue()
        run_jobs()
    job.refresh_from_db()
    assert job.status == "failed" and job.error.startswith("Could not mail the alerts")
    assert [alerts.mail_alerts(), alerts.mail_alerts()] == [1, 0]
    [mail] = mailoutbox
    assert mail.to == ["root@example.org", "supervisor@example.org"]
    assert "secret" not in mail.body


def test_metrics_count_first_scoring_once_and_identify_no_firm(
    live_version, api, api_factory, client, run_jobs
):
    firm = {"firm_id": "secret", "name": "Secret Ltd", "description": "Life assurance"}
    [first] = api.submit_firms(firm)
    api.submit_firms(firm | {"description": "zxqv wwrt"})
    assert Suggestion.objects.get(firm__reference="secret").confidence != first["confidence"]
    assert enqueue_scheduled(MonitorJob)
    run_jobs()
    assert WeeklyMetrics.objects.get(client="").figure_counts.keys() >= {
        "size",
        live_version.figures[0],
    }

    def get_metrics(token):
        return client.get("/metrics", headers={"Authorization": f"Bearer {token}"})

    assert client.get("/metrics").status_code == 401
    assert get_metrics(api_factory("reader", scopes=["read"]).token).status_code == 403
    text = get_metrics(api_factory("prometheus", scopes=["metrics"]).token).text
    samples = {
        (sample.name, *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }
    assert samples["finbins_new_firms_total", "surveys"] == 1
    assert samples["finbins_confidence", "surveys"] == pytest.approx(first["confidence"], abs=1e-5)
    assert samples["finbins_live_model",] == live_version.pk
    assert samples["finbins_open_cases", "flag"] > 0
    assert "secret" not in text.lower()


def test_log_lines_omit_error_messages_and_request_paths(rf, caplog):
    secret = "Secret Ltd".upper()
    try:
        raise ValueError(secret)
    except ValueError as error:
        logging.getLogger("celery.app.trace").exception("Task raised %s", repr(error))
        logging.getLogger("finbins_web.api").error("It failed: %s", error)
        request = rf.get(f"/api/v1/firms/{secret}")
        logging.getLogger("django.request").error(request.path, extra={"request": request})
    logging.getLogger("finbins_web.scoring").info("promoted", extra={"version": 3, "firm": secret})
    lines = [JsonLinesFormatter().format(record) for record in caplog.records]
    assert len(lines) == 4 and not any("SECRET" in line or "\n" in line for line in lines)
    assert json.loads(lines[0])["error"] == "ValueError"
    assert json.loads(lines[3]).items() >= {"event": "promoted", "version": 3}.items()
