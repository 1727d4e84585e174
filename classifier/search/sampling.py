"""The firms of a search: three quarters to search on, and a held-out quarter."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from classifier.data import FirmBatch
from classifier.hierarchy import CodeTree, count_digits
from classifier.model_selection import hash_references
from classifier.search.planner import get_levels
from classifier.serialization import (
    add_key_prefix,
    pack_artifact,
    select_key_prefix,
    unpack_artifact,
)

MAX_FIRMS = 50_000
MAX_FIGURES = 1_000
MIN_FIRMS = 12

type Rows = NDArray[np.intp]


@dataclass(frozen=True)
class SearchSample:
    """Firms sorted by code, and figures sorted so that better denominators come later."""

    figure_names: list[str]
    figures: NDArray[np.float32]
    """Shape (n_figures, n_firms): the latest values, with zero for a missing one."""
    is_held_out: NDArray[np.bool_]
    codes: dict[int, NDArray[np.str_]]
    """Each firm's code by level. It is "" at a level below the one that the firm is coded to."""

    @classmethod
    def from_firms(cls, firms: FirmBatch, codes: Sequence[str], tree: CodeTree) -> SearchSample:
        """Build a sample that does not depend on the order of `firms` or of their figures.

        Firms with no figure and figures that never vary are excluded.
        """
        rows = np.lexsort(
            [np.array(firms.references), hash_references(firms.references), np.array(codes)]
        )
        rows = rows[np.isfinite(firms.latest[rows]).any(axis=1)]
        figures = np.nan_to_num(firms.latest[rows].T, posinf=0, neginf=0)
        magnitudes = np.abs(figures).sum(axis=1, dtype=np.float64)
        columns = np.lexsort([np.array(firms.figure_names), magnitudes, (figures > 0).sum(axis=1)])
        columns = columns[(figures != figures[:, :1]).any(axis=1)[columns]]
        unique_codes, code_indices = np.unique(np.asarray(codes, str)[rows], return_inverse=True)
        parent_codes = set(tree.parents.values())

        def get_level_codes(level: int) -> NDArray[np.str_]:
            level_codes = [
                ""
                if count_digits(code) < level and code in parent_codes
                else tree.truncate_code(code, level)
                for code in unique_codes.tolist()
            ]
            return np.array(level_codes, str)[code_indices]

        return cls(
            figure_names=[firms.figure_names[column] for column in columns],
            figures=np.ascontiguousarray(figures[columns], np.float32),
            is_held_out=np.arange(len(rows)) % 4 == 3,
            codes={level: get_level_codes(level) for level in get_levels(tree)},
        )

    def get_search_rows(self, level: int) -> Rows:
        """Return the firms to search on. A code's only firm cannot be both in and out of bag."""
        rows = np.flatnonzero(~self.is_held_out & (self.codes[level] != ""))
        _, code_indices, code_sizes = np.unique(
            self.codes[level][rows], return_inverse=True, return_counts=True
        )
        return rows[code_sizes[code_indices] > 1]

    def get_test_rows(self, level: int) -> Rows:
        """Return the held-out firms, including those of codes that no model has seen."""
        return np.flatnonzero(self.is_held_out & (self.codes[level] != ""))

    def get_level_size(self, level: int) -> tuple[int, int]:
        """Return the (firm count, code count) that is searched at `level`."""
        codes = self.codes[level][self.get_search_rows(level)]
        return len(codes), len(set(codes))

    def is_searchable(self, level: int) -> bool:
        firm_count, code_count = self.get_level_size(level)
        test_count = len(self.get_test_rows(level))
        return code_count > 1 and test_count > 0 and firm_count + test_count >= MIN_FIRMS

    def to_bytes(self) -> bytes:
        codes = {str(level): level_codes for level, level_codes in self.codes.items()}
        arrays = {"figures": self.figures, "held_out": self.is_held_out}
        return pack_artifact({"names": self.figure_names}, arrays | add_key_prefix("codes", codes))

    @classmethod
    def from_bytes(cls, content: bytes) -> SearchSample:
        header, arrays = unpack_artifact(content)
        codes = {int(level): array for level, array in select_key_prefix("codes", arrays).items()}
        return cls(header["names"], arrays["figures"], arrays["held_out"], codes)


def subsample_evenly(rows: Rows, max_count: int) -> Rows:
    """Return at most `max_count` evenly spaced `rows`, which keeps the codes' proportions."""
    if len(rows) <= max_count:
        return rows
    return rows[np.arange(max_count) * len(rows) // max_count]
