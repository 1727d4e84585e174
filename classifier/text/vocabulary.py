"""The vocabulary: the terms that a model indexes, their TF-IDF, and its coverage of a text."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from classifier.text._numba import Array, kernel
from classifier.text.hyperparameters import TextHyperparameters
from classifier.text.preprocessing import is_informative, is_noise, stem_words
from classifier.text.tokenizer import (
    MAX_NGRAMS_PER_WORD,
    TermCounts,
    build_hash_table,
    count_terms,
    find_key,
    hash_ngrams,
    join_lines,
)

_IDF_EXPONENT = 0.45
_WORD_FEATURE_WEIGHT = 0.5  # of a word's own feature; its n-grams together have unit L2 norm
_REFERENCE_NGRAM_FREQUENCY = 20  # An n-gram in this many samples has a weight of about 1.
_BIGRAM_WEIGHT = 0.5
_CATEGORY_WEIGHT = 0.25

_UNINFORMATIVE, _KNOWN, _UNKNOWN = 1, 2, 3
_STATUS_MASK = 3  # A cache entry is a word's key, with its status in these bits.


class SparseRows(NamedTuple):
    """TF-IDF rows in CSR layout. Row i has the entries `offsets[i]:offsets[i + 1]`."""

    offsets: Array
    indices: Array  # in the vocabulary; -1 for an out-of-vocabulary word
    values: Array  # The words of a row have unit L2 norm.
    spans: Array  # as in `TermCounts`


@dataclass
class Vocabulary:
    """Indexes words and bigrams first, then character n-grams, then category values."""

    keys: Array
    idf: Array  # of each of `keys`, and last of an out-of-vocabulary word
    ngram_keys: Array
    table: Array = field(init=False)
    ngram_table: Array = field(init=False)

    def __post_init__(self) -> None:
        self.table = build_hash_table(self.keys)
        self.ngram_table = build_hash_table(self.ngram_keys)

    @property
    def category_offset(self) -> int:
        return len(self.keys) + len(self.ngram_keys)

    def vectorize_terms(self, terms: TermCounts, categories: Array) -> SparseRows:
        """Return the rows of `terms` and of `categories`, shape (n_samples, n_categories)."""
        tables = self.category_offset, self.table, self.idf
        return SparseRows(*compute_tfidf(terms[1:], categories, *tables))


class FittedVocabulary(NamedTuple):
    """A vocabulary, with the data about it that only training needs."""

    vocabulary: Vocabulary
    words: list[str]
    term_feature_matrix: sparse.csr_array  # shape (vocabulary size, n_features)
    document_frequencies: Array  # the fraction of samples with each word; 0 for other entries


def fit_vocabulary(
    terms: TermCounts, category_value_count: int, max_features: int, params: TextHyperparameters
) -> FittedVocabulary:
    """Keep the most frequent words, bigrams and n-grams, up to `max_features // 3` of each.

    A bigram or an n-gram must occur at least twice.
    """
    sample_count, limit = len(terms.offsets) - 1, max_features // 3
    keys, first_indices, counts = np.unique(terms.keys, return_index=True, return_counts=True)
    spans = terms.spans[first_indices]
    is_word = spans[:, 1] > 0
    words = select_most_frequent(counts * is_word, 1, limit)
    bigrams = select_most_frequent(counts * ~is_word, 2, limit if params.use_bigrams else 0)
    kept = np.append(words, bigrams)
    idf = (np.log((sample_count + 1) / (np.append(counts[kept], 0) + 1)) + 1) ** _IDF_EXPONENT
    idf[len(words) : -1] *= _BIGRAM_WEIGHT

    offsets, ngram_keys = _hash_word_ngrams(terms.data, spans[words])
    lengths = np.diff(offsets)
    word_indices = np.repeat(np.arange(len(words)), lengths)
    unique_ngram_keys, inverse = np.unique(ngram_keys, return_inverse=True)
    ngram_counts = np.bincount(inverse, counts[words][word_indices])
    ngrams = select_most_frequent(ngram_counts, 2, limit)
    ngram_indices = np.full(len(unique_ngram_keys), -1)
    ngram_indices[ngrams] = len(kept) + np.arange(len(ngrams))
    is_kept = ngram_indices[inverse] >= 0

    size = len(kept) + len(ngrams) + category_value_count
    scales = np.where(np.arange(size) < len(words), _WORD_FEATURE_WEIGHT, 1)
    if params.use_ngram_idf:
        unit_idf = np.log(max(sample_count / _REFERENCE_NGRAM_FREQUENCY, 10))
        scales[ngram_indices[ngrams]] = np.log1p(sample_count / ngram_counts[ngrams]) / unit_idf
    rows, columns = word_indices[is_kept], ngram_indices[inverse[is_kept]]
    word_ngrams = sparse.csr_array((lengths[rows] ** -0.5, (rows, columns)), shape=(size, size))
    term_feature_matrix = (word_ngrams + sparse.eye_array(size)) @ sparse.diags_array(scales)
    data = terms.data.tobytes()
    return FittedVocabulary(
        Vocabulary(keys[kept], idf.astype(np.float32), unique_ngram_keys[ngrams]),
        [data[start:end].decode(errors="ignore") for start, end in spans[words].tolist()],
        term_feature_matrix.tocsr().astype(np.float32),
        np.append(counts[words] / sample_count, np.zeros(size - len(words))),
    )


def select_most_frequent(counts: Array, min_count: int, limit: int) -> Array:
    """Return the indices of the `limit` highest `counts` of at least `min_count`, descending."""
    candidates = np.flatnonzero(counts >= min_count)
    return candidates[np.argsort(-counts[candidates], kind="stable")[:limit]]


@kernel
def _hash_word_ngrams(data: Array, spans: Array) -> tuple[Array, Array]:
    capacity = MAX_NGRAMS_PER_WORD
    for word in range(len(spans)):
        capacity += 3 * (spans[word, 1] - spans[word, 0])
    offsets, keys = np.zeros(len(spans) + 1, np.int64), np.empty(capacity, np.int64)
    for word in range(len(spans)):
        count = hash_ngrams(data, spans[word, 0], spans[word, 1], keys[offsets[word] :])
        offsets[word + 1] = offsets[word] + count
    return offsets, keys[: offsets[-1]]


@kernel
def compute_tfidf(
    terms: tuple, categories: Array, category_offset: int, table: Array, idf: Array
) -> tuple[Array, Array, Array, Array]:
    """Return the fields of `SparseRows` for `terms`, a result of `count_terms`."""
    term_offsets, keys, counts, term_spans = terms
    capacity, size = len(keys) + categories.size, 0
    offsets, indices = np.zeros(len(term_offsets), np.int64), np.empty(capacity, np.int64)
    values, spans = np.empty(capacity, np.float32), np.zeros((capacity, 2), np.int64)
    for row in range(len(offsets) - 1):
        squared_norm = 0.0
        for term in range(term_offsets[row], term_offsets[row + 1]):
            index, is_word = find_key(table, keys[term]), term_spans[term, 1] > 0
            if index >= 0 or is_word:
                indices[size], values[size] = index, idf[index] * np.sqrt(counts[term])
                spans[size, 0], spans[size, 1] = term_spans[term, 0], term_spans[term, 1]
                squared_norm += is_word * values[size] * values[size]
                size += 1
        for entry in range(offsets[row], size):
            values[entry] /= np.sqrt(squared_norm)
        for column in range(categories.shape[1]):
            if categories[row, column] >= 0:
                indices[size] = category_offset + categories[row, column]
                values[size] = _CATEGORY_WEIGHT
                size += 1
        offsets[row + 1] = size
    return offsets, indices, values, spans


class VocabularyCoverage:
    """Measures texts against the training `stems`. Noise is unknown, even if it is among them.

    Each word's status is kept in a direct-mapped cache of `cache_size` entries, a power of two.
    """

    def __init__(self, stems: Iterable[str], language: str, cache_size: int = 2**18) -> None:
        self.stems, self.language = frozenset(stems), language
        self._cache = np.zeros(cache_size, np.int64)

    def __reduce__(self) -> tuple[type, tuple]:
        # A copy starts with an empty cache, which joblib would otherwise map read-only.
        return VocabularyCoverage, (self.stems, self.language, len(self._cache))

    def compute_ratios(self, lines: Iterable[bytes]) -> NDArray[np.float64]:
        """Return the known fraction of each line's informative words; NaN if it has none."""
        data = join_lines(lines)
        status_counts, misses = _count_cached_statuses(data, self._cache)
        if not len(misses):
            return _compute_known_ratios(status_counts)
        rows, keys, starts, ends = misses.T
        unique_keys, first_indices, inverse = np.unique(
            keys, return_index=True, return_inverse=True
        )
        words = [data[starts[i] : ends[i]].tobytes().decode(errors="ignore") for i in first_indices]
        stems = stem_words(words, self.language)
        statuses = np.fromiter(map(self._classify_word, words, stems, strict=True), np.int64)
        self._cache[unique_keys % len(self._cache)] = unique_keys & ~_STATUS_MASK | statuses
        np.add.at(status_counts, (rows, statuses[inverse]), 1)
        return _compute_known_ratios(status_counts)

    def _classify_word(self, word: str, stem: str) -> int:
        if not is_informative(word, self.language):
            return _UNINFORMATIVE
        is_seen = word in self.stems or stem in self.stems
        return _KNOWN if is_seen and not is_noise(word) else _UNKNOWN


