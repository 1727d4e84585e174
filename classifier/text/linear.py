"""The linear model: training by SGD, then pruned 8-bit scores per term for prediction.

A sample is a weighted sum of terms, and a term a weighted sum of features (a word of its n-grams).
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import sparse

from classifier.probabilities import approximate_exp, softmax_row
from classifier.text._numba import Array, kernel
from classifier.text.tokenizer import MAX_NGRAMS_PER_WORD, find_key, hash_ngrams
from classifier.text.vocabulary import select_most_frequent

_CHUNK_SIZE = 2048  # samples
_MAX_CACHED_TERMS, _MAX_FLUSH_INTERVAL = 20_000, 32
_MAX_PREFIX_LENGTH = 4

_MIN_SCORE = 0.05
_MIN_RELATIVE_SCORE = 0.25  # of a term's largest
_MAX_STORED_SCORES = 50_000_000  # three bytes each
_PRUNING_BLOCK_SIZE = 512  # terms
_MIN_DENSITY = 1 / 10  # The scores of a term are also held dense from this fraction of classes.
_MAX_DENSE_BYTES = 24_000_000

RowLoader = Callable[[Array], tuple[Array, Array, Array]]
"""Returns the offsets, indices and values of `SparseRows` for some sample indices."""


@dataclass(frozen=True)
class TrainingTargets:
    """The labels and weights of the samples, independent of their features."""

    labels: Array
    sample_weights: Array
    is_phrase: Array  # 0 or 1, the row of `biases`
    biases: Array  # shape (2, n_classes); fixed, so that the weights need not encode the priors
    class_counts: Array  # of firms
    prefix_groups: Array  # from `group_by_prefix`


def group_by_prefix(codes: Sequence[str]) -> Array:
    """Return the index of each code's prefix at each length, shape (n_levels, n_classes)."""
    stripped = [re.sub(r"\W", "", code) for code in codes]
    lengths = range(1, min(max(map(len, stripped)), _MAX_PREFIX_LENGTH + 1))
    levels = [np.unique([code[:n] for code in stripped], return_inverse=True)[1] for n in lengths]
    return np.array([level for level in levels if level.any()], np.uint32).reshape(-1, len(codes))


