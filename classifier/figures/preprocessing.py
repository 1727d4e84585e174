"""Turns figures into features: levels, ratios to totals and changes, each as a signed rank."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from classifier._numba import jit_kernel
from classifier.data import BoolArray, FirmBatch, FloatArray, IndexArray
from classifier.serialization import StoredKeys

RankArray = NDArray[np.uint8]
Scorer = Callable[[RankArray], FloatArray]
"""Maps ranks to log scores, shape (n_samples, n_labels + 1). The last is for an unseen label."""

LATEST, MEAN, CHANGE = range(3)
NO_TOTAL = -1
ZERO_RANK = 128
"""The rank of zero and of a missing value, since whether a question was asked can leak the code."""
_QUANTILE_COUNT = 32
_MIN_RANK_OFFSET = 2
MAX_RANK_OFFSET = _MIN_RANK_OFFSET + _QUANTILE_COUNT
"""The distance from ZERO_RANK to the rank of the largest positive or negative value."""
_MAX_QUANTILE_ROWS = 5000
_MAX_TOTALS = 3
_MAX_TOTAL_CANDIDATES = 24
_MAX_TOTAL_SEARCH_ROWS = 2000
_MIN_BOUNDED_RATE = 0.8


@dataclass(frozen=True)
class FigureTables:
    """The figures of a batch in a model's column order, each of shape (n_samples, n_figures)."""

    latest: FloatArray
    means: FloatArray
    changes: FloatArray

    @classmethod
    def from_firms(cls, firms: FirmBatch, names: Sequence[str]) -> FigureTables:
        """Select the figures `names`. Absent figures and infinite values become NaN."""
        batch_columns = {name: column for column, name in enumerate(firms.figure_names)}
        columns = np.array([batch_columns.get(name, -1) for name in names], np.intp)
        absent_columns = np.flatnonzero(columns < 0)

        def align_columns(values: FloatArray) -> FloatArray:
            if not batch_columns:
                return np.full((len(firms), len(names)), np.nan, np.float32)
            aligned = np.asarray(values, np.float32).take(columns, axis=1)
            aligned[:, absent_columns] = np.nan
            np.putmask(aligned, np.isinf(aligned), np.nan)
            return aligned

        return cls(*map(align_columns, (firms.latest, firms.means, firms.changes)))

    def take_rows(self, rows: IndexArray) -> FigureTables:
        return FigureTables(self.latest[rows], self.means[rows], self.changes[rows])

    def mask_values(self, is_kept: BoolArray) -> FigureTables:
        """Return a copy with NaN wherever `is_kept` is false."""
        tables = (self.latest, self.means, self.changes)
        return FigureTables(*(np.where(is_kept, table, np.float32(np.nan)) for table in tables))


def split_term(term: str, names: Sequence[str]) -> tuple[str, str | None]:
    """Return (name, None) for a figure, or both names of a ratio "a/b". A name may contain "/"."""
    if term in names:
        return term, None
    for index, character in enumerate(term):
        numerator, denominator = term[:index].strip(), term[index + 1 :].strip()
        if character == "/" and numerator in names and denominator in names:
            return numerator, denominator
    raise ValueError(f'"{term}" is neither a figure nor a ratio of two figures.')


