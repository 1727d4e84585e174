"""Record linkage of a regulator's entries to firms: precision, recall and speed."""

import argparse
import random
import time
from pathlib import Path

import polars as pl

from benchmarks.measuring import print_row, print_table
from classifier.linking import link_records
from finbins_web.demo.synthetic.linkage import generate_linkage_data


def measure_linkage(entries: pl.DataFrame, firms: pl.DataFrame) -> list[str]:
    start = time.perf_counter()
    pairs = link_records(entries, firms)
    seconds = time.perf_counter() - start
    pairs = pairs.with_columns(is_correct=pl.col("firm") == entries["truth"].gather(pairs["entry"]))
    matches, linkable_count = pairs.filter("is_match"), entries["truth"].count()
    review_count = pairs.filter(~pl.col("is_match"))["entry"].n_unique()
    return [
        f"{entries.height:,}",
        f"{firms.height:,}",
        f"{matches['is_correct'].sum() / matches.height:.2%}",
        f"{matches['is_correct'].sum() / linkable_count:.2%}",
        f"{review_count / entries.height:.1%}",
        f"{pairs['is_correct'].sum() / linkable_count:.2%}",
        f"{seconds:.1f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the directory that holds data/")
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    companies = pl.read_csv(options.data / "data/text/uk_company_names.csv.gz", infer_schema=False)
    names = companies["text"].str.to_uppercase().unique().sort().to_list()
    measures = ["Precision", "Recall", "Doubtful", "Recall with those", "Seconds"]
    print_table(["Names", "Entries", "Firms", *measures], [])
    print_row("Real", *measure_linkage(*generate_linkage_data(names, 10_000, options.seed)))
    if not options.quick:
        rng = random.Random(options.seed)
        mixed = {f"{rng.choice(names).split()[0]} {rng.choice(names)}" for _ in range(1_100_000)}
        data = generate_linkage_data(sorted(mixed)[:1_020_000], 100_000, options.seed)
        print_row("Synthetic", *measure_linkage(*data))


if __name__ == "__main__":
    main()