def fit_sgd(
    load_rows: RowLoader,
    targets: TrainingTargets,
    term_feature_matrix: sparse.csr_array,
    document_frequencies: Array,
    *,
    learning_rate: float,
    epoch_count: int,
    prefix_sharing: float,
    one_versus_all: bool,
    rng: np.random.Generator,
    margin: float = 0.0,
) -> Array:
    """Return the weights, shape (n_features, n_classes). `learning_rate` decays linearly to 0.

    Each step also updates the other codes, by `prefix_sharing` for each prefix in common. The true
    class's logit is lowered by `margin` first, so it must lead by that much more. A frequent word
    caches its scores and its updates, and flushes them to its features every few occurrences.
    """
    sample_count, class_count = len(targets.labels), targets.biases.shape[1]
    intervals = np.minimum(document_frequencies * sample_count // 2, _MAX_FLUSH_INTERVAL)
    intervals = intervals.astype(np.int64)
    cached_terms = np.flatnonzero(intervals >= 2)[:_MAX_CACHED_TERMS]
    slots = np.full(len(intervals), -1)
    slots[cached_terms] = np.arange(len(cached_terms))
    matrix = term_feature_matrix
    weights = np.zeros((matrix.shape[1], class_count), np.float32)
    features = (matrix.indptr.astype(np.int64), matrix.indices.astype(np.int64), matrix.data)
    cached_scores, pending = np.zeros((2, len(cached_terms), class_count), np.float32)
    squared_norms = matrix.power(2).sum(axis=1).astype(np.float32)
    cache = (slots, intervals, intervals.copy(), squared_norms, cached_scores, pending)
    biases, groups = targets.biases, targets.prefix_groups
    if one_versus_all:
        biases = biases - np.logaddexp.reduce(biases, axis=1, keepdims=True)
    learning_rate /= 1 + prefix_sharing * len(groups)
    loss = (biases, groups, np.float32(prefix_sharing), one_versus_all, np.float32(margin))
    for epoch in range(epoch_count):
        order = rng.permutation(sample_count)
        for start in range(0, sample_count, _CHUNK_SIZE):
            chunk = order[start : start + _CHUNK_SIZE]
            steps = epoch * sample_count + start + np.arange(len(chunk))
            progress = steps / (epoch_count * sample_count)
            rates = learning_rate * (1 - progress) * targets.sample_weights[chunk]
            samples = (targets.labels[chunk], targets.is_phrase[chunk], rates.astype(np.float32))
            _run_sgd_steps(load_rows(chunk), samples, loss, weights, features, cache)
    for slot, term in enumerate(cached_terms):
        _flush_term(term, slot, weights, features, cached_scores, pending)
    return weights


@kernel
def _run_sgd_steps(
    rows: tuple, samples: tuple, loss: tuple, weights: Array, features: tuple, cache: tuple
) -> None:
    offsets, terms, values = rows
    labels, is_phrase, rates = samples
    starts, indices, factors = features
    slots, intervals, countdowns, squared_norms, cached_scores, pending = cache
    scores = np.empty((1, weights.shape[1]), np.float32)
    group_sums = np.empty(loss[1].shape, np.float32)
    for row in range(len(labels)):
        zero = row * 0  # Not a literal, for which numba would compile `_add_row` again.
        scores[zero] = 0
        _add_row(scores, zero, np.float32(1), loss[0], is_phrase[row])
        for entry in range(offsets[row], offsets[row + 1]):
            term = terms[entry]
            if term >= 0 and slots[term] >= 0:
                _add_row(scores, zero, values[entry], cached_scores, slots[term])
            elif term >= 0:
                for i in range(starts[term], starts[term + 1]):
                    _add_row(scores, zero, values[entry] * factors[i], weights, indices[i])
        if not _compute_gradient(scores[zero], labels[row], loss, group_sums):
            continue
        for entry in range(offsets[row], offsets[row + 1]):
            term, step = terms[entry], -rates[row] * values[entry]
            if term >= 0 and slots[term] >= 0:
                _add_row(cached_scores, slots[term], step * squared_norms[term], scores, zero)
                _add_row(pending, slots[term], step, scores, zero)
                countdowns[term] -= 1
                if not countdowns[term]:
                    countdowns[term] = intervals[term]
                    _flush_term(term, slots[term], weights, features, cached_scores, pending)
            elif term >= 0:
                for i in range(starts[term], starts[term + 1]):
                    _add_row(weights, indices[i], step * factors[i], scores, zero)


@kernel
def _compute_gradient(scores: Array, label: int, loss: tuple, group_sums: Array) -> bool:
    """Replace the logits in `scores` by the loss gradient. Return False if it is negligible."""
    _, groups, prefix_sharing, one_versus_all, margin = loss
    scores[label] -= margin
    if one_versus_all:
        for column in range(len(scores)):
            exponential = approximate_exp(-abs(scores[column]))
            scores[column] = (exponential if scores[column] < 0 else 1) / (1 + exponential)
    else:
        softmax_row(scores)
        if scores[label] > 0.999:
            return False
    scores[label] -= 1
    if prefix_sharing:
        group_sums[:] = 0
        for column in range(len(scores)):
            for level in range(len(groups)):
                group_sums[level, groups[level, column]] += scores[column]
        for level in range(len(groups)):
            for column in range(len(scores)):
                scores[column] += prefix_sharing * group_sums[level, groups[level, column]]
    return True


@kernel
def _flush_term(
    term: int, slot: int, weights: Array, features: tuple, cached_scores: Array, pending: Array
) -> None:
    """Apply a cached term's pending update to its features, and recompute its cached scores."""
    starts, indices, factors = features
    cached_scores[slot] = 0
    for i in range(starts[term], starts[term + 1]):
        _add_row(weights, indices[i], factors[i], pending, slot)
        _add_row(cached_scores, slot, factors[i], weights, indices[i])
    pending[slot] = 0


@kernel
def _add_row(target: Array, row: int, factor: float, source: Array, source_row: int) -> None:
    for column in range(target.shape[1]):
        target[row, column] += factor * source[source_row, column]


class TermScores(NamedTuple):
    """A CSR matrix of shape (vocabulary size, n_classes). A word's row includes its n-grams."""

    offsets: Array
    columns: Array
    quantized: Array  # int8
    scales: Array  # A score is its quantized value times its row's scale.

    def to_kernel_arrays(self, class_count: int, max_dense_bytes: int = _MAX_DENSE_BYTES) -> tuple:
        """Return the fields and a dense copy of the longest rows, which are faster to sum."""
        lengths = np.diff(self.offsets)
        min_length = max(int(class_count * _MIN_DENSITY), 1)
        dense_rows = select_most_frequent(lengths, min_length, max_dense_bytes // class_count)
        slots = np.full(len(lengths), -1, np.int32)
        slots[dense_rows] = np.arange(len(dense_rows))
        dense = np.zeros((len(dense_rows), class_count + -class_count % 64), np.int8)
        _densify_rows(dense, dense_rows, self.offsets, self.columns, self.quantized)
        return *self, slots, dense


def compress_weights(
    weights: Array,
    term_feature_matrix: sparse.csr_array,
    keep_threshold: float,
    min_score: float = _MIN_SCORE,
) -> TermScores:
    """Return `term_feature_matrix @ weights`, pruned and quantized.

    A score is kept if its magnitude reaches `min_score`, and also `keep_threshold` or a quarter of
    its term's largest. `min_score` is raised until the result fits the size limit.
    """
    blocks, score_count = [], 0
    for start in range(0, term_feature_matrix.shape[0], _PRUNING_BLOCK_SIZE):
        scores = term_feature_matrix[start : start + _PRUNING_BLOCK_SIZE] @ weights
        blocks.append(_prune_scores(scores, keep_threshold, min_score))
        score_count += len(blocks[-1][1])
        if score_count > _MAX_STORED_SCORES:
            return compress_weights(weights, term_feature_matrix, keep_threshold, 3 * min_score)
    blocks = blocks or [_prune_scores(weights, keep_threshold, min_score)]
    lengths, columns, quantized, scales = map(np.concatenate, zip(*blocks, strict=True))
    return TermScores(np.append(0, lengths.cumsum()), columns, quantized, scales)


@kernel
def _prune_scores(
    scores: Array, keep_threshold: float, min_score: float
) -> tuple[Array, Array, Array, Array]:
    lengths, scales = np.empty(len(scores), np.int64), np.empty(len(scores), np.float32)
    columns, quantized = np.empty(scores.size + 1, np.uint16), np.empty(scores.size + 1, np.int8)
    size = 0
    for row in range(len(scores)):
        start, maximum = size, np.float32(min_score)
        for column in range(scores.shape[1]):
            maximum = max(maximum, abs(scores[row, column]))
        threshold = max(min_score, min(keep_threshold, _MIN_RELATIVE_SCORE * maximum))
        for column in range(scores.shape[1]):
            columns[size] = column
            size += abs(scores[row, column]) >= threshold
        lengths[row], scales[row] = size - start, maximum / 127
        for i in range(start, size):
            quantized[i] = np.rint(scores[row, columns[i]] / scales[row])
    return lengths, columns[:size].copy(), quantized[:size].copy(), scales


@kernel
def _densify_rows(out: Array, rows: Array, offsets: Array, columns: Array, values: Array) -> None:
    for slot in range(len(rows)):
        for i in range(offsets[rows[slot]], offsets[rows[slot] + 1]):
            out[slot, columns[i]] = values[i]


@kernel
def compute_linear_logits(
    out: Array, data: Array, rows: tuple, term_scores: tuple, ngram_table: Array, ngram_offset: int
) -> None:
    """Write the logits of `rows`, the fields of a `SparseRows`, to `out` (n_samples, n_classes).

    `term_scores` is from `TermScores.to_kernel_arrays`. An out-of-vocabulary word is scored by the
    n-grams of its bytes in `data`.
    """
    offsets, indices, values, spans = rows
    score_offsets, columns, quantized, scales, slots, dense = term_scores
    sums = np.empty(dense.shape[1], np.float32)
    terms = np.empty(MAX_NGRAMS_PER_WORD, np.int64)
    for row in range(len(out)):
        sums[:] = 0
        for entry in range(offsets[row], offsets[row + 1]):
            terms[0], term_count, value = indices[entry], 1, values[entry]
            if indices[entry] < 0:
                ngram_count = hash_ngrams(data, spans[entry, 0], spans[entry, 1], terms)
                term_count = 0
                value /= np.sqrt(np.float32(max(ngram_count, 1)))
                for ngram in range(ngram_count):
                    index = find_key(ngram_table, terms[ngram])
                    terms[term_count] = ngram_offset + index
                    term_count += index >= 0
            for position in range(term_count):
                term = terms[position]
                factor, slot = value * scales[term], slots[term]
                if slot >= 0:
                    for column in range(len(sums)):
                        sums[column] += factor * np.float32(dense[slot, column])
                    continue
                for i in range(np.uint64(score_offsets[term]), np.uint64(score_offsets[term + 1])):
                    sums[columns[i]] += factor * np.float32(quantized[i])
        for column in range(out.shape[1]):
            out[row, column] = sums[column]
