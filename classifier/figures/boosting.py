"""XGBoost on ranks. It builds one tree per class in each round, so rare labels share one class.

The trees are stored as arrays, so prediction does not import XGBoost.
"""

import json
from typing import Any

import numpy as np

from classifier.data import FloatArray, IndexArray
from classifier.figures._tree import TREE_KEYS, TreeArrays
from classifier.figures.preprocessing import RankArray, Scorer, compute_explained_variance
from classifier.serialization import NamedArrays, add_key_prefix, select_key_prefix

PARAMETER_GRID: list[dict[str, Any]] = [
    {"max_depth": 3, "min_child_weight": 0.5},
    {"max_depth": 5, "min_child_weight": 2.0},
]
_FIXED_PARAMS = {
    "objective": "multi:softprob",
    "eta": 0.25,
    "max_bin": 32,
    "subsample": 0.8,
    "nthread": 1,
    "colsample_bytree": 0.6,
}
_STAGE_COUNT, _ROUNDS_PER_STAGE = 10, 4
_FEATURE_FRACTION, _MIN_FEATURES = 0.2, 50
_MAX_GROUPS = 48
_MAX_ROWS = 20_000
_SMOOTHING = np.float32(0.002)


def fit_model(ranks: RankArray, y: IndexArray, params: dict[str, Any], seed: int) -> NamedArrays:
    """Fit to `ranks`, shape (n_samples, n_features), and label indices `y`.

    The arrays `trees` and `bias` score each label's `group`, of which the label has a `share`.
    """
    import xgboost

    counts = np.bincount(y)
    group_count = min(_MAX_GROUPS, len(counts), max(1, int((counts >= 4).sum())) + 1)
    groups = np.minimum(np.argsort(np.argsort(-counts, kind="stable")), group_count - 1)
    group_sizes = np.bincount(groups, counts)
    params = _FIXED_PARAMS | params | {"num_class": group_count}
    ranks, targets, rng = ranks[:_MAX_ROWS], groups[y[:_MAX_ROWS]], np.random.default_rng(seed)
    bias = np.log(group_sizes / len(y), dtype=np.float32)
    margins, trees = np.tile(bias, (len(ranks), 1)), []
    feature_count = min(ranks.shape[1], max(_MIN_FEATURES, int(ranks.shape[1] * _FEATURE_FRACTION)))
    weights = compute_explained_variance(ranks, targets).astype(float)
    # XGBoost builds histograms of every column, even those that `colsample_bytree` omits. So each
    # stage gets a sample of the features, weighted by how well they separate the groups.
    for stage in range(_STAGE_COUNT):
        features = rng.choice(len(weights), feature_count, replace=False, p=weights / weights.sum())
        matrix = xgboost.QuantileDMatrix(
            ranks[:, features], targets, base_margin=margins, max_bin=32, nthread=1
        )
        booster = xgboost.train(params | {"seed": seed + stage}, matrix, _ROUNDS_PER_STAGE)
        model = json.loads(booster.save_raw("json"))["learner"]["gradient_booster"]["model"]
        stage_trees = [
            _convert_tree(tree, group, features)
            for tree, group in zip(model["trees"], model["tree_info"], strict=True)
        ]
        margins += TreeArrays.from_trees(stage_trees).sum_leaf_values(ranks, group_count)
        trees += stage_trees
    return add_key_prefix("trees", TREE_KEYS.to_dict(TreeArrays.from_trees(trees))) | {
        "bias": bias,
        "group": np.append(groups, 0).astype(np.int32),
        "share": np.append(counts / group_sizes[groups], 0).astype(np.float32),
    }


def _convert_tree(tree: dict[str, Any], group: int, features: IndexArray) -> TreeArrays:
    """Convert from XGBoost's JSON schema, in which a leaf's split condition holds its value."""
    left_child = np.array(tree["left_children"])
    values, is_leaf = np.array(tree["split_conditions"], np.float32), left_child < 0
    return TreeArrays(
        root=np.zeros(1, np.uint32),
        feature=features[tree["split_indices"]].astype(np.uint32),
        threshold=np.where(is_leaf, 0, np.ceil(values) - 1).clip(0, 255).astype(np.uint8),
        left_child=left_child.clip(0).astype(np.uint32),
        leaf_start=np.append(0, np.cumsum(is_leaf)).astype(np.uint32),
        leaf_label=np.full(is_leaf.sum(), group, np.uint32),
        leaf_value=values[is_leaf],
    )


def load_scorer(arrays: NamedArrays) -> Scorer:
    """Return the scorer of a result of `fit_model`."""
    trees, bias = TREE_KEYS.from_dict(select_key_prefix("trees", arrays)), arrays["bias"]
    groups, label_priors = arrays["group"], arrays["share"]

    def compute_scores(ranks: RankArray) -> FloatArray:
        odds = np.exp(trees.sum_leaf_values(ranks, len(bias)) + bias)
        probabilities = odds / odds.sum(axis=1, keepdims=True)
        return np.log(probabilities[:, groups] * label_priors + _SMOOTHING)

    return compute_scores
