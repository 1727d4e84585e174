"""ROBPCA (Hubert, Rousseeuw and Vanden Branden, 2005), with the defaults of R's rrcov.

It rests on the minimum covariance determinant (MCD) estimator (Rousseeuw and Van Driessen, 1999).
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import chdtr, chdtri, ndtri

from classifier.banks.config import MAX_COMPONENTS
from classifier.banks.preprocessing import FloatArray, IntArray, validate_points

_DIRECTION_COUNT = 250
_EPSILON = 1e-12
_MAD_TO_STD = 1.4826
_INLIER_QUANTILE = 0.975
_START_COUNT, _FINALIST_COUNT, _MAX_SAMPLE_SIZE = 250, 10, 1500
# Small-sample corrections (Pison, Van Aelst and Willems, 2002). For subsets of 50% and of 87.5%,
# the relative bias is a / p^b at 2p² rows and at 3p² rows; each pair is (a, b).
_RAW_BIAS = (((1.4276, 1.2626), (1.0614, 1.2891)), ((0.4552, 1.1119), (0.2942, 1.0965)))
_REWEIGHTED_BIAS = (((1.0284, 1.6766), (0.2680, 1.3597)), ((0.5445, 1.2599), (0.3438, 1.2516)))


@dataclass(frozen=True)
class RobustSubspace:
    center: FloatArray
    basis: FloatArray  # (n_variables, n_components)
    core_rows: IntArray  # The h least outlying rows.
    core_eigenvalues: FloatArray  # Every eigenvalue of their covariance.


@dataclass(frozen=True)
class RobustPCA:
    center: FloatArray
    loadings: FloatArray  # (n_variables, n_components)
    eigenvalues: FloatArray
    h: int
    core_eigenvalues: FloatArray
    scores: FloatArray  # (n_points, n_components)
    score_distances: FloatArray
    orthogonal_distances: FloatArray
    is_outlier: NDArray[np.bool_]

    @property
    def explained_variance_ratio(self) -> float:
        """The components' fraction of the variance of the `h` least outlying rows."""
        retained = self.core_eigenvalues[: len(self.eigenvalues)]
        return float(retained.sum() / self.core_eigenvalues.sum())


def robpca(points: ArrayLike, components: int = 3, *, random_state: int = 0) -> RobustPCA:
    """Fit principal components that resist outliers in up to a quarter of the rows.

    `points` has shape (n_points, n_variables); as in R, the result depends on the row order. There
    are fewer than `components` components if the least outlying rows span fewer dimensions.
    """
    array = validate_points(points)
    subspace = fit_robust_subspace(array, components)
    projected = (array - subspace.center) @ subspace.basis
    center, covariance = _fit_mcd(projected, subspace.core_rows, random_state)
    eigenvalues, rotation = _decompose_covariance(covariance)
    center, loadings = subspace.center + subspace.basis @ center, subspace.basis @ rotation
    loadings *= np.sign(loadings[np.abs(loadings).argmax(axis=0), range(len(eigenvalues))])
    scores = (array - center) @ loadings
    score_distances = np.sqrt((scores**2 / np.maximum(eigenvalues, _EPSILON)).sum(axis=1))
    orthogonal_distances = _compute_orthogonal_distances(array, center, loadings)
    location = np.median(orthogonal_distances ** (2 / 3))
    scale = _MAD_TO_STD * np.median(np.abs(orthogonal_distances ** (2 / 3) - location))
    is_outlier = score_distances > np.sqrt(
        _compute_chi2_quantile(_INLIER_QUANTILE, len(eigenvalues))
    )
    is_outlier |= orthogonal_distances > _compute_orthogonal_cutoff(float(location), float(scale))
    return RobustPCA(
        center=center,
        loadings=loadings,
        eigenvalues=eigenvalues,
        h=len(subspace.core_rows),
        core_eigenvalues=subspace.core_eigenvalues,
        scores=scores,
        score_distances=score_distances,
        orthogonal_distances=orthogonal_distances,
        is_outlier=is_outlier,
    )


