"""Classifiers on text embeddings: nearest centroids, and a multilayer perceptron (MLP).

Unlike a linear model, the MLP can learn that one code covers several dissimilar activities.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import sparse

from classifier.probabilities import softmax_row
from classifier.text._numba import Array, kernel, ordered_kernel
from classifier.text.linear import TrainingTargets

_COSINE_SCALE = 10  # Brings cosine similarities to the scale of the other logits.
# On so small a scale, stacking changes the "vacancy" weight only on strong evidence.
_UNUSED_CODE_SCALE, _MAX_LOG_CLASS_SIZE = 0.2, 4.0

_HIDDEN_UNIT_COUNT = 192
_INITIAL_WEIGHT_STD = 0.3
_LEARNING_RATES = 0.1, 0.004  # of the hidden and output layers
_RMSPROP_EPSILON = 0.04  # Large, so that a weight with small gradients takes small steps.
_RMSPROP_WINDOW = 100  # batches
_BATCH_SIZE, _EPOCH_COUNT, _MAX_SAMPLES_SEEN = 128, 8, 120_000


class EmbeddingHead(NamedTuple):
    """Maps an embedding, centered on `mean` and L2-normalized to x, to the logits

    x @ linear_weights + max(x @ hidden_weights, 0) @ output_weights
    """

    mean: Array
    linear_weights: Array
    hidden_weights: Array
    output_weights: Array

    @classmethod
    def create_empty(cls) -> EmbeddingHead:
        """Return the head of a model without word vectors."""
        return cls(np.zeros(0, np.float32), *np.zeros((3, 0, 0), np.float32))

    def to_kernel_arrays(self) -> tuple:
        return self.mean, *map(quantize_matrix, self[1:])


@dataclass(frozen=True)
class EmbeddingComponents:
    """The components of an `EmbeddingHead`, before they are stacked."""

    mean: Array
    projections: Mapping[str, Array]  # each of shape (n_dimensions, n_classes)
    hidden_weights: Array
    output_weights: Array

    def predict_logits(self, embeddings: Array) -> dict[str, Array]:
        """Return each component's logits (n_samples, n_classes). Overwrites `embeddings`."""
        centered = _center_embeddings(embeddings, self.mean)
        logits = {name: centered @ matrix for name, matrix in self.projections.items()}
        if len(self.output_weights):
            logits["network"] = np.maximum(centered @ self.hidden_weights, 0) @ self.output_weights
        return logits

    def to_head(self, weights: Mapping[str, float]) -> EmbeddingHead:
        """Return the sum of the components, each multiplied by its entry in `weights`."""
        projections = [weights.get(name, 0) * matrix for name, matrix in self.projections.items()]
        unit_count = len(self.output_weights) if "network" in weights else 0
        return EmbeddingHead(
            self.mean,
            np.sum(projections, axis=0),
            self.hidden_weights[:, :unit_count].copy(),
            weights.get("network", 0) * self.output_weights[:unit_count],
        )


def fit_embedding_components(
    embeddings: Array, targets: TrainingTargets, use_mlp: bool, rng: np.random.Generator
) -> EmbeddingComponents:
    """Fit the components on `embeddings` (n_samples, n_dimensions), which are overwritten.

    "firms" and "scheme" are cosine similarities to the centroid of a class's samples and of its
    phrases, and "network" is the MLP. A class with more firms is broader and its centroid less
    informative, which "breadth" lets stacking correct. "vacancy" does so separately for unused
    codes, because validation firms seldom have them and stacking would otherwise suppress them.
    """
    labels, groups = targets.labels, targets.prefix_groups
    class_count = groups.shape[1]
    mean = embeddings.sum(axis=0) / np.float32(len(embeddings) + 1)
    centered = _center_embeddings(embeddings, mean)
    whitening = _fit_whitening(centered, labels, class_count)
    whitened = centered @ whitening

    centroids = whitening @ _compute_centroids(whitened, labels, groups)
    log_sizes = np.log1p(targets.class_counts, dtype=np.float32)
    is_unused, mean_log_size = targets.class_counts == 0, log_sizes[labels].mean()
    projections = {
        "firms": centroids,
        "breadth": centroids * ~is_unused * (log_sizes - mean_log_size),
        "vacancy": (
            centroids * is_unused * _UNUSED_CODE_SCALE * min(mean_log_size, _MAX_LOG_CLASS_SIZE)
        ),
    }
    if (is_phrase := targets.is_phrase == 1).any():
        phrases = whitened[is_phrase] - whitened[is_phrase].mean(axis=0)
        projections["scheme"] = whitening @ _compute_centroids(phrases, labels[is_phrase], groups)

    if use_mlp:
        hidden_weights, output_weights = fit_mlp(whitened, targets, rng)
    else:
        hidden_weights = np.zeros((len(mean), 0), np.float32)
        output_weights = np.zeros((0, class_count), np.float32)
    return EmbeddingComponents(mean, projections, whitening @ hidden_weights, output_weights)


