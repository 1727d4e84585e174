"""Plan and delete searches, and train a model on a candidate."""

from django.contrib.auth.models import User
from django.db import transaction

from classifier.search.candidates import get_term_names
from classifier.search.planner import get_levels
from finbins_web.core.exceptions import ConflictError, InvalidInputError
from finbins_web.jobs.models import Job
from finbins_web.jobs.services import cancel_job
from finbins_web.lifecycle.services import start_training
from finbins_web.register.models import Scheme
from finbins_web.register.schemes import build_code_tree
from finbins_web.search.models import OPTION_KEYS, Search, SearchOptions
from finbins_web.search.tasks import PlanSearchJob


@transaction.atomic
def plan_search(*, options: SearchOptions, start: bool = False, user: User | None = None) -> Search:
    """Create a search and enqueue its planning. Unless `start`, it waits for `start_search`."""
    if not (scheme := Scheme.get_current()):
        raise ConflictError(
            "The register is empty. Import firms with their codes and figures first."
        )
    levels = get_levels(build_code_tree(scheme))
    if unknown_levels := [level for level in options.levels if level not in levels]:
        raise InvalidInputError(
            f"{scheme} has no level of {unknown_levels[0]} digits. "
            f"Its levels are {', '.join(map(str, levels))}."
        )
    job = PlanSearchJob.enqueue({"start": start}, user=user)
    return Search.objects.create(scheme=scheme, options=OPTION_KEYS.to_dict(options), job=job)


def delete_search(*, search: Search) -> None:
    """Cancel the job of `search`, and delete the search with its results."""
    cancel_job(job=search.job)
    search.delete()


def train_on_candidate(
    *, search: Search, level: int, configuration: str, rank: int = 1, user: User | None = None
) -> Job:
    """Start training on the terms of one candidate. The version goes live only if promoted."""
    if not search.findings:
        raise ConflictError(f"{search} has not finished.")
    if search.scheme != Scheme.get_current():
        raise ConflictError(f"{search} was made in {search.scheme}, which is no longer in use.")
    rankings = {state.key: state.ranking for state in search.get_requested_states()}
    ranking = rankings.get((level, configuration), [])
    if not 1 <= rank <= len(ranking):
        raise InvalidInputError(
            f"{search} has no candidate {rank} for {configuration} at level {level}."
        )
    _, terms = ranking[rank - 1]
    return start_training(
        options={"figures": get_term_names(terms, search.figures), "level": level or None},
        hold_reason=f"It was trained to try the terms that {str(search).lower()} found.",
        user=user,
    )
