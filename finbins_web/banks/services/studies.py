"""Start, publish, rename and discard studies, for the command, the admin and the API."""

from django.contrib.auth.models import User
from django.db import transaction
from django.utils import timezone

from finbins_web.banks.models import Bank, Cluster, Study, StudyOptions
from finbins_web.banks.tasks import BankStudyJob, PlaceBanksJob
from finbins_web.core.exceptions import ConflictError, InvalidInputError
from finbins_web.jobs.models import Job


def start_study(*, options: StudyOptions, user: User | None = None) -> Job:
    """Enqueue a study of the stored filings."""
    if not Bank.objects.exists():
        raise InvalidInputError("There are no banks yet. Start with: finbins import banks FILE")
    return BankStudyJob.enqueue(options.to_json(), user=user)


@transaction.atomic
def publish_study(*, study: Study, user: User | None = None) -> Job:
    """Make `study` the current one, and enqueue the placement of filings received since it ran."""
    Study.objects.filter(pk=study.pk).update(published_at=timezone.now(), published_by=user)
    study.refresh_from_db(fields=["published_at", "published_by"])
    return PlaceBanksJob.enqueue({"study": study.pk}, user=user)


@transaction.atomic
def discard_study(*, study: Study) -> None:
    """Delete `study`, unless it has ever been published."""
    locked = Study.objects.select_for_update().defer_artifact().get(pk=study.pk)
    if locked.published_at:
        raise ConflictError("A study that was published is kept, with its rulings.")
    locked.delete()


@transaction.atomic
def rename_clusters(*, study: Study, names: dict[int, str], user: User | None = None) -> None:
    """Apply `names`, by cluster number. Other clusters keep theirs."""
    old_names = dict(study.clusters.select_for_update().values_list("number", "name"))
    if unknown := names.keys() - old_names.keys():
        raise InvalidInputError(f"{study} has no cluster {min(unknown)}.")
    new_names = {number: " ".join(name.split()) for number, name in (old_names | names).items()}
    max_length = Cluster._meta.get_field("name").max_length or 0
    if not all(0 < len(name) <= max_length and name.isprintable() for name in new_names.values()):
        raise InvalidInputError(f"A name must be printable text of 1 to {max_length} characters.")
    if len({name.casefold() for name in new_names.values()}) < len(new_names):
        raise InvalidInputError("Two business models cannot have the same name.")
    for number, name in new_names.items():
        if name != old_names[number]:
            study.clusters.filter(number=number).update(name=name, renamed_by=user)
