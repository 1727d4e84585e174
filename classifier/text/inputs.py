"""Validates the arguments of `TextCoder`, and encodes its categories and codes."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from classifier.text._numba import Array

MAX_CODES = 20_000
MAX_CATEGORY_VALUES = 5_000  # per category; rarer values count as unseen
_MISSING_VALUES = frozenset({"", "none", "nan", "<na>", "nat"})
_DESCRIPTION_COLUMNS, _NAME_COLUMN = ("description", "text"), "name"

CategoryColumns = Mapping[str, Sequence[Any]]
TextInputs = tuple[Sequence[Any], Sequence[Any] | None, CategoryColumns]
"""Descriptions, names and categories. Building a named tuple would slow a single prediction."""


def get_column_names(table: Any) -> list[str]:
    """Return the column names of a pandas or Polars data frame; none for any other value."""
    return list(map(str, getattr(table, "columns", ())))


def parse_inputs(texts: Any, categories: Any, names: Any) -> TextInputs:
    """Return the columns in the arguments of `TextCoder.fit`, or raise `ValueError`."""
    columns: CategoryColumns = {} if categories is None else _parse_table(categories)
    if isinstance(texts, list):
        descriptions: Sequence[Any] = texts
    elif hasattr(texts, "columns"):
        descriptions, frame_names, frame_categories = _split_frame(texts)
        if (frame_names is not None and names is not None) or (frame_categories and columns):
            raise ValueError("Pass names and categories in the texts frame or apart, not both.")
        names, columns = names if frame_names is None else frame_names, columns or frame_categories
    else:
        descriptions = parse_column(texts, "texts")
    if names is not None:
        names = parse_column(names, "names", len(descriptions))
    for name, column in columns.items():
        if len(column) != len(descriptions):
            raise ValueError(
                f"There are {len(descriptions)} texts but {len(column)} values of {name!r}."
            )
    return descriptions, names, columns


def parse_column(values: Any, parameter: str, text_count: int | None = None) -> Sequence[Any]:
    """Return `values`, a sequence or a one-column table, as a sequence of length `text_count`."""
    if not isinstance(values, list):
        shape = getattr(values, "shape", None)
        if shape and shape[1:] == (1,):
            (values,) = _parse_table(values).values()
        elif values is None or isinstance(values, str | bytes | Mapping) or len(shape or [0]) > 1:
            description = f"shape {shape}" if shape else type(values).__name__
            raise ValueError(
                f"Pass {parameter} as a list or one column, with one value per firm; "
                f"got {description}."
            )
        else:
            values = list(values)
    if text_count is not None and len(values) != text_count:
        raise ValueError(f"There are {text_count} texts but {len(values)} {parameter}.")
    return values


def _parse_table(table: Any) -> dict[str, Sequence[Any]]:
    """Return the columns of a mapping, data frame or array. An array's are named "0", "1", ..."""
    if isinstance(table, (dict, Mapping)):  # `dict` first skips the slower abstract check.
        return {str(name): column for name, column in table.items()}
    if hasattr(table, "columns"):
        column_names = get_column_names(table)
        if len(set(column_names)) < len(column_names):
            raise ValueError(f"The column names of a frame must be unique, got {column_names}.")
        return {str(name): table[name].to_list() for name in table.columns}
    array = np.asarray(table, object)
    array = array[:, None] if array.ndim == 1 else array
    return {str(index): column for index, column in enumerate(array.T)}


def _split_frame(frame: Any) -> TextInputs:
    columns = _parse_table(frame)
    if len(columns) == 1:
        ((name, values),) = columns.items()
        if name == _NAME_COLUMN:
            return [""] * len(values), values, {}
        return values, None, {}
    matches = [name for name in _DESCRIPTION_COLUMNS if name in columns]
    if len(matches) != 1:
        raise ValueError(
            "A texts frame with several columns needs exactly one named 'description' or 'text', "
            f"got {list(columns)}."
        )
    return columns.pop(matches[0]), columns.pop(_NAME_COLUMN, None), columns


def encode_codes(codes: Sequence[Any]) -> tuple[Array, NDArray[np.int64]]:
    """Return the sorted distinct `codes`, and the index of each code among them."""
    distinct = set(codes)
    if not distinct:
        raise ValueError("There is nothing to learn from: codes and phrases are both empty.")
    if any(code is None or str(code) in ("", "nan", "<NA>") for code in distinct):
        raise ValueError("Some texts have no code. Remove them from texts and codes.")
    if len({isinstance(code, str) for code in distinct}) > 1:
        raise ValueError("Some codes are text and some are numbers. Pass them all as text.")
    if len(distinct) > MAX_CODES:
        raise ValueError(f"There are {len(distinct):,} codes; the limit is {MAX_CODES:,}.")
    classes = np.array(sorted(distinct))
    labels = {code: label for label, code in enumerate(classes.tolist())}
    return classes, np.fromiter(map(labels.__getitem__, codes), np.int64, len(codes))


class CategoryEncoder:
    """Gives each category value, such as a legal form, an index unique across all categories."""

    def __init__(self, values: Mapping[str, Sequence[str]]) -> None:
        self.values = values
        self.value_count = 0
        self._indices = {}
        for name, category_values in values.items():
            self._indices[name] = {
                value: index for index, value in enumerate(category_values, self.value_count)
            }
            self.value_count += len(category_values)

    @classmethod
    def from_columns(cls, columns: CategoryColumns) -> CategoryEncoder:
        values = {}
        for name in sorted(columns):
            counts = Counter(value for value in map(_normalize_value, columns[name]) if value)
            values[name] = [value for value, _ in counts.most_common(MAX_CATEGORY_VALUES)]
        return cls(values)

    def encode_columns(self, columns: CategoryColumns, row_count: int) -> NDArray[np.int32]:
        """Return indices of shape (row_count, n_categories); -1 for a missing or unseen value."""
        encoded = np.empty((row_count, len(self._indices)), np.int32)
        for position, (name, indices) in enumerate(self._indices.items()):
            if (values := columns.get(name)) is not None:
                encoded[:, position] = [indices.get(_normalize_value(v), -1) for v in values]
            elif columns and self.values.keys().isdisjoint(columns):
                raise ValueError(
                    f"categories has the columns {list(columns)}, but the coder was fitted on "
                    f"{list(self.values)}."
                )
            else:
                encoded[:, position] = -1
        return encoded


@lru_cache(maxsize=2**16, typed=True)
def _normalize_value(value: Any) -> str:
    # pandas converts an integer column to floats as soon as one value is missing.
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    text = str(value).strip().casefold()
    return "" if text in _MISSING_VALUES and (text != "none" or value is None) else text