def fit_robust_subspace(points: FloatArray, components: int) -> RobustSubspace:
    """Run ROBPCA's first stage, which alone determines the distances between scores."""
    if not 1 <= components <= MAX_COMPONENTS:
        raise ValueError(f"components must be from 1 to {MAX_COMPONENTS}, got {components}.")
    n = len(points)
    half = (n + min(MAX_COMPONENTS, points.shape[1]) + 1) // 2
    h = min(int(2 * half - n + 1.5 * (n - half)), n)
    core_rows = np.argsort(_compute_outlyingness(points, h), kind="stable")[:h]
    center, eigenvalues, eigenvectors = _fit_pca(points[core_rows])
    components = min(components, int((eigenvalues > _EPSILON * max(eigenvalues[0], 1e-12)).sum()))
    if not components:
        raise ValueError("Three quarters of the rows or more are identical.")
    distances = _compute_orthogonal_distances(points, center, eigenvectors[:, :components])
    cutoff = _compute_orthogonal_cutoff(*_fit_univariate_mcd(distances ** (2 / 3), h))
    center, _, eigenvectors = _fit_pca(points[distances <= cutoff])
    return RobustSubspace(center, eigenvectors[:, :components], core_rows, eigenvalues)


def _compute_outlyingness(points: FloatArray, h: int) -> FloatArray:
    """Return each row's Stahel-Donoho outlyingness, over directions through pairs of rows."""
    outlyingness = np.zeros(len(points))
    for first, second in _generate_row_pairs(len(points)):
        direction = points[first] - points[second]
        if (length := np.linalg.norm(direction)) > _EPSILON:
            projections = points @ (direction / length)
            location, scale = _fit_univariate_mcd(projections, h)
            deviations = np.abs(projections - location) / max(scale, _EPSILON)
            np.maximum(outlyingness, deviations, out=outlyingness)
    return outlyingness


def _generate_row_pairs(n: int) -> Iterator[tuple[int, int]]:
    if n * (n - 1) // 2 <= _DIRECTION_COUNT:
        yield from combinations(range(n), 2)
        return
    rows = _generate_row_indices(n)
    for _ in range(_DIRECTION_COUNT):
        first = next(rows)
        yield first, next(row for row in rows if row != first)


def _generate_row_indices(n: int) -> Iterator[int]:
    """Yield rrcov's fixed sequence, from a linear congruential generator."""
    state = 0
    while True:
        state = (5761 * state + 999) % 65536
        yield n * state // 65536


def _fit_pca(points: FloatArray) -> tuple[FloatArray, FloatArray, FloatArray]:
    return points.mean(axis=0), *_decompose_covariance(np.atleast_2d(np.cov(points.T)))


