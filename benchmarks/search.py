"""The feature search beside scikit-learn's forest: speed, agreement, workers and beam search."""

import argparse
import math
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import combinations, product
from multiprocessing import get_context
from pathlib import Path

import numpy as np
from scipy.stats import spearmanr
from sklearn.ensemble import RandomForestClassifier

from benchmarks.figures_data import read_register
from benchmarks.measuring import measure_cpu_time, print_row, print_table
from classifier import CodeTree
from classifier.search.candidates import count_candidates, decode_candidates, get_term_names
from classifier.search.forest import ForestScorer, bin_values
from classifier.search.planner import create_plan, execute_plan
from classifier.search.sampling import SearchSample

# (configuration, file, subset of firms, level, figure count)
BEAM_CASES = [
    ("fff", "listed", "all", 3, 68),
    ("fff", "xbrl", "finance", 4, 250),
    ("rf", "xbrl", "finance", 3, 170),
    ("rff", "listed", "finance", 3, 55),
    ("rr", "listed", "all", 2, 45),
    ("rrff", "xbrl", "all", 2, 16),
]


def run_search(values, codes, configuration: str, budget: float):
    """Return the finished state of `configuration`, searched with no database or workers."""
    states = create_plan({0: (len(codes), len(set(codes)))}, len(values), [configuration], budget)
    execute_plan(states, ForestScorer(values, codes).score_candidates, len(values))
    return next(state for state in states if state.is_requested)


def generate_data(firm_count: int, figure_count: int, code_count: int, seed: int = 0):
    """Return skewed figures, a third of them zero, and labels on which they depend weakly."""
    rng = np.random.default_rng(seed)
    weights = 1 / (2 + np.arange(code_count))
    labels = rng.choice(code_count, firm_count, p=weights / weights.sum())
    shifts = rng.normal(size=(figure_count, code_count)) * rng.random((figure_count, 1))
    values = np.exp(10 + shifts[:, labels] + rng.normal(size=(figure_count, firm_count)))
    return np.where(rng.random(values.shape) < 1 / 3, 0, values).astype(np.float32), labels


def load_firms(data: Path | None, file: str, subset: str, level: int, figure_count: int = 250):
    if not data:
        return generate_data(1500 if subset == "all" else 280, min(figure_count, 68), 20, level)
    register = read_register(data, file, subset, level)
    codes = register.codes.tolist()
    sample = SearchSample.from_firms(register.firms, codes, CodeTree.from_prefixes(codes))
    columns = np.sort(
        np.random.default_rng(level).permutation(len(sample.figure_names))[:figure_count]
    )
    return sample.figures[columns], np.unique(sample.codes[level], return_inverse=True)[1]


def load_largest_twenty_codes(data: Path | None):
    values, codes = load_firms(data, "listed", "all", 2)
    rows = np.isin(codes, np.argsort(-np.bincount(codes))[:20])
    return values[:, rows], np.unique(codes[rows], return_inverse=True)[1]


def score_with_sklearn(bins, codes, candidates, seed: int = 0) -> list[float]:
    """Return each candidate's out-of-bag Brier score from the same forest in scikit-learn."""
    scores = []
    for terms in candidates:
        forest = RandomForestClassifier(7, max_depth=4, max_features=2, oob_score=True)
        with warnings.catch_warnings(action="ignore"):
            forest.set_params(random_state=seed).fit(bins[terms].T, codes)
        y_prob = forest.oob_decision_function_
        errors = y_prob - (forest.classes_ == codes[:, None])
        scores.append((errors[y_prob.any(axis=1)] ** 2).sum(axis=1).mean())
    return scores


def measure_rate(scorer, candidates) -> float:
    """Return the candidates that `scorer` scores per CPU second, after a warm-up."""
    scorer(candidates[:1])
    return len(candidates) / measure_cpu_time(lambda: scorer(candidates))


