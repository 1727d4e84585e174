"""A random forest in which every other tree uses random thresholds, as extra trees do."""

from typing import Any

import numpy as np

from classifier.data import FloatArray, IndexArray
from classifier.figures._tree import TREE_KEYS, TreeArrays, TreeParams, build_tree
from classifier.figures.preprocessing import RankArray, Scorer
from classifier.serialization import NamedArrays, add_key_prefix, select_key_prefix

PARAMETER_GRID: list[dict[str, Any]] = [
    {"columns": 1.0, "leaf": 1},
    {"columns": 2.0, "leaf": 1},
    {"columns": 2.0, "leaf": 3},
]
"""`columns` is the features per split, in units of sqrt(n_features); `leaf` is min_samples_leaf."""
_MAX_TREES, _MAX_TOTAL_ROWS = 120, 720_000
"""Trees on more rows have less variance, so fewer are needed."""
_MAX_ROWS_PER_TREE = 12_000
_SMOOTHING = np.float32(0.004)


def fit_model(ranks: RankArray, y: IndexArray, params: dict[str, Any], seed: int) -> NamedArrays:
    """Fit to `ranks`, shape (n_samples, n_features), and label indices `y`."""
    rng = np.random.default_rng(seed)
    columns, trees = np.ascontiguousarray(ranks.T), []
    sample_size = min(len(ranks), _MAX_ROWS_PER_TREE)
    for index in range(min(_MAX_TREES, _MAX_TOTAL_ROWS // sample_size)):
        use_random_splits = index % 2 == 1
        # A random threshold is cheaper than the best one, so such a tree tries more features.
        max_features = params["columns"] * len(columns) ** 0.5 * (3 if use_random_splits else 1)
        tree_params = TreeParams(int(np.ceil(max_features)), params["leaf"], use_random_splits)
        sample = rng.choice(len(ranks), sample_size, replace=not use_random_splits)
        trees.append(build_tree(columns, y, sample, tree_params, int(rng.integers(2**31))))
    arrays = add_key_prefix("trees", TREE_KEYS.to_dict(TreeArrays.from_trees(trees)))
    return arrays | {"labels": np.array(y.max() + 1)}


def load_scorer(arrays: NamedArrays) -> Scorer:
    """Return the scorer of a result of `fit_model`."""
    trees = TREE_KEYS.from_dict(select_key_prefix("trees", arrays))
    label_count = int(arrays["labels"])

    def compute_scores(ranks: RankArray) -> FloatArray:
        votes = trees.sum_leaf_values(ranks, label_count + 1)
        return np.log(votes / np.float32(len(trees.root)) + _SMOOTHING)

    return compute_scores
