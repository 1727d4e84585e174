"""The models' input, a batch of firms, and the array types that they share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

FloatArray = NDArray[np.float32]
IndexArray = NDArray[np.intp]
BoolArray = NDArray[np.bool_]

SIZE_FIGURE = "size"
"""The name of the figure that holds a firm's size."""


@dataclass(frozen=True)
class FirmBatch:
    """Columns of equal length, with one entry per firm.

    Figures are matched to a model's by name: unknown ones are ignored and absent ones are missing.

    >>> len(FirmBatch.from_columns(["a", "b"], descriptions=["Bank", "Pension fund"]))
    2
    """

    references: Sequence[str]
    """Identifiers. A firm's fold is a fixed hash of its reference."""
    names: Sequence[str]
    descriptions: Sequence[str]
    categories: Mapping[str, Sequence[str | None]]
    figure_names: Sequence[str]
    latest: FloatArray
    """The latest values, shape (n_samples, n_figures), with NaN for a missing value."""
    means: FloatArray
    """The mean over periods, which equals `latest` when there is one period."""
    changes: FloatArray
    """The latest value minus the previous one, or NaN when there is one period."""
    permissions: Sequence[Sequence[str]]

    @classmethod
    def from_columns(
        cls,
        references: Sequence[str],
        *,
        names: Sequence[str] | None = None,
        descriptions: Sequence[str] | None = None,
        categories: Mapping[str, Sequence[str | None]] | None = None,
        figures: Mapping[str, ArrayLike] | None = None,
        permissions: Sequence[Sequence[str]] | None = None,
    ) -> FirmBatch:
        """Build a batch with one period of figures. An omitted column is empty for every firm."""
        firm_count = len(references)
        figures = figures or {}
        latest = np.empty((firm_count, len(figures)), np.float32)
        for column, values in enumerate(figures.values()):
            latest[:, column] = values
        return cls(
            references=references,
            names=[""] * firm_count if names is None else names,
            descriptions=[""] * firm_count if descriptions is None else descriptions,
            categories=categories or {},
            figure_names=list(figures),
            latest=latest,
            means=latest,
            changes=np.full_like(latest, np.nan),
            permissions=[()] * firm_count if permissions is None else permissions,
        )

    def __len__(self) -> int:
        return len(self.references)

    def take_rows(self, rows: ArrayLike) -> FirmBatch:
        """Return the firms at the indices `rows`, in that order."""
        indices = np.asarray(rows, np.intp)
        index_list = indices.tolist()

        def take_values[T](column: Sequence[T]) -> list[T]:
            return [column[index] for index in index_list]

        return FirmBatch(
            references=take_values(self.references),
            names=take_values(self.names),
            descriptions=take_values(self.descriptions),
            categories={name: take_values(column) for name, column in self.categories.items()},
            figure_names=self.figure_names,
            latest=self.latest[indices],
            means=self.means[indices],
            changes=self.changes[indices],
            permissions=take_values(self.permissions),
        )
