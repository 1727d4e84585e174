"""Detects target leakage: features derived from the code, which would conceal every wrong code."""

import re
from collections.abc import Sequence
from os.path import commonprefix

import numpy as np

from classifier.data import BoolArray, FirmBatch, IndexArray
from classifier.hierarchy import CodeTree

_MIN_MATCH_RATE = 0.4
"""Among the firms that would not match by chance, the proportion whose value contains the code."""
_MATCH_SAMPLE_SIZE = 400
_MIN_ERROR_REDUCTION = 0.93
"""The proportion of the majority classifier's errors that knowing the other column removes."""
_MIN_BASELINE_ERRORS = 12
_MAX_DISTINCT_VALUES = 3000
_MIN_EXPECTED_ANSWERS = 15
_NUMBER_PATTERN = re.compile(r"\d[\d./-]*[A-Za-z]?\b")


def find_copies(firms: FirmBatch, codes: Sequence[str], tree: CodeTree) -> dict[str, str]:
    """Return the figures and categories of `firms` that leak `codes`, each with the reason.

    If a category with "form" in its name leaks, so do the questions that some forms never ask.
    Pass that category even when it is not a feature.
    """
    rows = np.flatnonzero([bool(code) and code not in tree.non_trading for code in codes])
    trading_codes = [codes[row] for row in rows.tolist()]
    if len(set(trading_codes)) < 2:
        return {}
    detector = _LeakageDetector(trading_codes, tree)
    reasons, leaky_forms = {}, {}
    for name, column in firms.categories.items():
        cells = np.array([(column[row] or "").casefold() for row in rows.tolist()], object)
        has_value = cells != ""
        values, value_indices = np.unique(cells[has_value], return_inverse=True)
        if reason := detector.get_reason(values.tolist(), value_indices, has_value, False):
            reasons[name] = reason
            if "form" in name.casefold():
                leaky_forms[name] = rows[has_value], value_indices
    for name, figure in zip(firms.figure_names, firms.latest[rows].T, strict=True):
        has_value = np.isfinite(figure)
        numbers, value_indices = np.unique(figure[has_value], return_inverse=True)
        if len(numbers) <= _MAX_DISTINCT_VALUES:
            texts = [f"{number:.7g}" for number in numbers.tolist()]
            if reason := detector.get_reason(texts, value_indices, has_value, True):
                reasons[name] = reason
    for name, (form_rows, form_indices) in leaky_forms.items():
        reason = f"Only some forms ask it, and {name} follows from the code."
        for index in _find_form_specific_figures(
            np.isfinite(firms.latest[form_rows]), form_indices
        ):
            reasons.setdefault(firms.figure_names[index], reason)
    return reasons


class _LeakageDetector:
    def __init__(self, codes: Sequence[str], tree: CodeTree) -> None:
        distinct_codes, self._code_indices = np.unique(codes, return_inverse=True)
        paths = [tree.get_path(code) for code in distinct_codes.tolist()]
        self._normalized_codes = [_normalize_text(path[-1]) for path in paths]
        self._path_texts = [
            {_normalize_text(text) for node in path for text in (node, tree.titles.get(node, node))}
            for path in paths
        ]
        self._ancestors_by_depth = [
            np.unique([path[: depth + 1][-1] for path in paths], return_inverse=True)[1]
            for depth in range(max(map(len, paths)))
        ]

    def get_reason(
        self,
        values: Sequence[str],
        value_indices: IndexArray,
        has_value: BoolArray,
        is_figure: bool,
    ) -> str | None:
        """Return why a column leaks, or None. The firms in `has_value` have `value_indices`."""
        codes = self._code_indices[has_value]
        if len(values) < 2:
            return None
        if rate := self._compute_match_rate(values, value_indices, codes):
            return f"It repeats the code, a part of it or its title for {rate:.0%} of its firms."
        # A figure with many values is a quantity, which may legitimately separate two codes.
        is_categorical = not is_figure or len(values) <= 4
        for ancestors in reversed(self._ancestors_by_depth):
            groups = ancestors[codes]
            may_be_stratum = is_categorical or len(values) <= 8 * (len(np.unique(groups)) - 2)
            if may_be_stratum and _predicts_target(value_indices, groups):
                return "Its value nearly always gives the code away, as a sampling cell does."
        if _predicts_target(codes, value_indices) or (
            is_categorical and _has_disjoint_blocks(codes, value_indices)
        ):
            return "It follows from the code for nearly every firm, as the form sent does."
        return None

    def _compute_match_rate(
        self, values: Sequence[str], value_indices: IndexArray, codes: IndexArray
    ) -> float:
        """Return the rate at which values match their firm's code, or 0 if chance explains it."""
        rng = np.random.default_rng(0)
        sample = rng.permutation(len(value_indices))[:_MATCH_SAMPLE_SIZE]
        texts, codes = [values[index] for index in value_indices[sample]], codes[sample]

        def match_codes(candidates: IndexArray) -> list[bool]:
            return list(map(self._matches_code, texts, candidates, strict=True))

        rate = float(np.mean(match_codes(codes)))
        if rate < _MIN_MATCH_RATE:
            return 0.0
        null_rate = np.mean([match_codes(rng.permutation(codes)) for _ in range(3)])
        margin = 3 * np.sqrt(null_rate * (1 - null_rate) / len(codes)) + 2 / len(codes)
        return rate if rate - null_rate > max(_MIN_MATCH_RATE * (1 - null_rate), margin) else 0.0

    def _matches_code(self, value: str, code_index: int) -> bool:
        if _normalize_text(value) in self._path_texts[code_index]:
            return True
        match, code = _NUMBER_PATTERN.search(value), self._normalized_codes[code_index]
        number = _normalize_text(match[0]) if match else ""
        prefix_length = len(commonprefix([number, code]))
        return prefix_length >= 2 and (
            prefix_length == len(number) or number.rstrip("0") == code.rstrip("0")
        )


