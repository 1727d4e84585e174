"""The keys under which a search and its chunks are stored are those of release 0.1.0."""

from finbins_web.jobs.worker import run_next_chunk
from finbins_web.search.models import SearchOptions
from finbins_web.search.services import plan_search
from finbins_web.search.tasks import start_search


def get_keys(stored):
    return " ".join(sorted(stored))


def test_search_and_chunks_use_the_released_keys(searchable_register, run_jobs):
    search = plan_search(options=SearchOptions(levels=[5], configurations=["f"]))
    run_jobs()
    job = start_search(search=search)
    run_next_chunk("bulk")
    run_next_chunk("bulk")
    chunk = job.chunks.get(stage=0, number=1)
    batch = {"level": 5, "configuration": "f", "adding": "f", "start": 0, "stop": 8, "bases": [[]]}
    assert chunk.arguments == {"batch": batch}
    assert get_keys(chunk.result) == "best scored seconds"

    run_jobs()
    search.refresh_from_db()
    assert get_keys(search.options) == "budget configurations exhaustive figures levels seed"
    assert search.sizes == [{"level": 5, "firms": 180, "codes": 4, "test_firms": 60}]
    assert get_keys(search.plan[0]) == (
        "asked best candidates configuration done estimate exhaustive level rounds scored seconds "
        "seconds_each swept"
    )
    level, result = search.findings
    assert get_keys(level) == (
        "all_figures leaders level limits majority pairs pairs_compared pairs_inseparable plot"
    )
    assert get_keys(level["limits"]) == "firms separated top"
    assert get_keys(level["leaders"][0]) == "alone figure share"
    assert get_keys(level["pairs"][0]) == "accuracy codes figure firms"
    assert get_keys(level["plot"]) == "codes figures largest values"
    assert get_keys(result) == "configuration finalists grid level test validation_brier"