def _fit_whitening(embeddings: Array, labels: Array, class_count: int) -> Array:
    """Return a matrix that shrinks within-class variance, and keeps the mean norm at about 1."""
    sizes = np.maximum(np.bincount(labels, minlength=class_count), 1).astype(np.float32)
    class_means = _sum_by_label(embeddings, labels, class_count) / sizes[:, None]
    residuals = embeddings - class_means[labels]
    # The ridge term keeps the transform near the identity when there are few samples.
    scatter = residuals.T @ residuals + np.eye(embeddings.shape[1], dtype=np.float32) / 2
    variances, axes = np.linalg.eigh(scatter)
    whitening = axes / np.sqrt(variances / variances.mean() + 1)
    norms = np.linalg.norm(embeddings[:2000] @ whitening, axis=1)
    return whitening / norms[norms > 0].mean() if norms.any() else whitening


def _compute_centroids(embeddings: Array, labels: Array, prefix_groups: Array) -> Array:
    """Return class directions (n_dimensions, n_classes), shrunk towards their prefix groups'."""
    sums = _sum_by_label(embeddings, labels, prefix_groups.shape[1])
    directions = _normalize_rows(sums)
    group_sums = sum(
        (_sum_by_label(directions, level, len(directions))[level] for level in prefix_groups),
        start=directions,
    )
    return _COSINE_SCALE * _normalize_rows(sums + _normalize_rows(group_sums)).T


def _sum_by_label(vectors: Array, labels: Array, label_count: int) -> Array:
    indicators = (np.ones(len(labels), np.float32), (labels, np.arange(len(labels))))
    return sparse.csr_array(indicators, shape=(label_count, len(labels))) @ vectors


def _normalize_rows(vectors: Array) -> Array:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-9)


