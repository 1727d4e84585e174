"""Compiled softmax and top-k selection on float32 scores."""

import numpy as np
from numpy.typing import NDArray

from classifier._numba import jit_function

_MIN_LOGIT = np.float32(-40)
"""Lower logits would give subnormal probabilities, which slow all later arithmetic."""
_SELECTED = np.iinfo(np.int64).min


def softmax(logits: NDArray[np.float32]) -> NDArray[np.float32]:
    """Replace each row of `logits`, shape (n_samples, n_classes), by its softmax and return it."""
    return _normalize_rows(np.exp(shift_logits(logits), out=logits))


@jit_function(fastmath=True)
def softmax_row(logits: NDArray[np.float32]) -> None:
    """Apply `softmax` in place to one row, inside a kernel, where NumPy's exp is unavailable."""
    maximum, total = _compute_maximum(logits), np.float32(0)
    for index in range(len(logits)):
        logits[index] = approximate_exp(logits[index] - maximum)
        total += logits[index]
    for index in range(len(logits)):
        logits[index] /= total


@jit_function(fastmath=True)
def approximate_exp(x: float) -> np.float32:
    """Return exp(max(x, -40)) for x <= 0, to five digits, by operations that vectorize."""
    one = np.float32(1)
    reduced = max(np.float32(x), _MIN_LOGIT) * np.float32(1 / 64)
    result = one
    for order in (7, 6, 5, 4, 3, 2, 1):
        result = one + result * reduced * (one / np.float32(order))
    for _ in range(6):
        result *= result
    return result


@jit_function(fastmath=True)
def shift_logits(logits: NDArray[np.float32]) -> NDArray[np.float32]:
    """Subtract each row's maximum in place, clip at -40, and return `logits`."""
    for row in range(len(logits)):
        maximum = _compute_maximum(logits[row])
        for column in range(logits.shape[1]):
            logits[row, column] = max(logits[row, column] - maximum, _MIN_LOGIT)
    return logits


@jit_function(fastmath=True)
def _compute_maximum(values: NDArray[np.float32]) -> np.float32:
    maximum = values[0]
    for index in range(len(values)):
        maximum = max(maximum, values[index])
    return maximum


@jit_function(fastmath=True)
def _normalize_rows(weights: NDArray[np.float32]) -> NDArray[np.float32]:
    for row in range(len(weights)):
        total = np.float32(0)
        for column in range(weights.shape[1]):
            total += weights[row, column]
        for column in range(weights.shape[1]):
            weights[row, column] /= total
    return weights


@jit_function()
def select_top_k(
    scores: NDArray[np.float32], k: int
) -> tuple[NDArray[np.intp], NDArray[np.float32]]:
    """Return the columns and values of the `k` highest scores of each row, in descending order.

    `scores` is C-contiguous, shape (n_samples, n_classes) with n_classes >= k. Both results have
    shape (n_samples, k). A tie goes to the lower column.
    """
    columns = np.empty((len(scores), k), np.intp)
    values = np.empty((len(scores), k), np.float32)
    # Floats sort as their bits do, once those of negative ones are inverted. With the column in the
    # low half of a key, one integer maximum finds both score and column, and it vectorizes.
    bits, keys = scores.view(np.int32), np.empty(scores.shape[1], np.int64)
    for row in range(len(scores)):
        for column in range(len(keys)):
            signed = np.int64(bits[row, column])
            keys[column] = (signed ^ (signed >> 31 & 0x7FFFFFFF)) << 32 | len(keys) - column
        for rank in range(k):
            maximum = _SELECTED
            for column in range(len(keys)):
                maximum = max(maximum, keys[column])
            column = len(keys) - (maximum & 0xFFFFFFFF)
            columns[row, rank], values[row, rank] = column, scores[row, column]
            keys[column] = _SELECTED
    return columns, values
