"""The last stage of a search: finalists, baselines, leading figures and inseparable codes.

Each function's result is stored in `Search.findings`, so its keys must not change.
"""

from typing import Any

import numpy as np

from classifier.search import diagnostics
from classifier.search.forest import compute_term_values
from classifier.search.planner import SearchState
from classifier.search.sampling import SearchSample, subsample_evenly
from finbins_web.search.models import Search

FINALIST_COUNT = 5
_MAX_LEADING_FIGURES = 15
_MAX_PLOTTED_FIGURES = 4
_MAX_PLOTTED_CODES = 7
_MAX_PLOTTED_FIRMS_PER_CODE = 300
_MAX_LISTED_PAIRS = 30
_SEPARATION_CANDIDATE_COUNT = 50


def estimate_evaluation_seconds(search: Search) -> float:
    """Return the CPU seconds of the stage, which has a chunk per level and per requested state."""
    firm_counts = {size["level"]: min(size["firms"], 10_000) for size in search.sizes}
    chunk_levels = [*firm_counts, *(state.level for state in search.get_requested_states())]
    return sum(0.3 + firm_counts[level] / 2000 for level in chunk_levels)


def evaluate_configuration(
    search: Search, sample: SearchSample, level: int, configuration: str
) -> dict[str, Any]:
    """Rescore the finalists of `configuration` at `level`, and test the winner."""
    from classifier.search.evaluation import LevelEvaluator  # Loads scikit-learn and XGBoost.

    [state] = [state for state in search.get_states() if state.key == (level, configuration)]
    evaluator = LevelEvaluator(sample, level, search.get_options().seed)
    results = evaluator.evaluate_finalists([terms for _, terms in state.ranking[:FINALIST_COUNT]])
    return {"level": level, "configuration": configuration} | results


def evaluate_level(search: Search, sample: SearchSample, level: int) -> dict[str, Any]:
    """Return the baselines, leading figures, inseparable pairs and plot data of `level`."""
    from classifier.search.evaluation import LevelEvaluator

    states = [state for state in search.get_states() if state.level == level]
    usages = diagnostics.rank_figures(states, len(sample.figure_names))[:_MAX_LEADING_FIGURES]
    plotted_figures = [usage.figure_index for usage in usages[:_MAX_PLOTTED_FIGURES]]
    return {
        "level": level,
        **LevelEvaluator(sample, level, search.get_options().seed).evaluate_baselines(),
        "limits": {
            "top": diagnostics.TOP_CANDIDATE_COUNT,
            "separated": diagnostics.MIN_SEPARATION_ACCURACY,
            "firms": diagnostics.MIN_FIRMS_PER_CODE,
        },
        "leaders": [
            {"figure": usage.figure_index, "share": usage.usage_ratio, "alone": usage.single_rank}
            for usage in usages
        ],
        **_find_inseparable_pairs(states, sample, level),
        "plot": _select_plot_data(sample, level, plotted_figures),
    }


def _find_inseparable_pairs(
    states: list[SearchState], sample: SearchSample, level: int
) -> dict[str, Any]:
    # Codes that a ratio separates need no new survey question either.
    top_terms = {
        term
        for state in states
        for _, terms in state.ranking[:_SEPARATION_CANDIDATE_COUNT]
        for term in terms
    }
    terms = sorted(top_terms.union(range(len(sample.figure_names))))
    values = compute_term_values(terms, sample.figures)
    pairs = diagnostics.measure_separations(values, sample.codes[level])
    inseparable_pairs = [
        {
            "codes": pair.codes,
            "firms": pair.firm_counts,
            "figure": terms[pair.term_index],
            "accuracy": pair.accuracy,
        }
        for pair in pairs
        if pair.accuracy < diagnostics.MIN_SEPARATION_ACCURACY
    ]
    return {
        "pairs_compared": len(pairs),
        "pairs_inseparable": len(inseparable_pairs),
        "pairs": inseparable_pairs[:_MAX_LISTED_PAIRS],
    }


def _select_plot_data(sample: SearchSample, level: int, figures: list[int]) -> dict[str, Any]:
    """Return firms' own values for the largest codes. Only their densities may be shown."""
    rows = sample.get_search_rows(level)
    row_codes = sample.codes[level][rows]
    codes, code_sizes = np.unique(row_codes, return_counts=True)
    largest_codes = codes[np.argsort(-code_sizes, kind="stable")[:_MAX_PLOTTED_CODES]]
    plotted_rows = np.concatenate(
        [
            subsample_evenly(rows[row_codes == code], _MAX_PLOTTED_FIRMS_PER_CODE)
            for code in largest_codes
        ]
    )
    return {
        "figures": figures,
        "largest": largest_codes.tolist(),
        "codes": sample.codes[level][plotted_rows].tolist(),
        "values": sample.figures[figures][:, plotted_rows].tolist(),
    }