def fit_mlp(
    embeddings: Array, targets: TrainingTargets, rng: np.random.Generator
) -> tuple[Array, Array]:
    """Return the hidden and output weights, by RMSProp with a rate that decays linearly to 0."""
    shape = (embeddings.shape[1], _HIDDEN_UNIT_COUNT)
    hidden_weights = rng.normal(0, _INITIAL_WEIGHT_STD, shape).astype(np.float32)
    output_weights = np.zeros((_HIDDEN_UNIT_COUNT, targets.biases.shape[1]), np.float32)
    layers = hidden_weights, output_weights
    mean_squares = np.zeros_like(hidden_weights), np.zeros_like(output_weights)
    order = np.concatenate([rng.permutation(len(embeddings)) for _ in range(_EPOCH_COUNT)])
    order = order[:_MAX_SAMPLES_SEEN]
    batches = np.array_split(order, len(order) // _BATCH_SIZE + 1)
    for step, batch in enumerate(batches):
        hidden = np.maximum(embeddings[batch] @ hidden_weights, 0)
        errors = hidden @ output_weights
        errors += targets.biases[targets.is_phrase[batch]]
        _compute_output_errors(errors, targets.labels[batch], targets.sample_weights[batch])
        hidden_errors = errors @ output_weights.T * (hidden > 0)
        gradients = embeddings[batch].T @ hidden_errors, hidden.T @ errors
        decay, smoothing = 1 - step / len(batches), 1 / min(step + 1, _RMSPROP_WINDOW)
        for *arrays, rate in zip(layers, mean_squares, gradients, _LEARNING_RATES, strict=True):
            _apply_rmsprop(*map(np.ravel, arrays), rate * decay, smoothing)
    return hidden_weights, output_weights


@kernel
def _compute_output_errors(logits: Array, labels: Array, sample_weights: Array) -> None:
    """Replace `logits` by the gradient of the weighted log loss."""
    for row in range(len(logits)):
        softmax_row(logits[row])
        logits[row, labels[row]] -= 1
        for column in range(logits.shape[1]):
            logits[row, column] *= sample_weights[row]


@kernel
def _apply_rmsprop(
    weights: Array, mean_squares: Array, gradient: Array, learning_rate: float, smoothing: float
) -> None:
    for i in range(len(weights)):
        square = gradient[i] ** 2 + np.float32(1e-12)  # Subnormal numbers are very slow.
        mean_squares[i] += np.float32(smoothing) * (square - mean_squares[i])
        scale = np.sqrt(mean_squares[i]) + np.float32(_RMSPROP_EPSILON)
        weights[i] -= np.float32(learning_rate) * gradient[i] / scale


@kernel
def _center_embeddings(embeddings: Array, mean: Array) -> Array:
    """Center and L2-normalize in place. The zero row of a text with no known word stays zero."""
    for row in range(len(embeddings)):
        if normalize_vector(embeddings[row]):
            for axis in range(len(mean)):
                embeddings[row, axis] -= mean[axis]
            normalize_vector(embeddings[row])
    return embeddings


@kernel
def add_embedding_logits(logits: Array, embeddings: Array, head: tuple) -> None:
    """Add the output of `head`, from `EmbeddingHead.to_kernel_arrays`, to `logits`."""
    mean, linear_weights, hidden_weights, output_weights = head
    centered = _center_embeddings(embeddings, mean)
    add_product(logits, centered, linear_weights)
    hidden = np.zeros((len(centered), hidden_weights[0].shape[1]), np.float32)
    add_product(hidden, centered, hidden_weights)
    for row in range(len(hidden)):
        for unit in range(hidden.shape[1]):
            hidden[row, unit] = max(hidden[row, unit], np.float32(0))
    add_product(logits, hidden, output_weights)


def quantize_matrix(matrix: Array) -> tuple[Array, float]:
    """Return `matrix` as int16, zero-padded to a multiple of four rows, and its scale."""
    scale = float(np.abs(matrix).max(initial=1e-12)) / np.iinfo(np.int16).max
    quantized = np.zeros((len(matrix) + -len(matrix) % 4, matrix.shape[1]), np.int16)
    quantized[: len(matrix)] = np.rint(matrix / scale)
    return quantized, scale


@ordered_kernel
def add_product(out: Array, vectors: Array, matrix: tuple) -> None:
    """Compute `out += vectors @ matrix`, with `matrix` from `quantize_matrix`.

    Unlike BLAS, it rounds identically in a batch of any size. Reading the matrix dominates the
    cost, so it is quantized and two rows of `vectors` share each pass over it.
    """
    quantized, scale = matrix
    factors = np.zeros((len(vectors), len(quantized)), np.float32)
    for row in range(len(vectors)):
        for i in range(vectors.shape[1]):
            factors[row, i] = vectors[row, i] * np.float32(scale)
    for row in range(0, len(out), 2):
        next_row = min(row + 1, len(out) - 1)
        first, second, u, v = out[row], out[next_row], factors[row], factors[next_row]
        for i in range(0, len(quantized), 4):
            p, q = (u[i], u[i + 1], u[i + 2], u[i + 3]), (v[i], v[i + 1], v[i + 2], v[i + 3])
            if next_row == row:
                for j in range(len(first)):
                    first[j] = _add_dot4(first[j], p, _load_column4(quantized, i, j))
            else:
                for j in range(len(first)):
                    column = _load_column4(quantized, i, j)
                    first[j] = _add_dot4(first[j], p, column)
                    second[j] = _add_dot4(second[j], q, column)


@ordered_kernel
def _load_column4(matrix: Array, i: int, j: int) -> tuple:
    a, b, c, d = matrix[i, j], matrix[i + 1, j], matrix[i + 2, j], matrix[i + 3, j]
    return np.float32(a), np.float32(b), np.float32(c), np.float32(d)


@ordered_kernel
def _add_dot4(total: float, a: tuple, b: tuple) -> float:
    return total + a[0] * b[0] + a[1] * b[1] + a[2] * b[2] + a[3] * b[3]


@kernel
def normalize_vector(vector: Array) -> bool:
    """Scale `vector` to unit L2 norm in place. Return False, and leave it, if it is zero."""
    squared_norm = np.float32(0)
    for i in range(len(vector)):
        squared_norm += vector[i] * vector[i]
    if squared_norm == 0:
        return False
    for i in range(len(vector)):
        vector[i] /= np.sqrt(squared_norm)
    return True