@kernel
def _count_cached_statuses(data: Array, cache: Array) -> tuple[Array, Array]:
    """Return each line's word count by status, and (line, key, start, end) of each cache miss."""
    offsets, keys, _, spans = count_terms(data, 1.0, 0.0)
    status_counts = np.zeros((len(offsets) - 1, _STATUS_MASK + 1), np.int64)
    misses, miss_count = np.empty((len(keys), 4), np.int64), 0
    for row in range(len(status_counts)):
        for term in range(offsets[row], offsets[row + 1]):
            if not spans[term, 1]:
                continue
            entry = cache[keys[term] & len(cache) - 1]
            if entry | _STATUS_MASK == keys[term] | _STATUS_MASK:
                status_counts[row, entry & _STATUS_MASK] += 1
            else:
                misses[miss_count, 0], misses[miss_count, 1] = row, keys[term]
                misses[miss_count, 2], misses[miss_count, 3] = spans[term, 0], spans[term, 1]
                miss_count += 1
    return status_counts, misses[:miss_count]


@kernel
def _compute_known_ratios(status_counts: Array) -> Array:
    ratios = np.empty(len(status_counts), np.float64)
    for row in range(len(status_counts)):
        informative_count = status_counts[row, _KNOWN] + status_counts[row, _UNKNOWN]
        ratios[row] = (
            status_counts[row, _KNOWN] / informative_count if informative_count else np.nan
        )
    return ratios