def measure_speed(data: Path | None) -> None:
    columns = ["Target", "Ours", "scikit-learn", "Ratio", "In random order"]
    print_table(["Triples a second, one core", *columns], [])
    real_values, real_codes = load_largest_twenty_codes(data)
    rng, figure_count = np.random.default_rng(0), len(real_values)
    total = count_candidates("fff", figure_count)
    for firm_count, target in ((2000, 100), (20_000, 50)):
        rows = rng.integers(len(real_codes), size=firm_count)
        noise = rng.normal(1, 0.1, (figure_count, firm_count)).astype(np.float32)
        values, codes = real_values[:, rows] * noise, real_codes[rows]
        candidate_count = 40_000_000 // firm_count
        starts = np.linspace(0, total - candidate_count // 10, 10, dtype=int)
        indices = np.add.outer(starts, np.arange(candidate_count // 10)).ravel()
        triples = decode_candidates("fff", figure_count, indices)
        shuffled = rng.permutation(triples)
        ordered_rate, shuffled_rate = (
            measure_rate(ForestScorer(values, codes).score_candidates, candidates)
            for candidates in (triples, shuffled[::2])
        )
        sklearn_scorer = partial(score_with_sklearn, bin_values(values), codes)
        sklearn_rate = measure_rate(sklearn_scorer, shuffled[: 10 + candidate_count // 500])
        rates = (f"{ordered_rate:,.0f}", f"{sklearn_rate:.1f}")
        ratios = (f"{rate / sklearn_rate:.0f}x" for rate in (ordered_rate, shuffled_rate))
        print_row(f"{firm_count:,} firms, 20 codes", f"{target}x", *rates, *ratios)


def measure_agreement(data: Path | None, triple_count: int, seed_count: int) -> None:
    values, codes = load_largest_twenty_codes(data)
    total, seeds = count_candidates("fff", len(values)), range(seed_count)
    indices = np.random.default_rng(0).choice(total, triple_count, replace=False)
    triples, bins = np.sort(decode_candidates("fff", len(values), indices)), bin_values(values)
    our_scores = [ForestScorer(values, codes, seed).score_candidates(triples) for seed in seeds]
    sklearn_scores = [score_with_sklearn(bins, codes, triples, seed) for seed in seeds]
    title = f"Spearman's rank correlation, {triple_count} triples"
    print_table([title, "Mean", f"Over {seed_count} seeds"], [])
    for name, pairs in (
        ("Ours with scikit-learn", product(our_scores, sklearn_scores)),
        ("scikit-learn with itself", combinations(sklearn_scores, 2)),
    ):
        correlations = [spearmanr(*pair).statistic for pair in pairs]
        value_range = f"{min(correlations):.3f} to {max(correlations):.3f}"
        print_row(name, f"{np.mean(correlations):.3f}", value_range)


def compare_beam_with_enumeration(data: Path | None, case: tuple) -> list:
    """Return the table row of one of `BEAM_CASES`."""
    configuration, file, *selection = case
    values, codes = load_firms(data, file, *selection)
    beam, full = (run_search(values, codes, configuration, budget) for budget in (0, math.inf))
    title = f"{configuration}, {file if data else 'synthetic'}, {len(values)} figures"
    counts = (f"{count:,}" for count in (len(codes), full.scored_count, beam.scored_count))
    return [title, *counts, len(set(beam.ranking[:10]) & set(full.ranking[:10]))]


def check_planted_recovery(seed: int, firm_count: int = 600) -> bool:
    """Return whether `rff` finds planted terms, with a shared size factor and 20% label noise."""
    rng = np.random.default_rng(seed)
    values = rng.lognormal(size=(250, firm_count)) * rng.lognormal(10, 1.5, firm_count)
    numerator, denominator, *figures = rng.choice(250, 4, replace=False)
    terms = [values[numerator] / values[denominator], *values[figures]]
    codes = sum(2**bit * (term > np.median(term)) for bit, term in enumerate(terms))
    codes = np.where(rng.random(firm_count) < 0.2, rng.integers(8, size=firm_count), codes)
    _, best_terms = run_search(values.astype(np.float32), codes, "rff", 0).ranking[0]
    expected = ["/".join(map(str, sorted([numerator, denominator]))), *map(str, sorted(figures))]
    return get_term_names(best_terms, list(map(str, range(250)))) == expected


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="the directory of public data; else synthetic")
    parser.add_argument("--quick", action="store_true", help="only speed, agreement and workers")
    parts = ["speed", "agreement", "workers", "triples", "beams", "planted"]
    parser.add_argument("--only", action="append", choices=parts)
    options = parser.parse_args()
    data = options.data and next(
        (path for path in (options.data / "data", options.data) if path.is_dir()), options.data
    )
    selected = options.only or parts[: 3 if options.quick else None]
    if "speed" in selected:
        measure_speed(data)
    if "agreement" in selected:
        measure_agreement(data, *((60, 3) if options.quick else (200, 5)))
    if "workers" in selected or "triples" in selected:
        from benchmarks import search_workers

        if "workers" in selected:
            search_workers.measure_two_workers(
                *generate_data(2000, 105 if options.quick else 150, 20)
            )
        if "triples" in selected and data:
            search_workers.measure_all_triples(data / "firms")
    # Nothing below is timed, so it may use every core.
    with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
        if "beams" in selected:
            columns = ["Firms", "Candidates", "Scored", "Of the true top 10"]
            header = ["Beam search (target 9)", *columns]
            print_table(header, pool.map(partial(compare_beam_with_enumeration, data), BEAM_CASES))
        if "planted" in selected:
            hit_count = sum(pool.map(check_planted_recovery, range(10)))
            result = f"{hit_count} of 10 seeds (target 9)"
            print(f"\nrff recovers terms planted among 250 figures in {result}.")


if __name__ == "__main__":
    main()
