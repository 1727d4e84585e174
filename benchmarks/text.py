"""Compares the text model with fastText: accuracy, calibration, speed and scale, on one thread.

Times are CPU times. Each data set is trained on its train rows and scored on its test rows.
The two long checks on synthetic rows are separate runs: --rows 1000000 and --scale 10000000.
"""

import argparse
import resource
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from benchmarks.measuring import measure_cpu_time, print_table
from benchmarks.text_data import CodedTexts, generate_texts, load_dataset
from benchmarks.text_peer import FastText, FastTextParams, tune_fasttext
from classifier import CodeTree, FirmBatch, RegisterCoder, TextCoder
from classifier.thresholds import ValidationPredictions, select_threshold


class TextBaseline(NamedTuple):
    """The best published accuracies in percent, and fastText's best parameters (see --tune)."""

    top_1: float
    top_5: float
    params: FastTextParams


BASELINES = {
    "ons_index": TextBaseline(69.8, 90.1, FastTextParams("ova", 1.0, 40, minn=4)),
    "naics_index": TextBaseline(75.7, 93.7, FastTextParams("ova", 1.0, 30, minn=4)),
    "uk_charity_activities": TextBaseline(55.8, 86.0, FastTextParams("ova", 1.0, 40, minn=4)),
    "uk_company_names": TextBaseline(29.7, 54.6, FastTextParams("softmax", 0.5, 10)),
    "uk_large_employers": TextBaseline(29.2, 51.2, FastTextParams("ova", 0.5, 25, minn=2)),
}
QUICK_ROW_COUNTS = {"ons_index": 3000, "uk_charity_activities": 1500}  # of training rows
TARGET_ERROR = 0.05


def measure_accuracy(model: TextCoder | FastText, test: CodedTexts) -> NDArray[np.float64]:
    """Return top-1 and top-5 accuracy, and the highest coverage at 95% precision, in percent."""
    codes, probabilities = model.suggest(test.texts, test.categories)
    hits = codes == np.array(test.codes)[:, None]
    order = np.argsort(probabilities[:, 1] - probabilities[:, 0], kind="stable")
    is_precise = np.cumsum(hits[order, 0]) / np.arange(1, len(order) + 1) >= 1 - TARGET_ERROR
    coverage = (np.flatnonzero(is_precise).max(initial=-1) + 1) / len(order)
    return 100 * np.array([hits[:, 0].mean(), hits.any(axis=1).mean(), coverage])


def measure_latency(predict: Callable, test: CodedTexts) -> tuple[float, float]:
    """Return the microseconds per text in one batch, and with one call per text."""
    rows = [test.select_rows(np.array([row])) for row in range(min(len(test.texts), 1000))]
    batch_seconds = measure_cpu_time(lambda: predict(test.texts, test.categories))
    single_seconds = measure_cpu_time(lambda: [predict(row.texts, row.categories) for row in rows])
    return 1e6 * batch_seconds / len(test.texts), 1e6 * single_seconds / len(rows)


def measure_calibration(coder: TextCoder, train: CodedTexts, test: CodedTexts) -> list[str]:
    """Return the accuracy above probability 0.9, and the error of automatic coding.

    The threshold for automatic coding is selected on validation rows of `train`.
    """
    predictions = collect_predictions(coder, test)
    confident = predictions.take_rows(predictions.y_prob > 0.9)
    training, validation = train.split_validation()
    refitted = TextCoder(settings=coder.settings_).fit(*training)
    threshold = select_threshold(collect_predictions(refitted, validation), TARGET_ERROR)
    is_automatic = predictions.is_auto_codable(threshold)
    return [
        f"{format_percent(confident.y_prob)} / {format_percent(confident.is_correct)} "
        f"of {len(confident.is_correct):,}",
        f"{format_percent(is_automatic)} / {format_percent(~predictions.is_correct[is_automatic])}",
    ]


def collect_predictions(coder: TextCoder, rows: CodedTexts) -> ValidationPredictions:
    codes, top_two = coder.suggest(rows.texts, rows.categories, count=2)
    is_correct = codes[:, 0] == np.array(rows.codes)
    is_informative = coder.known_share(rows.texts) > 0
    return ValidationPredictions(
        top_two[:, 0] - top_two[:, 1], top_two[:, 0], is_correct, is_informative
    )