def _normalize_text(text: str) -> str:
    """Remove case, punctuation and the leading zeros that a spreadsheet drops."""
    return "".join(filter(str.isalnum, text.casefold())).lstrip("0")


def _predicts_target(feature: IndexArray, target: IndexArray) -> bool:
    """Return whether `feature` determines `target`, by leave-one-out Goodman-Kruskal lambda.

    With each firm left out of its own prediction, unique values predict nothing.
    """
    is_repeated = np.bincount(feature)[feature] > 2
    if is_repeated.mean() < 0.4:
        return False
    feature, target = feature[is_repeated], target[is_repeated]
    baseline_errors = len(target) - np.bincount(target).max()
    _, pair_indices, pair_counts = np.unique(
        feature * (target.max() + 1) + target, return_inverse=True, return_counts=True
    )
    errors = (2 * (pair_counts[pair_indices] - 1) < np.bincount(feature)[feature] - 1).sum()
    max_errors = (1 - _MIN_ERROR_REDUCTION) * baseline_errors
    return bool(baseline_errors >= _MIN_BASELINE_ERRORS and errors <= max_errors)


def _has_disjoint_blocks(codes: IndexArray, values: IndexArray) -> bool:
    """Return whether the codes form two large sets that share no value, as long and short forms do.

    Correspondence analysis of half of the firms proposes the sets, and the other half tests them.
    """
    shape = codes.max() + 1, values.max() + 1
    if shape[1] > 60 or len(codes) < 100:
        return False
    is_train = np.random.default_rng(0).random(len(codes)) < 0.5
    table = np.zeros(shape)
    np.add.at(table, (codes[is_train], values[is_train]), 1)
    code_totals, value_totals = table.sum(axis=1), table.sum(axis=0)
    expected = np.outer(code_totals, value_totals) / table.sum()
    _, _, axes = np.linalg.svd((table - expected) / np.sqrt(expected + 1e-9), full_matrices=False)
    is_test = ~is_train & (code_totals[codes] > 0) & (value_totals[values] > 0)
    for axis in axes[:3]:
        value_blocks = axis > 0
        code_blocks = 2 * (table @ value_blocks) > code_totals
        blocks = value_blocks[values[is_test]]
        errors = (code_blocks[codes[is_test]] != blocks).sum()
        minority = min(blocks.sum(), (~blocks).sum())
        is_large = minority >= max(0.15 * len(blocks), 2 * _MIN_BASELINE_ERRORS)
        if is_large and errors <= 0.02 * minority:
            return True
    return False


def _find_form_specific_figures(is_answered: BoolArray, forms: IndexArray) -> IndexArray:
    """Return the columns with no answer on some form where the other forms' rate predicts many."""
    has_return = is_answered.sum(axis=1) > 1
    answer_counts = np.array(
        [is_answered[has_return & (forms == form)].sum(0) for form in np.unique(forms)]
    )
    return_counts = np.bincount(forms, has_return)[:, None]
    asked_counts = (return_counts * (answer_counts > 0)).sum(axis=0)
    expected = return_counts * (answer_counts.sum(axis=0) / np.maximum(asked_counts, 1))
    return np.flatnonzero(((answer_counts == 0) & (expected >= _MIN_EXPECTED_ANSWERS)).any(axis=0))
