"""Hashes words, bigrams and character n-grams to 64-bit keys, and looks the keys up.

A term is a word or a bigram. A line is one sample: its preprocessed name and description.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from classifier.text._numba import Array, kernel

FNV_OFFSET_BASIS = -3750763034362895579  # 64-bit FNV-1a, signed
_FNV_PRIME = 1099511628211
_MIN_NGRAM_LENGTH, _MAX_NGRAM_LENGTH = 3, 5
MAX_WORD_BYTES = 48  # Later bytes of a word give no n-grams or WordPieces.
MAX_NGRAMS_PER_WORD = (_MAX_NGRAM_LENGTH - _MIN_NGRAM_LENGTH + 1) * MAX_WORD_BYTES
_TAB, _NEWLINE, _SPACE = 9, 10, 32


class TermCounts(NamedTuple):
    """The distinct terms of each line. Line i has the entries `offsets[i]:offsets[i + 1]`."""

    data: Array  # the concatenated lines, uint8
    offsets: Array
    keys: Array
    counts: Array  # occurrences, weighted by field and position
    spans: Array  # (start, end) of a word in `data`; (0, 0) for a bigram


def format_line(name: bytes, description: bytes) -> bytes:
    """Return the line of a preprocessed `name` and `description`."""
    return b"%b\t%b\n" % (name, description)


def has_both_fields(line: bytes) -> bool:
    """Return whether `line` has both a name and a description."""
    return not line.startswith(b"\t") and not line.endswith(b"\t\n")


def join_lines(lines: Iterable[bytes]) -> Array:
    """Return the concatenated `lines` as a uint8 array."""
    return np.frombuffer(b"".join(lines), np.uint8)


def tokenize_lines(lines: Iterable[bytes], name_weight: float, position_decay: float) -> TermCounts:
    """Count the terms of `lines`, with the weights that `count_terms` describes."""
    data = join_lines(lines)
    return TermCounts(data, *count_terms(data, name_weight, position_decay))


@kernel
def count_terms(
    data: Array, name_weight: float, position_decay: float
) -> tuple[Array, Array, Array, Array]:
    """Return the offsets, keys, counts and spans of `TermCounts` for the lines in `data`.

    A term of the name counts `name_weight`. One of the description counts 1 at its start, and
    1 / (1 + position_decay) at its end.
    """
    line_count, max_length, line_start = 0, 0, 0
    for index in range(len(data)):
        if data[index] == _NEWLINE:
            line_count += 1
            max_length, line_start = max(max_length, index - line_start), index + 1
    capacity = len(data) + 2 * line_count
    offsets = np.zeros(line_count + 1, np.int64)
    keys, counts = np.empty(capacity, np.int64), np.empty(capacity, np.float32)
    spans = np.empty((capacity, 2), np.int64)
    slot_count = 16
    while slot_count < max_length + 8:
        slot_count *= 2
    # A hash table of term index + 1. A slot that holds an earlier line's term counts as free.
    table = np.zeros(slot_count, np.int64)

    size = start = 0
    for field in range(2 * line_count):
        first_term, is_name = offsets[field // 2], field % 2 == 0
        stop = start
        while data[stop] != _TAB and data[stop] != _NEWLINE:
            stop += 1
        boundary = np.int64(data[stop])  # the key before the first word and after the last
        previous, index = boundary, start
        while True:
            while data[index] == _SPACE:
                index += 1
            word, word_start = np.int64(FNV_OFFSET_BASIS), index
            while data[index] > _SPACE:
                word = update_hash(word, np.int64(data[index]))
                index += 1
            is_end = index == word_start
            if is_end and previous == boundary:
                break
            count = (
                name_weight
                if is_name
                else 1 / (1 + position_decay * (word_start - start) / (stop - start))
            )
            bigram = update_hash(update_hash(previous, _SPACE), boundary if is_end else word)
            for is_word in range(1 if is_end else 2):
                key = word if is_word else bigram
                slot = _get_first_slot(key, slot_count)
                while table[slot] > first_term and keys[table[slot] - 1] != key:
                    slot = (slot + 1) & (slot_count - 1)
                if table[slot] > first_term:
                    counts[table[slot] - 1] += count
                    continue
                keys[size], counts[size] = key, count
                spans[size, 0] = word_start * is_word
                spans[size, 1] = min(index, word_start + MAX_WORD_BYTES) * is_word
                size += 1
                table[slot] = size
            if is_end:
                break
            previous = word
        offsets[field // 2 + 1], start = size, stop + 1
    return offsets, keys[:size], counts[:size], spans[:size]


@kernel
def hash_ngrams(data: Array, start: int, end: int, out: Array) -> int:
    """Write the n-gram keys of the word `data[start:end]` to `out`, and return their count.

    The word is padded with one space at each end, and n counts characters, not bytes.
    """
    count = 0
    for first in range(start - 1, end):
        if first >= start and data[first] & 0xC0 == 0x80:  # a UTF-8 continuation byte
            continue
        key, length = FNV_OFFSET_BASIS, 0
        for index in range(first, end + 1):
            key = update_hash(key, np.int64(data[index]) if start <= index < end else _SPACE)
            if index + 1 < end and data[index + 1] & 0xC0 == 0x80:
                continue
            length += 1
            if length >= _MIN_NGRAM_LENGTH:
                out[count] = key
                count += 1
            if length == _MAX_NGRAM_LENGTH:
                break
    return count


@kernel
def update_hash(key: int, value: Any) -> int:
    """Return the FNV-1a hash `key` extended by `value`."""
    return (key ^ value) * _FNV_PRIME


def build_hash_table(keys: Array) -> Array:
    """Return an open-addressing table with a (key, index) row for each of `keys`."""
    table = np.full((2 << len(keys).bit_length(), 2), -1, np.int64)
    _insert_keys(table, keys)
    return table


@kernel
def find_key(table: Array, key: int) -> int:
    """Return the index of `key` in a table from `build_hash_table`, or -1."""
    slot = _get_first_slot(key, len(table))
    while table[slot, 1] >= 0 and table[slot, 0] != key:
        slot = (slot + 1) & (len(table) - 1)
    return table[slot, 1]


@kernel
def _insert_keys(table: Array, keys: Array) -> None:
    for index in range(len(keys)):
        slot = _get_first_slot(keys[index], len(table))
        while table[slot, 1] >= 0:
            slot = (slot + 1) & (len(table) - 1)
        table[slot, 0], table[slot, 1] = keys[index], index


@kernel
def _get_first_slot(key: int, slot_count: int) -> int:
    return (key ^ (key >> 29)) & (slot_count - 1)