@dataclass(frozen=True)
class RankTransformer:
    """Computes each feature, a figure that may be divided by a total, and bins it by quantiles."""

    terms: NDArray[np.int32]
    """Shape (n_features, 3): the table (LATEST, MEAN or CHANGE), figure, and total or NO_TOTAL."""
    quantiles: FloatArray
    """Shape (n_features, 2, 32): of the magnitudes of positive and of negative values."""

    @classmethod
    def fit(
        cls,
        figures: FigureTables,
        names: Sequence[str],
        selected_terms: Sequence[str] | None = None,
        totals: Sequence[str] | None = None,
    ) -> RankTransformer:
        """Fit to `selected_terms`, or if None to all figures and their ratios to `totals`.

        `names` are the columns of `figures`. If `totals` is None, they are detected.
        """
        figures = figures.take_rows(np.arange(min(len(figures.latest), _MAX_QUANTILE_ROWS)))
        columns = {name: column for column, name in enumerate(names)}
        total_columns = None if totals is None else [columns[name] for name in totals]
        if selected_terms is None:
            terms = _list_default_terms(figures, total_columns)
        else:
            pairs = [split_term(term, names) for term in selected_terms]
            terms = [(LATEST, columns[a], columns[b] if b else NO_TOTAL) for a, b in pairs]
            undivided = [figure for _, figure, total in terms if total == NO_TOTAL]
            terms += [(LATEST, a, b) for b in total_columns or () for a in undivided if a != b]
        term_table = np.array(terms, np.int32).reshape(-1, 3)
        values = _evaluate_terms(figures, term_table)
        quantiles = np.stack([_compute_quantiles(values), _compute_quantiles(-values)], axis=1)
        return cls(term_table, quantiles)

    def transform(self, figures: FigureTables) -> RankArray:
        """Return the ranks, shape (n_samples, n_features)."""
        return self.rank_values(self.compute_values(figures))

    def compute_values(self, figures: FigureTables) -> FloatArray:
        """Return the features before ranking. An undefined one, such as x / 0, is NaN."""
        return _evaluate_terms(figures, self.terms)

    def rank_values(self, values: FloatArray) -> RankArray:
        """Return the ranks of a result of `compute_values`."""
        ranks = np.full(values.shape, ZERO_RANK, np.uint8)
        _fill_ranks(values, self.quantiles, np.empty(values.shape[1], np.uint32), ranks)
        return ranks


TRANSFORMER_KEYS = StoredKeys(RankTransformer, terms="terms", quantiles="edges")


def _list_default_terms(
    figures: FigureTables, totals: list[int] | None
) -> list[tuple[int, int, int]]:
    all_figures = range(figures.latest.shape[1])
    totals = find_totals(figures.latest) if totals is None else totals
    terms = [(LATEST, figure, NO_TOTAL) for figure in all_figures]
    for index, total in enumerate(totals):
        components = _find_components(figures.latest, total) if index else all_figures
        terms += [(MEAN, figure, total) for figure in components if figure != total]
    change_counts = np.isfinite(figures.changes).sum(axis=0)
    terms += [(CHANGE, total, total) for total in totals or all_figures if change_counts[total]]
    return terms


def _compute_quantiles(values: FloatArray) -> FloatArray:
    """Return evenly spaced quantiles of each column's positive values, shape (n_features, 32)."""
    positive = np.sort(np.where(values > 0, values, np.float32(np.inf)), axis=0)
    counts = (values > 0).sum(axis=0)
    rows = (np.arange(1, _QUANTILE_COUNT + 1)[:, None] * counts) // (_QUANTILE_COUNT + 1)
    return np.ascontiguousarray(np.take_along_axis(positive, rows, axis=0).T)


def _evaluate_terms(figures: FigureTables, terms: NDArray[np.int32]) -> FloatArray:
    values = np.empty((len(figures.latest), len(terms)), np.float32)
    _fill_values(figures.latest, figures.means, figures.changes, terms, values)
    return values


@jit_kernel
def _fill_values(
    latest: FloatArray,
    means: FloatArray,
    changes: FloatArray,
    terms: NDArray[np.int32],
    values: FloatArray,
) -> None:
    for row in range(len(latest)):
        for column in range(len(terms)):
            table, figure, total = terms[column, 0], terms[column, 1], terms[column, 2]
            if table == LATEST:
                value = latest[row, figure]
            else:
                value = means[row, figure] if table == MEAN else changes[row, figure]
            if total != NO_TOTAL:
                denominator = latest[row, total] if table == LATEST else means[row, total]
                value = value / denominator if denominator != 0 else np.float32(np.nan)
            values[row, column] = value


@jit_kernel
def _fill_ranks(
    values: FloatArray, quantiles: FloatArray, nonzero_columns: NDArray[np.uint32], ranks: RankArray
) -> None:
    for row in range(values.shape[0]):
        count = 0
        for column in range(values.shape[1]):
            nonzero_columns[np.uint32(count)] = column
            count += abs(values[row, column]) > 0
        for column in nonzero_columns[:count]:
            magnitude, is_negative = abs(values[row, column]), np.uint8(values[row, column] < 0)
            offset = np.int32(0)
            for index in range(quantiles.shape[2]):
                offset = np.int32(offset + (magnitude > quantiles[column, is_negative, index]))
            ranks[row, column] = ZERO_RANK + (1 - 2 * is_negative) * (_MIN_RANK_OFFSET + offset)


