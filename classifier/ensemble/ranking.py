"""From logits to calibrated top classes, at the lowest level of the hierarchy and at every other.

`nested_softmax` reweights classes by the probability of their branches, as a nested logit does.
Models are more certain of a firm's division than of the choice between sibling codes, so stacking
can sharpen the former and soften the latter.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from classifier._numba import jit_function
from classifier.calibration import EPSILON, PlattCalibrator
from classifier.data import BoolArray, FloatArray, IndexArray
from classifier.label_space import Branches, is_in_range
from classifier.probabilities import select_top_k, shift_logits, softmax
from classifier.thresholds import ValidationPredictions

_SUGGESTION_COUNT = 5
_MIN_ODDS_RATIO = 2


class RankedClasses(NamedTuple):
    probabilities: FloatArray
    """Calibrated, shape (n_samples, n_classes)."""
    top_classes: IndexArray
    top_probabilities: FloatArray
    confidence: FloatArray
    """The margin between the two highest probabilities (Faria and Seimandi, 2023)."""
    is_informative: BoolArray
    """Whether the firm's data raise the odds of its top class well above the prior odds.

    It is false for a class with no training firm: the error rate measured on the register does not
    apply to firms from outside its sectors.
    """

    def compare_with_labels(self, class_ranges: IndexArray) -> ValidationPredictions:
        """Return the top-1 predictions, which are correct if within their `class_ranges`."""
        is_correct = is_in_range(self.top_classes[:, 0], class_ranges)
        y_prob = self.top_probabilities[:, 0]
        return ValidationPredictions(self.confidence, y_prob, is_correct, self.is_informative)


def compute_level_logits(logits: FloatArray, branches: Branches) -> Iterator[FloatArray]:
    """Yield each class's logit, then the log weight of its branch at each depth, going up.

    Each result has the shape of `logits`, (n_samples, n_classes), which is overwritten.
    """
    yield shift_logits(logits)
    branch_logits, ancestors = _compute_branch_logits(logits, branches), branches.class_parents
    while ancestors[0] >= 0:
        yield branch_logits[:, ancestors]
        ancestors = branches.parents[ancestors]


def nested_softmax(logits: FloatArray, branches: Branches, level_weights: FloatArray) -> FloatArray:
    """Return the softmax of the weighted sum of `compute_level_logits`, overwriting `logits`.

    `level_weights` has one entry per depth, or is [1] for the plain softmax.
    """
    if len(level_weights) > 1:
        branch_logits = _compute_branch_logits(shift_logits(logits), branches)
        _add_branch_logits(logits, branch_logits, level_weights, *branches)
    return softmax(logits)


def _compute_branch_logits(logits: FloatArray, branches: Branches) -> FloatArray:
    sums = _sum_by_branch(np.exp(logits), branches.class_parents, branches.parents)
    return np.log(sums, out=sums)


@jit_function()
def _sum_by_branch(
    values: FloatArray, class_parents: IndexArray, parents: IndexArray
) -> FloatArray:
    """Return the sum over each branch's classes, shape (n_samples, n_branches)."""
    sums = np.zeros((len(values), len(parents)), np.float32)
    for row in range(len(values) if len(parents) else 0):
        for column in range(len(class_parents)):
            sums[row, np.uintp(class_parents[column])] += values[row, column]
        for branch in range(len(parents) - 1, -1, -1):
            if parents[branch] >= 0:
                sums[row, np.uintp(parents[branch])] += sums[row, np.uintp(branch)]
    return sums


@jit_function()
def _add_branch_logits(
    logits: FloatArray,
    branch_logits: FloatArray,
    level_weights: FloatArray,
    class_parents: IndexArray,
    parents: IndexArray,
    heights: IndexArray,
) -> None:
    class_weight = level_weights[0]
    for row in range(len(logits)):
        for branch in range(len(parents)):
            parent, weight = parents[branch], level_weights[np.uintp(heights[branch])]
            inherited = branch_logits[row, np.uintp(parent)] if parent >= 0 else np.float32(0)
            branch_logits[row, branch] = weight * branch_logits[row, branch] + inherited
        for column in range(len(class_parents)):
            inherited = branch_logits[row, np.uintp(class_parents[column])]
            logits[row, column] = class_weight * logits[row, column] + inherited


