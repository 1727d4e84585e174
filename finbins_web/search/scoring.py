"""Score candidates on workers: split each round into chunks, and merge their rankings."""

import datetime
import time
from functools import lru_cache
from typing import Any

from classifier.search.candidates import CandidateBatch
from classifier.search.forest import ForestScorer
from classifier.search.planner import SearchState, plan_next_round
from classifier.search.sampling import SearchSample
from classifier.serialization import StoredKeys
from finbins_web.jobs.models import PLANNING_CHUNK, Job
from finbins_web.search.evaluation import estimate_evaluation_seconds
from finbins_web.search.models import Search, StoredSample

MAX_CHUNK_SECONDS = 2.0
_MAX_CHUNKS_PER_STAGE = 20_000  # This limit overrides `MAX_CHUNK_SECONDS`.
_BATCH_KEYS = StoredKeys(
    CandidateBatch,
    level="level",
    configuration="configuration",
    extension="adding",
    start="start",
    stop="stop",
    bases="bases",
)


def advance_search(search: Search, previous_stage: int) -> list[dict[str, Any]]:
    """Record the results of `previous_stage`, and return the next round's batches as JSON.

    Saves the states and time estimates of `search`. There is no batch when every state is done.
    """
    states, figure_count = search.get_states(), len(search.figures)
    states_by_key = {state.key: state for state in states}
    _record_results(search.job, previous_stage, states_by_key)
    batches = plan_next_round(states, figure_count)
    round_seconds = dict.fromkeys(states_by_key, 0.0)
    for batch in batches:
        state = states_by_key[batch.state_key]
        round_seconds[state.key] += (batch.stop - batch.start) * state.seconds_per_candidate

    search.past_stages_seconds += search.current_stage_seconds
    search.current_stage_seconds = sum(round_seconds.values())
    search.future_stages_seconds = estimate_evaluation_seconds(search) + sum(
        max(0, _estimate_unscored_seconds(state) - round_seconds[state.key])
        for state in states
        if not state.is_done
    )
    search.set_states(states)
    stage_fields = ["past_stages_seconds", "current_stage_seconds", "future_stages_seconds"]
    search.save(update_fields=["plan", *stage_fields])

    chunk_seconds = _choose_chunk_seconds(search.current_stage_seconds)
    return [
        _BATCH_KEYS.to_dict(part)
        for batch in batches
        for part in batch.split_evenly(
            round(chunk_seconds / states_by_key[batch.state_key].seconds_per_candidate),
            figure_count,
        )
    ]


def _estimate_unscored_seconds(state: SearchState) -> float:
    return state.estimated_seconds - state.scored_count * state.seconds_per_candidate


def _choose_chunk_seconds(stage_seconds: float) -> float:
    # A short stage gets short chunks, or workers would be idle for much of it.
    seconds = min(MAX_CHUNK_SECONDS, max(MAX_CHUNK_SECONDS / 8, stage_seconds / 60))
    return max(seconds, stage_seconds / _MAX_CHUNKS_PER_STAGE)


def _record_results(job: Job, stage: int, states: dict[tuple[int, str], SearchState]) -> None:
    """Merge the results of the chunks of `stage` into `states`, and delete them from the chunks."""
    chunks = job.chunks.filter(stage=stage).exclude(number=PLANNING_CHUNK)
    for chunk in chunks.iterator(200):
        result: Any = chunk.result
        state = states[_BATCH_KEYS.from_dict(chunk.arguments["batch"]).state_key]
        state.record_batch(result["best"], result["scored"], result["seconds"])
    chunks.update(result=None)


def score_batch(job: Job, stored_batch: dict[str, Any]) -> dict[str, Any]:
    """Return the ranking of one batch, the number of candidates scored and the CPU seconds."""
    batch = _BATCH_KEYS.from_dict(stored_batch)
    scorer, figure_count = _load_cached_scorer(job, job.created_at, batch.level)
    started_at = time.process_time()
    ranking, scored_count = batch.rank_candidates(scorer.score_candidates, figure_count)
    return {"best": ranking, "scored": scored_count, "seconds": time.process_time() - started_at}


def load_sample(job: Job) -> SearchSample:
    """Return the sample of the search that `job` runs. Each process fetches it once."""
    return _load_cached_sample(job, job.created_at)


def clear_scorer_cache() -> None:
    """Free the memory of this process's cached scorers."""
    _load_cached_scorer.cache_clear()


# `created_at` is in each cache key because after a restore another job can have the same id.
@lru_cache(maxsize=2)
def _load_cached_sample(job: Job, created_at: datetime.datetime) -> SearchSample:
    stored_sample = StoredSample.objects.get(search=Search.get_by_job(job))
    return SearchSample.from_bytes(bytes(stored_sample.content))


@lru_cache(maxsize=3)
def _load_cached_scorer(
    job: Job, created_at: datetime.datetime, level: int
) -> tuple[ForestScorer, int]:
    sample, seed = load_sample(job), Search.get_by_job(job).get_options().seed
    rows = sample.get_search_rows(level)
    scorer = ForestScorer(sample.figures[:, rows], sample.codes[level][rows], seed)
    scorer.score_candidates([[0]])  # Loads the compiled kernel outside the timed section.
    return scorer, len(sample.figure_names)
