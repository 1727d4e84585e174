"""A simulated statistical office, which uses the real API, jobs and review services."""

import datetime
import io
import os
from dataclasses import dataclass, replace
from unittest import mock

import numpy as np
import polars as pl
from django.contrib.auth.models import Group, User
from django.test import Client

from benchmarks.simulation_data import Population, SimulationConfig, get_week_start, is_wrong
from finbins_web.api.auth import issue_token
from finbins_web.jobs.broker import QUEUES
from finbins_web.jobs.models import Job
from finbins_web.jobs.worker import run_next_chunk
from finbins_web.lifecycle import training
from finbins_web.lifecycle.services import start_training
from finbins_web.lifecycle.tasks import RecalibrateJob, TrainJob
from finbins_web.monitoring.models import Alert
from finbins_web.monitoring.tasks import (
    CheckReturnsJob,
    EnforceTargetJob,
    MonitorJob,
    PruneModelsJob,
)
from finbins_web.pipeline.services import start_import
from finbins_web.pipeline.tasks import FollowUp
from finbins_web.register.models import Coding
from finbins_web.register.schemes import select_scheme
from finbins_web.review.services.audits import answer_audit, claim_audit, draw_audits
from finbins_web.review.services.cases import claim_next_case
from finbins_web.review.services.decisions import decide_case, recode_firm
from finbins_web.scoring.models import FirstScoring, ModelVersion
from finbins_web.tables.options import ReadOptions

SCHEDULED_JOBS = (
    MonitorJob,
    CheckReturnsJob,
    EnforceTargetJob,
    RecalibrateJob,
    TrainJob,
    PruneModelsJob,
)


@dataclass
class SimulationResult:
    weeks: pl.DataFrame
    alerts: list[tuple[int, str]]
    trainings: list[tuple[int, ModelVersion]]
    bad_challenger: ModelVersion


def run_simulation(config: SimulationConfig) -> SimulationResult:
    office, rows = Office(config), []
    with mock.patch.dict(os.environ, FINBINS_RETRAIN_AFTER=str(config.retraining_threshold)):
        for week in range(1, config.week_count + 1):
            rows.append({"week": week} | office.submit_firms(week) | office.review_cases(week))
            office.run_scheduled_jobs(week)
            if week == config.bad_challenger_week:
                bad_challenger = office.train_bad_challenger()
    weeks = pl.DataFrame(rows)
    rotations = {
        f"rotation_{effort}": office.population.simulate_rotation(weeks[effort].to_list())
        for effort in ("cases", "checks")
    }
    weeks = weeks.hstack(pl.DataFrame(rotations))
    return SimulationResult(weeks, office.alerts, office.trainings, bad_challenger)


def run_pending_jobs() -> None:
    """Run every pending chunk in this process, and raise if a job failed."""
    while any(run_next_chunk(queue) for queue in QUEUES):
        pass
    if failed := Job.objects.filter(status="failed").first():
        raise RuntimeError(f"{failed.error}\n{failed.traceback}")


def import_firms(rows: pl.DataFrame, follow_up: FollowUp = "score") -> None:
    file = io.BytesIO(rows.write_csv().encode())
    start_import(
        kind="firms", file=file, name="firms.csv", options=ReadOptions(), follow_up=follow_up
    )
    run_pending_jobs()


class Office:
    def __init__(self, config: SimulationConfig) -> None:
        self.config, self.population = config, Population(config)
        self.scheme = select_scheme(name=None)
        self.codes = {code.code: code for code in self.scheme.codes.all()}
        self.tokens = [issue_token(name=name) for name in ("registry", "web form")]
        self.coder, self.auditor = (User.objects.create_user(name) for name in ("coder", "auditor"))
        Group.objects.get(name="coder").user_set.add(self.coder, self.auditor)
        self.alerts: list[tuple[int, str]] = []
        self.trainings: list[tuple[int, ModelVersion]] = []
        import_firms(self.population.initial_register.to_wide_table(), follow_up="train")
        self.run_scheduled_jobs(0)

    def submit_firms(self, week: int) -> dict[str, int]:
        token = self.tokens[week >= self.config.new_channel_week]
        client = Client(headers={"Authorization": f"Bearer {token}", "Host": "localhost"})
        body = {"firms": self.population.generate_births(week)}
        results = client.post("/api/v1/firms", body, "application/json").json()["results"]
        truth = self.population.truth
        automatic = [result for result in results if result["status"] == "auto_coded"]
        counts = {
            "born": len(results),
            "correct_suggestions": sum(
                result["code_1"] == truth[result["firm_id"]] for result in results
            ),
            "automatic": len(automatic),
            "automatic_wrong": sum(
                result["code"] != truth[result["firm_id"]] for result in automatic
            ),
        }
        if (changed := self.population.change_activities(week)).height:
            import_firms(changed)
        return counts

    def review_cases(self, week: int) -> dict[str, int]:
        """Work one week's audits and cases without error. `checks` counts firms that had a code."""
        seed = 1000 * self.config.seed + week
        audits = draw_audits(scheme=self.scheme, count=self.config.weekly_audits, seed=seed)
        code_pairs = []
        while audit := claim_audit(user=self.auditor):
            true_code, code = self._get_true_and_recorded_codes(audit.firm)
            answer_audit(audit_id=audit.pk, code=true_code, user=self.auditor)
            if is_wrong(code, true_code.code):
                recode_firm(
                    firm_id=audit.firm_id, scheme=self.scheme, code=true_code, user=self.coder
                )
            code_pairs.append((code, true_code.code))
        for _ in range(self.config.weekly_cases - audits):
            if case := claim_next_case(user=self.coder):
                true_code, code = self._get_true_and_recorded_codes(case.firm)
                decide_case(case_id=case.pk, code=true_code, user=self.coder)
                code_pairs.append((code, true_code.code))
        return {
            "cases": self.config.weekly_cases,  # Idle time counts as spent.
            "checks": self.config.weekly_cases - sum(code is None for code, _ in code_pairs),
            "corrected": sum(is_wrong(*pair) for pair in code_pairs),
        }

    def _get_true_and_recorded_codes(self, firm):
        coding = Coding.objects.filter(firm=firm).values_list("code__code", flat=True)
        return self.codes[self.population.truth[firm.reference]], coding.first()

    def run_scheduled_jobs(self, week: int) -> None:
        """Run the jobs that beat would. They read simulated time only from `scored_at`."""
        day = datetime.datetime.combine(get_week_start(week), datetime.time(12), datetime.UTC)
        FirstScoring.objects.update(scored_at=day)
        for job_class in SCHEDULED_JOBS:
            if job_class.should_run():
                job_class.enqueue()
                run_pending_jobs()
        new_alerts = Alert.objects.order_by("pk")[len(self.alerts) :]
        self.alerts += [(week, alert.message) for alert in new_alerts]
        known_ids = [version.pk for _, version in self.trainings]
        self.trainings += [
            (week, version) for version in ModelVersion.objects.exclude(pk__in=known_ids)
        ]

    def train_bad_challenger(self) -> ModelVersion:
        """Train a version with the codes of every second firm shuffled."""
        read_training_set = training.read_training_set

        def read_shuffled_set(*arguments):
            data = read_training_set(*arguments)
            codes = np.array(data.codes, object)
            codes[::2] = np.random.default_rng(0).permutation(codes[::2])
            return replace(data, codes=codes.tolist())

        with mock.patch.object(training, "read_training_set", read_shuffled_set):
            start_training()
            run_pending_jobs()
        self.trainings.append((self.config.bad_challenger_week, ModelVersion.objects.latest("pk")))
        return self.trainings[-1][1]
