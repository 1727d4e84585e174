"""The results of a finished search, as summary.json and candidates.csv give them."""

from typing import Any

import polars as pl

from classifier.search.candidates import get_term_names
from classifier.search.planner import SearchState
from finbins_web.search.models import Search

MAX_LISTED_CANDIDATES = 100


def get_finding(search: Search, level: int, configuration: str | None = None) -> dict[str, Any]:
    """Return the evaluation of `configuration` at `level`, or by default of the level itself."""
    return next(
        finding
        for finding in search.findings or []
        if (finding["level"], finding.get("configuration")) == (level, configuration)
    )


def build_candidate_table(search: Search) -> pl.DataFrame:
    """Return the rows of candidates.csv."""
    rows = [
        (*state.key, rank, " ".join(get_term_names(terms, search.figures)), score)
        for state in search.get_requested_states()
        for rank, (score, terms) in enumerate(state.ranking[:MAX_LISTED_CANDIDATES], start=1)
    ]
    return pl.DataFrame(rows, ["level", "configuration", "rank", "terms", "score"], orient="row")


def build_summary(search: Search) -> dict[str, Any]:
    """Return the content of summary.json, which has no firm's figures."""
    return {
        "scheme": search.scheme.key,
        "options": search.options,
        "figures": len(search.figures),
        "estimated_seconds": round(search.estimated_seconds, 1),
        "notes": search.notes,
        "levels": [_summarize_level(search, size) for size in search.sizes],
        "searches": [_summarize_state(search, state) for state in search.get_requested_states()],
    }


def _summarize_level(search: Search, size: dict[str, int]) -> dict[str, Any]:
    finding = get_finding(search, size["level"])
    copied_keys = ("majority", "all_figures", "pairs_compared", "pairs_inseparable")
    return {
        **size,
        **{key: finding[key] for key in copied_keys},
        **{
            key: [
                item | {"figure": get_term_names([item["figure"]], search.figures)[0]}
                for item in finding[key]
            ]
            for key in ("leaders", "pairs")
        },
    }


def _summarize_state(search: Search, state: SearchState) -> dict[str, Any]:
    finding = get_finding(search, state.level, state.configuration)
    finalists = [
        {"terms": get_term_names(terms, search.figures), "score": score, **model_scores}
        for (score, terms), model_scores in zip(state.ranking, finding["finalists"], strict=False)
    ]
    return {
        "level": state.level,
        "configuration": state.configuration,
        "candidates": state.candidate_count,
        "candidates_scored": state.scored_count,
        "exhaustive": state.is_exhaustive,
        "seconds": round(state.elapsed_seconds, 6),
        "best": " ".join(finalists[0]["terms"]),
        "score": finalists[0]["score"],
        "test_accuracy": finding["test"]["accuracy"],
        "test_interval": finding["test"]["interval"],
        "model": finding["test"]["model"],
        "validation_brier": finding["validation_brier"],
        "finalists": finalists,
        "grid": finding["grid"],
    }


def get_test_result(result: dict[str, Any]) -> dict[str, Any]:
    """Return the test result of an item of a summary's `searches`, keyed like a baseline."""
    return {"accuracy": result["test_accuracy"], "interval": result["test_interval"]}
