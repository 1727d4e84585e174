"""A model's classes, ordered so that every higher-level code is a contiguous range of them."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from classifier._numba import jit_function
from classifier.data import BoolArray, FloatArray, IndexArray
from classifier.hierarchy import CodeTree, count_digits

_EPSILON = np.float32(1e-30)


class Branches(NamedTuple):
    """The internal nodes of the hierarchy above the classes, numbered from the top down."""

    class_parents: IndexArray
    """The lowest branch of each class, or -1 in a scheme of one level."""
    parents: IndexArray
    """The parent of each branch, or -1 at the top."""
    heights: IndexArray
    """1 for the lowest branches, 2 for their parents, and so on."""


class LabelSpace:
    """The classes of a model, and the range of class indices that any code covers."""

    def __init__(self, tree: CodeTree, classes: Sequence[str]) -> None:
        self.tree = tree
        self.classes = sorted(classes, key=tree.get_path)
        self.codes = np.array(self.classes, dtype=object)
        self._ranges: dict[str | None, tuple[int, int]] = {}
        for index, code in enumerate(self.classes):
            for node in tree.get_path(code):
                self._ranges[node] = (self._ranges.get(node, (index,))[0], index + 1)

    @classmethod
    def from_register(
        cls, tree: CodeTree, code_counts: Mapping[str, int], level: int | None
    ) -> LabelSpace:
        """Take every trading code at `level` digits, and any of `code_counts` outside the scheme.

        If `level` is None, it is inferred from `code_counts`, the number of firms by code.
        """
        level = _infer_level(tree, code_counts) if level is None else level
        classes = {tree.truncate_code(code, level) for code in tree.leaves}
        classes -= {ancestor for code in classes for ancestor in tree.get_path(code)[:-1]}
        classes |= {code for code in code_counts if code not in tree.parents}
        if not classes:
            raise ValueError("There is nothing to learn from: no coded firm and an empty scheme.")
        return cls(tree, list(classes))

    def __len__(self) -> int:
        return len(self.classes)

    def get_range(self, code: str | None) -> tuple[int, int]:
        """Return the start and end of the classes consistent with `code`, or (0, 0) if none."""
        if code is None or code in self.tree.non_trading:
            return 0, 0
        if code in self._ranges:
            return self._ranges[code]
        for node in self.tree.get_path(code):
            start, end = self._ranges.get(node, (0, 0))
            if end and self.classes[start] == node:
                return start, end
        return 0, 0

    def get_ranges(self, codes: Sequence[str | None]) -> IndexArray:
        """Return `get_range` of each of `codes`, shape (n_samples, 2)."""
        ranges = {code: self.get_range(code) for code in set(codes)}
        return np.array([ranges[code] for code in codes], np.intp).reshape(-1, 2)

    def get_label(self, code: str) -> str | None:
        """Return the training label for `code`: its class, itself if it covers several, or None."""
        start, end = self.get_range(code)
        return None if start == end else self.classes[start] if end - start == 1 else code

    @cached_property
    def paths(self) -> NDArray[np.object_]:
        """Each class's code by depth, shape (n_classes, n_depths). Short paths are padded."""
        paths = [self.tree.get_path(code) for code in self.classes]
        depth_count = max(map(len, paths))
        return np.array([path + path[-1:] * (depth_count - len(path)) for path in paths], object)

    @cached_property
    def range_starts(self) -> IndexArray:
        """The first class under each class's ancestor, shape (n_depths, n_classes)."""
        return np.array([[self._ranges[code][0] for code in codes] for codes in self.paths.T])

    @cached_property
    def branches(self) -> Branches:
        class_parents = np.full(len(self), -1, np.intp)
        parents: list[int] = []
        heights: list[int] = []
        for depth, starts in enumerate(self.range_starts[:-1]):
            first_classes, branch_indices = np.unique(starts, return_inverse=True)
            new_parents = class_parents[first_classes].tolist()
            class_parents = branch_indices + len(parents)
            parents += new_parents
            heights += [len(self.range_starts) - 1 - depth] * len(first_classes)
        return Branches(class_parents, np.array(parents, np.intp), np.array(heights, np.intp))

    def compute_distances(self, class_ranges: IndexArray, other_classes: IndexArray) -> FloatArray:
        """Return the fraction of depths at which each range differs from a class outside it."""
        differs = self.range_starts[:, class_ranges[:, 0]] != self.range_starts[:, other_classes]
        return np.where(class_ranges[:, 1] > 0, differs.mean(axis=0), 1).astype(np.float32)

    def distribute_counts(self, code_counts: Mapping[str, int]) -> FloatArray:
        """Return the firms per class. A higher-level code's are split in proportion to the rest."""
        class_counts = np.zeros(len(self), np.float32)
        for code in sorted(code_counts, key=lambda code: (-len(self.tree.get_path(code)), code)):
            classes = slice(*self.get_range(code))
            weights = class_counts[classes] + np.float32(0.01)
            class_counts[classes] += code_counts[code] * weights / weights.sum()
        return class_counts