def _decompose_covariance(covariance: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the eigenvalues in descending order, and the eigenvectors as columns."""
    eigenvalues, eigenvectors = np.linalg.eigh(covariance)
    return np.maximum(eigenvalues[::-1], 0), eigenvectors[:, ::-1]


def _compute_orthogonal_distances(
    points: FloatArray, center: FloatArray, basis: FloatArray
) -> FloatArray:
    centered = points - center
    distances = np.linalg.norm(centered - centered @ basis @ basis.T, axis=1)
    return np.where(distances > 1e-9 * np.linalg.norm(centered, axis=1), distances, 0)


def _compute_orthogonal_cutoff(location: float, scale: float) -> float:
    """Orthogonal distances to the power 2/3 are approximately normal (Wilson and Hilferty)."""
    return float((location + scale * ndtri(_INLIER_QUANTILE)) ** 1.5)


def _compute_chi2_quantile(probability: float, degrees_of_freedom: int) -> float:
    return float(chdtri(degrees_of_freedom, 1 - probability))


def _fit_univariate_mcd(values: FloatArray, h: int) -> tuple[float, float]:
    """Return the reweighted location and scale of `values`, from the tightest window of `h`."""
    ordered, n = np.sort(values), len(values)
    median = ordered[n // 2]
    ordered -= median
    sums, square_sums = (_sum_windows(terms, h) for terms in (ordered, ordered**2))
    scatter = square_sums - sums**2 / h
    best_windows = np.flatnonzero(scatter == scatter.min())
    residuals = (ordered - sums[best_windows[(len(best_windows) - 1) // 2]] / h) ** 2
    variance = np.partition(residuals, h - 1)[h - 1] / _compute_chi2_quantile(h / n, 1)
    cutoff = variance * _compute_chi2_quantile(_INLIER_QUANTILE, 1)
    inliers = ordered[residuals <= cutoff] if h < n else ordered
    return float(median + inliers.mean()), float(inliers.std(ddof=1))


def _sum_windows(values: FloatArray, h: int) -> FloatArray:
    """Sum outwards from the middle, so that an outlier adds no rounding error to other windows."""
    last_start = len(values) - h
    lower_sums = np.append(np.cumsum(values[:last_start][::-1])[::-1], 0)
    return lower_sums + values[last_start:h].sum() + np.append(0, np.cumsum(values[h:]))


def _fit_mcd(
    points: FloatArray, initial_rows: IntArray, seed: int
) -> tuple[FloatArray, FloatArray]:
    """Return the reweighted MCD location, shape (p,), and covariance, shape (p, p).

    `points` has shape (n, p). `initial_rows` is one starting subset, and its length is h.
    """
    (n, p), h = points.shape, len(initial_rows)
    rng = np.random.default_rng(seed)
    sample = points[rng.permutation(n)[:_MAX_SAMPLE_SIZE]]
    fits = _compute_moments(sample[rng.integers(len(sample), size=(_START_COUNT, p + 1))])
    for _ in range(3):
        fits = _apply_c_step(sample, *fits, h * len(sample) // n)
    finalists = np.argsort(np.linalg.det(fits[1]), kind="stable")[:_FINALIST_COUNT]
    centers, covariances = (
        np.concatenate([initial, random_starts[finalists]])
        for initial, random_starts in zip(
            _compute_moments(points[initial_rows][None]), fits, strict=True
        )
    )
    for _ in range(100):
        previous_determinants = np.linalg.det(covariances)
        centers, covariances = _apply_c_step(points, centers, covariances, h)
        if np.allclose(previous_determinants, np.linalg.det(covariances), rtol=1e-12, atol=0):
            break
    best = [np.linalg.det(covariances).argmin()]
    raw_covariance = (
        covariances[best]
        * _compute_consistency_factor(h / n, p)
        * _compute_small_sample_factor(_RAW_BIAS, n, p, h)
    )
    distances = _compute_squared_mahalanobis(points, centers[best], raw_covariance)[0]
    is_inlier = distances <= _compute_chi2_quantile(_INLIER_QUANTILE, p)
    [center], [covariance] = _compute_moments(points[is_inlier][None])
    return center, (
        covariance
        * _compute_consistency_factor(_INLIER_QUANTILE, p)
        * _compute_small_sample_factor(_REWEIGHTED_BIAS, n, p, h)
    )


def _compute_moments(subsets: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the mean and covariance of each subset; `subsets` has shape (n_subsets, size, p)."""
    size = subsets.shape[1]
    centers = np.ones(size) @ subsets / size
    centered = subsets - centers[:, None]
    return centers, centered.transpose(0, 2, 1) @ centered / (size - 1)


def _compute_squared_mahalanobis(
    points: FloatArray, centers: FloatArray, covariances: FloatArray
) -> FloatArray:
    centered = points.T - centers[:, :, None]
    precisions = np.linalg.pinv(covariances, hermitian=True)
    return np.einsum("spn,spn->sn", precisions @ centered, centered)


def _apply_c_step(
    points: FloatArray, centers: FloatArray, covariances: FloatArray, h: int
) -> tuple[FloatArray, FloatArray]:
    """Refit each estimate on its `h` nearest points: the concentration step."""
    distances = _compute_squared_mahalanobis(points, centers, covariances)
    nearest = np.argpartition(distances, h - 1, axis=1)[:, :h]
    return _compute_moments(points.take(nearest, axis=0))


def _compute_consistency_factor(fraction: float, p: int) -> float:
    """Return the ratio of a normal sample's covariance to that of its innermost `fraction`."""
    return float(fraction / chdtr(p + 2, _compute_chi2_quantile(fraction, p)))


def _compute_small_sample_factor(coefficients: ArrayLike, n: int, p: int, h: int) -> float:
    p = max(p, 3)  # The curves were fitted for three or more dimensions.
    a, b = np.transpose(coefficients)
    bias_at_2p2, bias_at_3p2 = a / p**b
    exponent = np.log(max(n / (2 * p**2), 1)) / np.log(3 / 2)
    biases = bias_at_2p2 * (bias_at_3p2 / bias_at_2p2) ** exponent
    return float(1 / (1 - np.interp(h / n, [0.5, 0.875, 1], [*biases, 0])))
