"""Bank studies against R: speed at the paper's size, memory at ten times it, and stability.

    python -m benchmarks.banks [--data SHARED_DIR] [--quick] [--rscript PATH]

R needs the packages cluster, rrcov, dbscan and NbClust. Times are CPU seconds on one thread, and
exclude numba's compilation. --quick skips R's vote, which takes minutes.
"""

import argparse
import os
import resource
import shutil
import subprocess
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import polars as pl
from threadpoolctl import threadpool_limits

from benchmarks.measuring import measure_cpu_time, print_row, print_table
from classifier.banks import diana, lof, robpca, vote, ward
from classifier.banks.clustering import Clustering
from classifier.banks.config import INCOME, METHOD_LABELS, VARIABLES, StudyConfig
from classifier.banks.preprocessing import standardize_columns
from classifier.banks.study import fit_study
from finbins_web.banks.synthetic import generate_bank_filings

PAPER_BANK_COUNT = 2125
TARGET_SPEEDUPS = {"DIANA": 500, "Vote": 500, "Vote on DIANA": 500, "LOF to vote": 100}
R_SCRIPT = """
arguments <- commandArgs(TRUE)
x <- as.matrix(read.csv(arguments[1]))
print_time <- function(name, expression)
  cat("\\nTIME", name, sum(system.time(expression)[1:2]), "\\n", sep = ",")
for (name in c("dbscan", "rrcov", "cluster", "NbClust")) loadNamespace(name)
pdf(NULL)
print_time("LOF", dbscan::lof(x, minPts = 21))
print_time("ROBPCA", scores <- rrcov::PcaHubert(x, k = 3, mcd = FALSE)@scores)
print_time("DIANA", cluster::diana(scores))
print_time("Ward", hclust(dist(scores), "ward.D2"))
if (arguments[2] == "full")
  print_time("Vote", NbClust::NbClust(scores, max.nc = 10, method = "ward.D2", index = "all"))
"""


def compute_ratios(filings):
    """Return the thirteen variables of banks with three filings, except specialised lenders."""
    sums = filings.group_by("bank_id").agg(pl.selectors.numeric().sum(), years=pl.len())
    consumer = pl.sum_horizontal(pl.selectors.matches("credit_card_loans|other_consumer_loans"))
    assets, income = pl.col("total_assets"), pl.sum_horizontal(*INCOME)
    eligible = sums.sort("bank_id").filter(
        pl.col("years") == 3, consumer <= assets / 2, pl.col("customer_deposits") >= assets / 100
    )
    ratios = (pl.col(name) / (income if name in INCOME else assets) for name in VARIABLES)
    return eligible.select(ratios).to_numpy()


def time_r_steps(rscript, points, quick):
    with tempfile.TemporaryDirectory() as directory:
        table_path, script_path = Path(directory, "points.csv"), Path(directory, "steps.R")
        pl.DataFrame(points).write_csv(table_path)
        script_path.write_text(R_SCRIPT)
        command = [rscript, script_path, table_path, "quick" if quick else "full"]
        thread_limits = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
        output = subprocess.check_output(command, env=os.environ | thread_limits, text=True)
    rows = [line.split(",") for line in output.splitlines() if line.startswith("TIME,")]
    return {name: float(seconds) for _, name, seconds, _ in rows}


def benchmark_speed(points, rscript, quick):
    r_times = time_r_steps(rscript, points, quick) if rscript else {}
    scores = robpca(points).scores
    steps = {
        "LOF": lambda: lof(points),
        "ROBPCA": lambda: robpca(points),
        "DIANA": lambda: diana(scores),
        "Ward": lambda: ward(scores),
        "Vote": lambda: vote(scores, "ward"),
        "Vote on DIANA": lambda: vote(scores, "diana"),
    }
    finbins_times = {
        name: measure_cpu_time(function, best_of=5) for name, function in steps.items()
    }
    if "Vote" in r_times:
        r_times["Vote on DIANA"] = r_times["Vote"] - r_times["Ward"] + r_times["DIANA"]
    for times in (finbins_times, r_times):
        if "Vote" in times:
            times["LOF to vote"] = times["LOF"] + times["ROBPCA"] + times["Vote on DIANA"]
    print_table([f"{len(points):,} banks", "Target", "Ours, s", "R, s", "Ratio"], [])
    for name, seconds in finbins_times.items():
        r_cells = (
            (f"{r_times[name]:.2f}", f"{r_times[name] / seconds:,.1f}x")
            if name in r_times
            else ("not run", "")
        )
        print_row(name, f"{TARGET_SPEEDUPS.get(name, 2)}x", f"{seconds:.3f}", *r_cells)
    print("\nOur vote has all 30 indices; R's has 26, without Gap, Gamma, Gplus and Tau.")
    print("A vote includes its tree. NbClust has no DIANA: R's time is with DIANA's for Ward's.")


