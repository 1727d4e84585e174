"""Jobs that import a file and change the register's scheme."""

import io
from contextlib import nullcontext
from typing import Any, Literal, TypedDict

from django.db.models import Max

from finbins_web.core.sql import execute_sql
from finbins_web.features.leakage import (
    exclude_leaky_features,
    force_features,
    get_exclusion_reasons,
)
from finbins_web.features.tasks import RefreshFeaturesStage
from finbins_web.jobs.base import SingleChunkStage
from finbins_web.lifecycle.services import start_scoring, start_training
from finbins_web.lifecycle.tasks import TrainingDataJob
from finbins_web.pipeline.formatting import describe_retired_codes
from finbins_web.pipeline.scheme_change import change_scheme
from finbins_web.register.importers import InputFile, get_importers
from finbins_web.register.models import Feature, Firm, Scheme
from finbins_web.register.schemes import select_scheme
from finbins_web.scoring.models import ModelVersion
from finbins_web.tables.models import Upload
from finbins_web.tables.options import ReadOptions
from finbins_web.tables.services import store_upload

FollowUp = Literal["score", "train"] | None
"""The job after an import. "train" trains only if no model is live, and otherwise scores."""


class ImportArguments(TypedDict):
    """See `start_import`. `upload` and `code_list` are ids of uploads."""

    kind: str
    name: str
    upload: int
    options: dict[str, Any]
    scheme: str | None
    code_list: int | None
    language: str | None
    use: list[str]
    then: FollowUp


class ImportFileStage(SingleChunkStage):
    """Load the whole file in one transaction."""

    def run(self) -> dict[str, Any]:
        arguments: ImportArguments = self.job.arguments
        importer = get_importers()[arguments["kind"]]
        scheme = _adopt_scheme(arguments) if importer.needs_scheme else Scheme.get_current()
        upload = Upload.objects.get(pk=arguments["upload"])
        options = ReadOptions.from_json(arguments["options"])
        feature_count = Feature.objects.count()
        with upload.write_temporary_file() as path:
            result = importer.import_file(InputFile(path, upload.name, options, scheme))
        if scheme and arguments["code_list"]:
            result.notes.extend(describe_retired_codes(scheme))
        # Under 1% of the register changes neither the planner's statistics nor the leakage test.
        last_firm_id = Firm.objects.aggregate(last=Max("pk", default=0))["last"]
        is_small = 100 * max(result.counts.values(), default=0) < last_firm_id
        is_minor = is_small and Feature.objects.count() == feature_count
        if importer.changes_firms and not is_minor:
            # Autovacuum may have analyzed these tables while this import's rows were invisible.
            execute_sql(
                "ANALYZE (SKIP_LOCKED) register_coding (firm_id, scheme_id),"
                " register_codechange (firm_id, scheme_id),"
                " register_surveyreturn (firm_id, superseded_at)"
            )
        force_features(names=arguments["use"])
        _delete_uploads(arguments)
        bad_rows_id = None
        if result.bad_rows:
            bad_rows_id = store_upload(file=io.BytesIO(result.bad_rows), name="bad-rows.csv").pk
        return result.to_json(bad_rows_upload_id=bad_rows_id) | {"minor": is_minor}


class ImportJob(TrainingDataJob):
    kind, title = "import", "Import a file"
    stages = (ImportFileStage, RefreshFeaturesStage)
    queue, exclusive, resumable = "quick", True, False

    def finish_job(self) -> dict[str, Any]:
        arguments: ImportArguments = self.job.arguments
        [result] = self.job.get_results(0)
        scheme = Scheme.get_current()
        if not scheme or not get_importers()[arguments["kind"]].changes_firms:
            return result
        if arguments["then"] == "train" and not ModelVersion.get_live(scheme):
            start_training(user=self.job.created_by, parent=self.job)
        elif arguments["then"]:
            start_scoring(user=self.job.created_by, parent=self.job)
        return result | {"left_out": _find_excluded_features(scheme, result)}

    def clean_up(self) -> None:
        _delete_uploads(self.job.arguments)


def _adopt_scheme(arguments: ImportArguments) -> Scheme:
    """Select the file's scheme in the file's transaction, so that a rejected file leaves none."""
    upload = Upload.objects.get(pk=arguments["code_list"]) if arguments["code_list"] else None
    with upload.write_temporary_file() if upload else nullcontext() as code_list:
        return select_scheme(
            name=arguments["scheme"], code_list=code_list, language=arguments["language"]
        )


def _find_excluded_features(scheme: Scheme, result: dict[str, Any]) -> dict[str, str]:
    """Return the exclusion reason of each leaky feature that the file has or has revealed."""
    previous = get_exclusion_reasons(Feature.objects.all())
    current = previous if result["minor"] else exclude_leaky_features(scheme)
    headers = {column["header"] for column in result["columns"]}
    return {
        name: reason for name, reason in current.items() if name in headers or name not in previous
    }


def _delete_uploads(arguments: ImportArguments) -> None:
    upload_ids = filter(None, [arguments["upload"], arguments["code_list"]])
    Upload.objects.filter(pk__in=upload_ids).delete()


class ChangeSchemeStage(SingleChunkStage):
    def run(self) -> int:
        new_scheme = Scheme.objects.get(pk=self.job.arguments["scheme"])
        mapped_count = change_scheme(new_scheme=new_scheme)
        start_training(user=self.job.created_by, parent=self.job)
        return mapped_count


class RecodeJob(TrainingDataJob):
    """Map the codes that have one successor, then train a model that chooses the others.

    The argument `scheme` is the new scheme's id.
    """

    kind, title = "recode", "Change the scheme"
    stages = (ChangeSchemeStage,)
    exclusive = True

    def finish_job(self) -> dict[str, int]:
        return {"mapped": self.job.get_results(0)[0]}