def report_public_datasets(directory: Path, quick: bool, tune_peer: bool) -> None:
    accuracy_rows, speed_rows, calibration_rows, error_reductions = [], [], [], []
    for name in QUICK_ROW_COUNTS if quick else BASELINES:
        baseline = BASELINES[name]
        train = load_dataset(directory, name, "train", QUICK_ROW_COUNTS[name] if quick else None)
        test = load_dataset(directory, name, "test")
        tuned = TextCoder()
        tuning_seconds = measure_cpu_time(partial(tuned.fit, *train))
        coder = TextCoder(settings=tuned.settings_)
        peer = FastText(tune_fasttext(train, baseline.params) if tune_peer else baseline.params)
        fit_seconds = [[measure_cpu_time(partial(model.fit, *train))] for model in (coder, peer)]
        predictors = coder.suggest, peer.predict_raw
        latencies = [[measure_latency(predict, test) for predict in predictors] for _ in range(5)]
        times = np.hstack([fit_seconds, np.min(latencies, axis=0)])
        speed_rows.append([name, *format_pairs(*times, lower_is_better=True)])

        accuracy, peer_accuracy = measure_accuracy(coder, test), measure_accuracy(peer, test)
        error_reductions.append(100 * (accuracy - peer_accuracy)[:2] / (100 - peer_accuracy[:2]))
        best = "-" if quick else f"{baseline.top_1} / {baseline.top_5}"
        peer_params = " ".join(map(str, peer.params))
        accuracy_rows.append([name, peer_params, best, *format_pairs(accuracy, peer_accuracy)])
        costs = f"{tuning_seconds:.1f}", f"{len(coder.to_bytes()) / 1e6:.0f}"
        calibration_rows.append([name, *measure_calibration(coder, train, test), *costs])

    header = ["Set", f"fastText's {', '.join(FastTextParams._fields)}", "Best baseline"]
    header += ["Top-1 %", "Top-5 %", "Coded at 95% precision % (1.5x on the indexes)"]
    print_table(header, accuracy_rows)
    top_1, top_5 = np.mean(error_reductions, axis=0)
    print(f"\nFewer top-1 errors: {top_1:.1f}% (15%). Fewer top-5 misses: {top_5:.1f}% (30%).")
    header = ["Set", "One fit s (5x)", "Batch µs (3x; long texts 2x)", "One text µs (2x)"]
    print_table(header, speed_rows)
    header = ["Set", "Above 0.9: claimed / right %", "Automatic: share / error % (5%)"]
    print_table([*header, "Fit with tuning s", "Stored MB"], calibration_rows)


def report_ensemble_cost(train: CodedTexts) -> None:
    codes = dict.fromkeys(train.codes)
    model = RegisterCoder(tree=CodeTree(codes, dict.fromkeys(codes, "")))
    firms = FirmBatch.from_columns(
        list(map(str, range(len(train.texts)))), descriptions=train.texts
    )
    seconds = measure_cpu_time(lambda: model.fit(firms, train.codes))
    megabytes = sum(map(len, model.to_parts().values())) / 1e6
    header = ["A version with folds and tuning: rows", "s", "MB"]
    print_table(header, [[len(firms), f"{seconds:.1f}", f"{megabytes:.0f}"]])


def report_training_speed(row_count: int) -> None:
    """Fit each model once. From a million rows fastText gets two epochs, as `TextCoder` does."""
    train, test = generate_texts(row_count, seed=0), generate_texts(5000, seed=1)
    peer = FastText(FastTextParams("softmax", 1.0, 2 if row_count >= 10**6 else 5))
    models = TextCoder(settings={}), peer
    fit_seconds = [[measure_cpu_time(partial(model.fit, *train))] for model in models]
    accuracies = [measure_accuracy(model, test)[:1] for model in models]
    header = ["Synthetic rows", "Fit s, features included (2x at a million)", "Top-1 %"]
    cells = *format_pairs(*fit_seconds, lower_is_better=True), *format_pairs(*accuracies)
    print_table(header, [[row_count, *cells]])


def report_scale(row_count: int) -> None:
    """Run this in its own process. The peak memory includes the texts."""
    train, test = generate_texts(row_count, seed=0), generate_texts(5000, seed=1)
    coder = TextCoder()
    seconds = measure_cpu_time(lambda: coder.fit(*train))
    megabytes = len(coder.to_bytes()) / 1e6
    rss_unit = 1 if sys.platform == "darwin" else 1024
    peak_gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * rss_unit / 1e9
    header = ["Synthetic rows", "Codes", "Fit s", "Peak GB (8)", "Stored MB (250)", "Top-1 %"]
    values = seconds, peak_gigabytes, megabytes, measure_accuracy(coder, test)[0]
    print_table(header, [[row_count, len(coder.classes_), *(f"{value:.1f}" for value in values)]])


def format_pairs(
    values: Sequence[float], peer_values: Sequence[float], lower_is_better: bool = False
) -> list[str]:
    """Return "ours / fastText's (ratio)" for each measure."""
    pairs = zip(values, peer_values, strict=True)
    ratios = [(a, b, b / a if lower_is_better else a / b if b else np.nan) for a, b in pairs]
    return [f"{a:.1f} / {b:.1f} ({ratio:.2f}x)" for a, b, ratio in ratios]


def format_percent(values: NDArray[Any]) -> str:
    return f"{100 * values.mean():.1f}" if len(values) else "-"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="the directory that holds data/text")
    parser.add_argument("--quick", action="store_true", help="parts of two sets, and few rows")
    parser.add_argument("--tune", action="store_true", help="tune fastText on validation rows")
    parser.add_argument("--scale", type=int, metavar="ROWS", help="only the memory check")
    parser.add_argument("--rows", type=int, help="only training beside fastText, on synthetic rows")
    options = parser.parse_args()
    threadpool_limits(1)
    TextCoder().fit(*generate_texts(100, seed=2)).suggest(["compiled before timing"])
    if options.scale:
        return report_scale(options.scale)
    print("Pairs are ours / fastText's; targets are in brackets.")
    if options.rows:
        return report_training_speed(options.rows)
    if not options.data:
        parser.error("one of --data, --rows and --scale is required")
    report_public_datasets(options.data, options.quick, options.tune)
    max_rows = 2000 if options.quick else None
    report_ensemble_cost(load_dataset(options.data, "ons_index", "train", max_rows))


if __name__ == "__main__":
    main()