def rank_classes(
    probabilities: FloatArray, calibrator: PlattCalibrator, class_priors: FloatArray
) -> RankedClasses:
    """Calibrate each row's highest probability in place, preserving the order of the classes.

    `probabilities` has shape (n_samples, n_classes), and `class_priors` (n_classes,).
    """
    top_classes, _ = select_top_k(probabilities, min(_SUGGESTION_COUNT, probabilities.shape[1]))
    results = _calibrate_rows(probabilities, top_classes, class_priors, *calibrator)
    return RankedClasses(probabilities, top_classes, *results)


@jit_function(fastmath={"reassoc"})
def _calibrate_rows(
    probabilities: FloatArray,
    top_classes: IndexArray,
    class_priors: FloatArray,
    slope: float,
    intercept: float,
    upper_bound: float,
) -> tuple[FloatArray, FloatArray, BoolArray]:
    row_count, class_count = probabilities.shape
    top, confidence = np.ones(top_classes.shape, np.float32), np.ones(row_count, np.float32)
    is_informative = np.zeros(row_count, np.bool_)
    uniform_mass = np.float32((1 - upper_bound) / class_count)
    for row in range(row_count if class_count > 1 else 0):
        y_prob, top_class = probabilities[row], top_classes[row, 0]
        first = min(max(np.float64(y_prob[top_class]), EPSILON), 1 - EPSILON)
        odds, prior = first / (1 - first), class_priors[top_class]
        is_informative[row] = 0 < _MIN_ODDS_RATIO * prior < odds * (1 - prior)
        y_prob[top_class] = 0
        remainder = np.float32(1e-30)
        for column in range(class_count):
            remainder += y_prob[column]
        second = y_prob[top_classes[row, 1]] / remainder
        first = max(1 / (1 + odds**-slope * np.exp(-intercept)), second / (1 + second) + EPSILON)
        scale = np.float32(upper_bound * (1 - first) / remainder)
        for column in range(class_count):
            y_prob[column] = y_prob[column] * scale + uniform_mass
        y_prob[top_class] += upper_bound * first
        for rank in range(top_classes.shape[1]):
            top[row, rank] = y_prob[top_classes[row, rank]]
        confidence[row] = top[row, 0] - top[row, 1]
    return top, confidence, is_informative


@jit_function()
def select_top_branches(
    probabilities: FloatArray, range_starts: IndexArray
) -> tuple[IndexArray, FloatArray]:
    """Return the first class of the most probable branch at each depth, and its probability.

    `range_starts` is that of a `LabelSpace`. Both results have shape (n_samples, n_depths).
    """
    (row_count, class_count), depth_count = probabilities.shape, len(range_starts)
    first_classes = np.zeros((row_count, depth_count), np.intp)
    top_probabilities = np.zeros((row_count, depth_count), np.float32)
    cumulative = np.zeros(class_count + 1)
    starts = np.empty((depth_count, class_count + 1), np.intp)
    branch_counts = np.zeros(depth_count, np.intp)
    for depth in range(depth_count):
        for column in range(class_count):
            if range_starts[depth, column] == column:
                starts[depth, branch_counts[depth]] = column
                branch_counts[depth] += 1
        starts[depth, branch_counts[depth]] = class_count
    for row in range(row_count):
        total = 0.0
        for column in range(class_count):
            total += probabilities[row, column]
            cumulative[column + 1] = total
        for depth in range(depth_count):
            max_mass, top_branch = -1.0, 0
            for branch in range(branch_counts[depth]):
                mass = cumulative[starts[depth, branch + 1]] - cumulative[starts[depth, branch]]
                if mass > max_mass:
                    max_mass, top_branch = mass, branch
            first_classes[row, depth] = starts[depth, top_branch]
            top_probabilities[row, depth] = min(max_mass, 1.0)
    return first_classes, top_probabilities
