"""The two public firm files, filtered and corrupted as the baselines' method prescribes."""

import csv
import warnings
from dataclasses import dataclass, replace
from itertools import count
from os.path import commonprefix
from pathlib import Path

import numpy as np
import polars as pl
from sklearn.model_selection import StratifiedKFold

from classifier import CodeTree, FirmBatch
from classifier.model_selection import assign_folds, hash_references

FILES = {
    "listed": ("us_listed_2017_2021.csv.gz", "code_earlier"),
    "xbrl": ("sec_xbrl_2010.csv.gz", "code_2021"),
}
"""Each file's name, and its column with the code at another date."""


@dataclass(frozen=True)
class FirmDataset:
    """Each firm's latest row. `other_codes` holds its code at another date, or ""."""

    name: str
    firms: FirmBatch
    codes: np.ndarray
    other_codes: np.ndarray

    def compute_folds(self) -> np.ndarray:
        """Return each firm's fold in the baselines' stratified split."""
        folds = np.empty(len(self.codes), int)
        # Injected errors can leave a code with under five firms, of which scikit-learn warns.
        with warnings.catch_warnings(action="ignore"):
            splits = list(StratifiedKFold(5, shuffle=True, random_state=0).split(folds, self.codes))
        for fold, (_, rows) in enumerate(splits):
            folds[rows] = fold
        return folds

    def align_references(self) -> FirmBatch:
        """Return the firms with references that hash to `compute_folds()`."""

        def find_reference(firm_id: str, fold: int) -> str:
            candidates = (f"{firm_id}-{number}" for number in count())
            return next(
                key for key in candidates if assign_folds(hash_references([key]))[0] == fold
            )

        pairs = zip(self.firms.references, self.compute_folds(), strict=True)
        return replace(self.firms, references=[find_reference(*pair) for pair in pairs])


def read_tree(data_directory: Path) -> CodeTree:
    with (data_directory / "firms" / "us_sic_1987.csv").open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    parents = {row["code"]: row["parent"] or None for row in rows}
    return CodeTree(parents, {row["code"]: row["title"] for row in rows})


def read_register(
    data_directory: Path,
    file: str,
    sector: str,
    digit_count: int,
    use_earlier_codes: bool = False,
    min_class_size: int = 5,
) -> FirmDataset:
    """Read one of FILES. `sector` is "all" or "finance".

    With `use_earlier_codes`, `other_codes` are the later ones. Codes with fewer than
    `min_class_size` firms are dropped.
    """
    file_name, other_column = FILES[file]
    table = pl.read_csv(data_directory / "firms" / file_name, infer_schema=False)
    figure_names = table.columns[table.columns.index("description") + 1 :]
    table = table.sort(pl.col("firm_id").cast(int), "period")
    table = table.unique("firm_id", keep="last", maintain_order=True)
    code, other = pl.col("code"), pl.col(other_column)
    if use_earlier_codes and file == "listed":
        code, other = other.fill_null(code), pl.when(other.is_not_null()).then(code)
    table = table.with_columns(
        code=code.str.head(digit_count), other=other.str.head(digit_count).fill_null("")
    )
    table = table.filter(pl.col("code").str.starts_with("6" if sector == "finance" else ""))
    table = table.filter(pl.len().over("code") >= min_class_size)
    suffix = " stale" * use_earlier_codes + " whole" * (min_class_size < 5)
    return FirmDataset(
        f"{file} {sector} {digit_count}{suffix}",
        FirmBatch.from_columns(
            table["firm_id"].to_list(),
            names=table["name"].to_list(),
            descriptions=table["description"].fill_null("").to_list(),
            figures={name: table[name].cast(float).to_numpy() for name in figure_names},
        ),
        np.array(table["code"].to_list()),
        np.array(table["other"].to_list()),
    )


def inject_errors(
    dataset: FirmDataset, seed: int, confusable_codes: np.ndarray | None = None
) -> FirmDataset:
    """Give 5% of firms a wrong code: alternately a sibling and any other, or the confusable one."""
    rng = np.random.default_rng(seed)
    codes, classes = dataset.codes.copy(), sorted(set(dataset.codes))
    for index, row in enumerate(rng.choice(len(codes), round(0.05 * len(codes)), replace=False)):
        others = [code for code in classes if code != codes[row]]
        if index % 2 == 0:
            lengths = {code: len(commonprefix([code, codes[row]])) for code in others}
            max_length = max(lengths.values())
            others = [code for code in others if lengths[code] == max_length]
        codes[row] = rng.choice(others) if confusable_codes is None else confusable_codes[row]
    kind = "planted" if confusable_codes is None else "confused"
    return replace(dataset, codes=codes, name=f"{dataset.name} {kind} {seed}")
