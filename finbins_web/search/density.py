"""Densities of pairs of figures, from which no single firm's value can be recovered.

Values are rounded to cells of half a power of ten. A block of cells counts only if it has
`MIN_FIRMS_PER_BLOCK` firms, and its count is rounded. Everything that is drawn, axis ranges
included, is computed from those blocks alone, so an outlier leaves no trace.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

MIN_FIRMS_PER_BLOCK = 10
CELLS_PER_DECADE = 2
REGION_PROBABILITY = 0.75
_COUNT_STEP = 5  # Rounding keeps the difference between two panels from isolating a firm.
_BLOCK_WIDTHS = (1, 2, 4)  # In cells. Firms in too small a block move on to the next width.
_SMOOTHING_KERNEL = np.array([1, 4, 1]) / 6
_PADDING_CELLS = 2


@dataclass(frozen=True)
class DensityGrid:
    """A density at cell positions `x` and `y`, with `values` of shape (len(y), len(x)).

    It is scaled so that the cells of 1 or more are the densest that hold `REGION_PROBABILITY`.
    """

    x: NDArray[np.int64]
    y: NDArray[np.int64]
    values: NDArray[np.float64]


def choose_unit(values: NDArray[np.float64]) -> float:
    """Return the power of ten below which the scale for `values` is linear.

    It is that of the 5th percentile of the non-zero magnitudes, but never that of an extreme firm.
    """
    magnitudes = np.sort(np.abs(values[values != 0]))
    if len(magnitudes) < 2 * MIN_FIRMS_PER_BLOCK:
        return 1.0
    rank = max(len(magnitudes) // 20, MIN_FIRMS_PER_BLOCK - 1)
    return float(10 ** np.floor(np.log10(magnitudes[rank])))


def to_positions(values: ArrayLike, unit: float) -> NDArray[np.float64]:
    """Return `values` in cells, on a scale that is logarithmic on both sides of zero."""
    return np.sign(values) * np.log10(1 + np.abs(values) / unit) * CELLS_PER_DECADE


def estimate_density(positions: NDArray[np.float64]) -> DensityGrid | None:
    """Return the density of `positions`, shape (n_firms, 2), or None if no block counts."""
    cells = np.rint(positions).astype(np.int64)
    blocks = []
    for width in _BLOCK_WIDTHS:
        # A block's first cell on each axis. Zero, which includes gaps, is never pooled with others.
        first_cells = np.where(cells > 0, (cells - 1) // width * width + 1, cells // width * width)
        origins, block_indices, counts = np.unique(
            first_cells, axis=0, return_inverse=True, return_counts=True
        )
        is_large = counts >= MIN_FIRMS_PER_BLOCK
        blocks += [
            (origin, np.where(origin == 0, 1, width), count // _COUNT_STEP)
            for origin, count in zip(origins[is_large], counts[is_large], strict=True)
        ]
        cells = cells[~is_large[block_indices]]
    if not blocks:
        return None

    start = np.min([origin for origin, _, _ in blocks], axis=0) - _PADDING_CELLS
    stop = np.max([origin + shape for origin, shape, _ in blocks], axis=0) + _PADDING_CELLS
    density = np.zeros(stop - start)
    for origin, shape, weight in blocks:
        x, y = origin - start
        density[x : x + shape[0], y : y + shape[1]] += weight / shape.prod()
    for axis in (0, 1):
        density = np.apply_along_axis(np.convolve, axis, density, _SMOOTHING_KERNEL, "same")
    descending = np.sort(density, axis=None)[::-1]
    boundary = descending[np.searchsorted(descending.cumsum(), REGION_PROBABILITY * density.sum())]
    return DensityGrid(
        np.arange(start[0], stop[0]), np.arange(start[1], stop[1]), (density.T / boundary).round(2)
    )