def find_totals(values: FloatArray) -> list[int]:
    """Return the columns of `values`, shape (n_samples, n_figures), that act as totals.

    The first is the grand total: the positive figure that most often bounds the others. A further
    total, such as turnover beside assets, bounds several figures and tracks them more closely.
    """
    values = values[:_MAX_TOTAL_SEARCH_ROWS]
    if values.shape[1] < 2:
        return []
    magnitudes = np.abs(values)
    positive_rates = (values > 0).mean(axis=0)
    eligible = np.flatnonzero((positive_rates >= 0.3) & ((values < 0).mean(axis=0) <= 0.02))
    bounded = {int(total): float((magnitudes < values[:, [total]]).sum()) for total in eligible}
    candidates = sorted(bounded, key=lambda total: -bounded[total])[:_MAX_TOTAL_CANDIDATES]
    if not candidates:
        return []
    logs = np.log(np.where(magnitudes > 0, magnitudes, np.nan))
    nonzero_rates = (magnitudes > 0).mean(axis=0)
    totals = candidates[:1]
    min_dispersion = np.minimum(_compute_dispersion(logs, totals[0]), 10)
    dispersions = {}
    for total in candidates[1:]:
        is_bounded = _is_bounded_by(magnitudes, total)
        dispersions[total] = np.where(is_bounded, _compute_dispersion(logs, total), np.inf)
        dispersions[total][total] = np.inf
    while dispersions and len(totals) < _MAX_TOTALS:
        gains = {
            total: positive_rates[total]
            * (nonzero_rates * np.clip(min_dispersion - dispersion, 0, 0.2)).sum()
            for total, dispersion in dispersions.items()
        }
        total = max(gains, key=lambda total: gains[total])
        if gains[total] < 0.3:
            break
        totals.append(total)
        min_dispersion = np.minimum(min_dispersion, dispersions.pop(total))
    return totals


def _find_components(values: FloatArray, total: int) -> list[int]:
    return np.flatnonzero(_is_bounded_by(np.abs(values[:_MAX_TOTAL_SEARCH_ROWS]), total)).tolist()


def _is_bounded_by(magnitudes: FloatArray, total: int) -> BoolArray:
    """Return whether each column is at most column `total` in most rows that have both."""
    has_both = (magnitudes > 0) & (magnitudes[:, [total]] > 0)
    bounded_counts = (has_both & (magnitudes <= magnitudes[:, [total]])).sum(axis=0)
    return bounded_counts / np.maximum(has_both.sum(axis=0), 1) >= _MIN_BOUNDED_RATE


def _compute_dispersion(logs: FloatArray, total: int) -> NDArray[np.float64]:
    """Return the mean absolute deviation of each column's log ratio to column `total`."""
    log_ratios = np.ma.masked_invalid(logs - logs[:, [total]])
    return np.ma.filled(np.abs(log_ratios - log_ratios.mean(axis=0)).mean(axis=0), np.inf)


def compute_explained_variance(ranks: RankArray, y: IndexArray) -> FloatArray:
    """Return the proportion of each column's variance that the labels `y` explain, at least 1%."""
    centered = ranks - ranks.mean(axis=0, dtype=np.float32)
    counts = np.bincount(y)
    sums = sparse.csr_array((np.ones(len(y), np.float32), (y, np.arange(len(y))))) @ centered
    total_squares = np.einsum("ij,ij->j", centered, centered) + 1e-6
    unexplained = 1 - (sums**2 / np.maximum(counts, 1)[:, None]).sum(axis=0) / total_squares
    # Adjust for degrees of freedom: labels with few rows explain some variance by chance.
    adjustment = len(y) / max(len(y) - int(np.count_nonzero(counts)), 1)
    return np.clip(1 - unexplained * adjustment, 0.01, 1).astype(np.float32)


def undersample_rows(y: IndexArray, max_rows: int) -> IndexArray:
    """Return at most `max_rows` sorted indices, dropping the last rows of the commonest labels."""
    order = np.argsort(y, kind="stable")
    index_in_label = np.empty(len(y), np.intp)
    index_in_label[order] = np.arange(len(y)) - np.searchsorted(y[order], y[order])
    return np.sort(np.argsort(index_in_label, kind="stable")[:max_rows])