def is_in_range(class_indices: IndexArray, class_ranges: IndexArray) -> BoolArray:
    """Return whether `class_indices`, (n_samples,) or (n_samples, k), are in their row's range."""
    return ((class_ranges[:, 0] <= class_indices.T) & (class_ranges[:, 1] > class_indices.T)).T


def _infer_level(tree: CodeTree, code_counts: Mapping[str, int]) -> int | None:
    """Return the digit count at which a register's codes stop, or None if they reach the leaves."""
    internal_codes = set(tree.parents.values())
    level_counts: Counter[int] = Counter()
    for code, count in code_counts.items():
        if code in internal_codes:
            level_counts[count_digits(code)] += count
    for level in sorted(level_counts):
        finer_count = sum(
            count for code, count in code_counts.items() if tree.truncate_code(code, level) != code
        )
        if level_counts[level] >= max(3, 9 * finer_count):
            return level
    return None


class ScoreExpander:
    """Expands log scores over a model's training labels to log scores over all classes.

    The last column of the scores represents any code that was not in training. A higher-level
    label's weight is split among its classes in proportion to their own.
    """

    def __init__(self, space: LabelSpace, labels: Sequence[str]) -> None:
        self._columns = np.full(len(space), len(labels))
        self._higher_labels = []
        for column, (start, end) in enumerate(space.get_ranges(labels)):
            if end - start == 1:
                self._columns[start] = column
            elif end > start:
                self._higher_labels.append((end - start, column, slice(start, end)))
        self._higher_labels.sort()

    def expand_scores(self, scores: FloatArray) -> FloatArray:
        """Map `scores` from shape (..., n_labels + 1) to (..., n_classes)."""
        expanded = scores.take(self._columns, axis=-1)
        for _, column, classes in self._higher_labels:
            total = np.exp(expanded[..., classes]).sum(axis=-1, keepdims=True) + _EPSILON
            expanded[..., classes] += np.log1p(np.exp(scores[..., column, None]) / total)
        return expanded

    def add_scores(self, logits: FloatArray, scores: FloatArray, weights: FloatArray) -> None:
        """Add to `logits` the weighted sum of `scores`, (n_weights, n_samples, n_labels + 1)."""
        if self._higher_labels:
            columns = np.arange(len(self._columns))
            _add_weighted_scores(logits, self.expand_scores(scores), weights, columns)
        else:
            _add_weighted_scores(logits, np.ascontiguousarray(scores), weights, self._columns)


@jit_function()
def _add_weighted_scores(
    logits: FloatArray, scores: FloatArray, weights: FloatArray, columns: IndexArray
) -> None:
    sums = np.empty(scores.shape[2], np.float32)
    for row in range(len(logits)):
        sums[:] = 0
        for estimator in range(len(weights)):
            weight = weights[estimator]
            for label in range(len(sums)):
                sums[label] += weight * scores[estimator, row, label]
        for column in range(len(columns)):
            logits[row, column] += sums[np.uintp(columns[column])]