def measure_study(ratios):
    """Return CPU seconds and the growth of peak memory in MB. Run it in a new process."""
    with threadpool_limits(1):
        fit_study(ratios[:100], StudyConfig("consolidated"))
        baseline = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        seconds = measure_cpu_time(lambda: fit_study(ratios, StudyConfig()))
    return seconds, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - baseline) / 1024


def benchmark_memory(ratios, size_multiples):
    print_table(["Whole study, banks", "CPU s", "Added MB"], [])
    rng = np.random.default_rng(0)
    for bank_count in (PAPER_BANK_COUNT * multiple for multiple in size_multiples):
        sample = rng.choice(ratios, bank_count) * rng.normal(1, 0.05, (bank_count, len(VARIABLES)))
        with ProcessPoolExecutor(1, mp_context=get_context("forkserver")) as pool:
            seconds, megabytes = pool.submit(measure_study, sample).result()
        print_row(f"{bank_count:,}", f"{seconds:.1f}", f"{megabytes:.0f}")


def benchmark_stability(ratios):
    print_table([f"{len(ratios):,} banks, 5 clusters, 20 subsamples", "Median ARI", "Range"], [])
    data = fit_study(ratios, StudyConfig(k=5)).clustering.data
    for method in METHOD_LABELS:
        adjusted_rand = Clustering(data, method, 5).stability.adjusted_rand
        low, median, high = np.quantile(adjusted_rand, [0, 0.5, 1])
        print_row(method, f"{median:.2f}", f"{low:.2f}-{high:.2f}")
    print("\nThe target for consolidated is 0.90.")


def benchmark_model_recovery(seed_count=10):
    """Count how often 600 synthetic banks give the five published names, as noise is added."""
    print_table(
        [f"Added noise, points ({seed_count} seeds)", "By the vote", "Or as the alternative"], []
    )
    for noise in (0, 0.03, 0.05):
        by_vote_count = by_either_count = 0
        for seed in range(seed_count):
            ratios = compute_ratios(generate_bank_filings(600, range(2016, 2019), seed))
            noisy_ratios = np.random.default_rng(seed).normal(
                ratios, np.minimum(noise, 0.4 * ratios)
            )
            result = fit_study(noisy_ratios, StudyConfig())
            by_vote_count += result.clustering.published_count == result.clustering.k == 5
            best = result.alternative or result.clustering
            by_either_count += best.published_count == best.k == 5
        print_row(f"{100 * noise:.0f}", by_vote_count, by_either_count)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="without it, the banks are synthetic")
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--rscript", default=shutil.which("Rscript"))
    options = parser.parse_args()
    if options.data:
        filings = pl.read_csv(
            options.data / "data/banks/us_banks_2016_2019.csv.gz", infer_schema_length=None
        )
        ratios = compute_ratios(filings.filter(pl.col("year") <= 2018))
        sample = pl.read_csv(options.data / "reference/clustering/banks2125/input.csv")
        points = sample.drop("id").to_numpy()
    else:
        ratios = compute_ratios(generate_bank_filings(3000, range(2016, 2019)))
        points = standardize_columns(ratios[:PAPER_BANK_COUNT])
    with threadpool_limits(1):
        benchmark_speed(points, options.rscript, options.quick)
        benchmark_memory(ratios, (1, 2) if options.quick else (1, 10))
        if not options.quick:
            benchmark_stability(ratios)
            benchmark_model_recovery()


if __name__ == "__main__":
    main()
