"""Accuracy, flags and calibration on two public files of US firms, beside rerun baselines.

Run `python -m benchmarks.figures --data DIRECTORY`. Our models get the baselines' rows and folds:
each firm's latest period only, predicted by the model that was trained without its fold.
"""

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from joblib import Parallel, delayed

from benchmarks.figures_data import FILES
from benchmarks.figures_experiments import DatasetKey, ExperimentResult, FigureExperiments
from benchmarks.measuring import print_table
from classifier.calibration import compute_calibration_error

ALL_KEYS = [(file, sector, n) for sector in ("all", "finance") for file in FILES for n in (2, 3, 4)]
INJECTION_KEYS = [key for key in ALL_KEYS if key[0] == "listed" or key[1:] == ("finance", 4)]
RECODING_KEYS = [key for key in ALL_KEYS if key[1] == "all" and key[2] != 3]
QUICK_KEY = ("xbrl", "finance", 4)
SEEDS = {"finance": range(500, 505), "all": range(500, 502)}
"""These are for reporting only. Use other seeds during development."""

Target = tuple[str, float, float, str]
"""The description, our value, the peer's value, and the required relation."""
Results = Sequence[ExperimentResult]


def average_metrics(results: Results) -> dict[str, float]:
    names = results[0].metrics
    return {name: float(np.mean([result.metrics[name] for result in results])) for name in names}


def print_results(title: str, results: Results) -> dict[str, float]:
    """Print each dataset's mean over its seeds, and return the mean of those."""
    rows = [
        ExperimentResult(
            name, average_metrics([result for result in results if result.name == name])
        )
        for name in dict.fromkeys(result.name for result in results)
    ]
    rows.append(ExperimentResult("mean", average_metrics(rows)))
    print(f"\n### {title}, %")
    cells = ([row.name, *(f"{value:.1f}" for value in row.metrics.values())] for row in rows)
    print_table(["row", *rows[0].metrics], cells)
    return rows[-1].metrics


def compute_calibration_target(name: str, results: Results) -> Target:
    """Compare the calibration error with that of a perfectly calibrated model, by simulation."""
    y_prob, outcomes = np.hstack([result.calibration_data for result in results])
    draws = np.random.default_rng(0).random((200, len(y_prob))) < y_prob
    ideal = 100 * float(np.mean([compute_calibration_error(y_prob, draw) for draw in draws]))
    actual = 100 * compute_calibration_error(y_prob, outcomes)
    return f"Calibration error of {name}", actual, ideal, "within +5"


def report_accuracy(results: Results) -> list[Target]:
    mean = print_results("Accuracy", results)
    max_flag_rate = max(result.metrics["flagged"] for result in results)
    return [
        ("Accuracy, figures only", mean["our figures"], mean["best figures"], "+2"),
        ("Accuracy, fused", mean["our fused"], mean["Fused"], "+3"),
        ("Most flagged with none planted", max_flag_rate, 3, "below"),
        compute_calibration_target("top-1 probability", results),
    ]


def report_injected_errors(results: Results) -> list[Target]:
    mean = print_results("Errors planted into siblings and any other code", results)
    return [
        ("Planted, against figures disagrees", mean["ours"], mean["figures disagrees"], "4x"),
        ("Planted, against fused cleanlab", mean["ours"], mean["fused cleanlab"], "1.15x"),
        ("Precision of default flags", mean["our precision"], mean["cleanlab precision"], "2x"),
        ("F1 of default flags", mean["our F1"], mean["cleanlab F1"], "above"),
        compute_calibration_target("suspicion among flags", results),
    ]


def report_real_errors(recodings: Results, flag_rates: Results) -> list[Target]:
    mean = print_results("Real recodings", recodings)
    best = max(mean[name] for name in mean if name.startswith(("text", "figures", "fused")))
    return [
        ("Real recodings, against the best column", mean["ours"], best, "above"),
        *((f"Flagged in {row.name}", row.metrics["flagged"], 3, "below") for row in flag_rates),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("../shared"))
    parser.add_argument("--cache", type=Path, help="a directory for the baselines' predictions")
    parser.add_argument("--quick", action="store_true", help="one small dataset, one seed")
    parser.add_argument("--processes", type=int, default=-1, help="default: one for each core")
    options = parser.parse_args()
    experiments = FigureExperiments(options.data / "data", options.cache)
    parallel = Parallel(options.processes, batch_size=1)

    def run_cases(function: Callable[..., ExperimentResult], cases: Sequence[tuple]) -> Results:
        return parallel(delayed(function)(*case) for case in cases)

    keys: list[DatasetKey] = [QUICK_KEY] if options.quick else ALL_KEYS
    accuracies = run_cases(experiments.measure_accuracy, [(key,) for key in keys])
    targets = report_accuracy(accuracies)
    cases = [(key, seed) for key in keys if key in INJECTION_KEYS for seed in SEEDS[key[1]]]
    injected = run_cases(experiments.detect_injected_errors, cases[:1] if options.quick else cases)
    targets += report_injected_errors(injected)
    if not options.quick:
        confusable_cases = [
            (key, SEEDS["all"][0], result.confusable_codes)
            for key, result in zip(keys, accuracies, strict=True)
            if key in INJECTION_KEYS
        ]
        confusable = run_cases(experiments.detect_injected_errors, confusable_cases)
        print_results("Errors planted into the most confusable code", confusable)
        recodings = run_cases(experiments.detect_recodings, [(key,) for key in RECODING_KEYS])
        flag_rates = run_cases(experiments.measure_flag_rate, [("listed", True), ("xbrl", False)])
        targets += report_real_errors(recodings, flag_rates)
    speeds = experiments.measure_throughput(QUICK_KEY, 20_000 if options.quick else 100_000)
    targets += [(f"Firms scored a second, {name}", *pair, "") for name, pair in speeds.items()]

    print("\n### Targets")
    rows = (
        (name, f"{ours:,.1f}", f"{peer:,.1f}", f"{ours - peer:+,.1f}", f"{ours / peer:.2f}", goal)
        for name, ours, peer, goal in targets
    )
    print_table(["target", "ours", "peer", "difference", "ratio", "required"], rows)


if __name__ == "__main__":
    main()
