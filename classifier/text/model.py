"""A fitted text model: its arrays, its class priors and the prediction kernel.

An unused code, which no training firm has, is unlikely for a text in the register's own vocabulary,
and much less so for an unusual text: a hairdresser among banks. So the priors depend on a text's
out-of-vocabulary (OOV) bucket: the fraction of its squared TF-IDF weight in words that no firm
used, in equal bins.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from classifier.probabilities import select_top_k, softmax_row
from classifier.serialization import NamedArrays, StoredKeys
from classifier.text._numba import Array, kernel
from classifier.text.embeddings import EmbeddingHead, add_embedding_logits
from classifier.text.hyperparameters import TextHyperparameters
from classifier.text.linear import TermScores, compute_linear_logits
from classifier.text.pretrained import WordVectors, pool_word_vectors
from classifier.text.tokenizer import count_terms, join_lines
from classifier.text.vocabulary import SparseRows, Vocabulary, compute_tfidf

MIN_SCALED_ODDS = 2.0
"""Temperature scaling applies to the top class's odds above this value."""

_OOV_BUCKET_COUNT = 5
_NO_WORD_VECTORS = np.empty((0, 2), np.int64), np.empty((0, 0), np.int8), np.empty(0, np.float32)

_VOCABULARY_KEYS = StoredKeys(Vocabulary, keys="keys", idf="rarity", ngram_keys="gram_keys")
_TERM_SCORE_KEYS = StoredKeys(
    TermScores,
    offsets="scores.starts",
    columns="scores.codes",
    quantized="scores.steps",
    scales="scores.scales",
)
_HEAD_KEYS = StoredKeys(
    EmbeddingHead,
    mean="meaning.centre",
    linear_weights="meaning.direct",
    hidden_weights="meaning.first",
    output_weights="meaning.second",
)


@dataclass(frozen=True)
class FittedTextModel:
    params: TextHyperparameters
    vocabulary: Vocabulary
    term_scores: TermScores
    word_vectors: WordVectors | None
    embedding_head: EmbeddingHead
    seen_in_training: Array  # whether any firm, not only a phrase, has each of `vocabulary.keys`
    biases: Array  # shape (n_oov_buckets, n_classes)
    inverse_temperatures: Array  # shape (n_classes,)

    @cached_property
    def class_count(self) -> int:
        return self.biases.shape[1]

    def predict_proba(
        self, lines: Sequence[bytes], categories: Array, out: Array | None = None
    ) -> Array:
        """Return the probabilities of `lines`, shape (n_samples, n_classes), in `out` if given."""
        if out is None:
            out = np.empty((len(lines), self.class_count), np.float32)
        _compute_probabilities(join_lines(lines), categories, out, *self._kernel_arguments)
        return out

    def predict_top_k(
        self, lines: Sequence[bytes], categories: Array, k: int
    ) -> tuple[Array, Array]:
        """Return the labels and probabilities of the `min(k, n_classes)` likeliest classes."""
        return select_top_k(self.predict_proba(lines, categories), min(k, self.class_count))

    @cached_property
    def _kernel_arguments(self) -> tuple:
        vocabulary = self.vocabulary
        return (
            (float(self.params.name_weight), float(self.params.position_decay)),
            (vocabulary.table, vocabulary.idf, vocabulary.ngram_table),
            (len(vocabulary.keys), vocabulary.category_offset),
            self.term_scores.to_kernel_arrays(self.class_count),
            self.word_vectors.to_kernel_arrays() if self.word_vectors else _NO_WORD_VECTORS,
            self.embedding_head.to_kernel_arrays(),
            (self.seen_in_training, self.biases),
            self.inverse_temperatures,
        )

    def to_arrays(self) -> dict[str, Array]:
        """Return every field but `params` and `word_vectors`, by stored key."""
        return {
            **_VOCABULARY_KEYS.to_dict(self.vocabulary),
            **_TERM_SCORE_KEYS.to_dict(self.term_scores),
            **_HEAD_KEYS.to_dict(self.embedding_head),
            "familiar": self.seen_in_training,
            "biases": self.biases,
            "certainties": self.inverse_temperatures,
        }

    @classmethod
    def from_arrays(
        cls, arrays: NamedArrays, params: TextHyperparameters, word_vectors: WordVectors | None
    ) -> FittedTextModel:
        return cls(
            params,
            _VOCABULARY_KEYS.from_dict(arrays),
            _TERM_SCORE_KEYS.from_dict(arrays),
            word_vectors,
            _HEAD_KEYS.from_dict(arrays),
            arrays["familiar"],
            arrays["biases"],
            arrays["certainties"],
        )


@kernel
def _compute_probabilities(
    data: Array,
    categories: Array,
    out: Array,
    term_weights: tuple,
    vocabulary: tuple,
    index_offsets: tuple,
    term_scores: tuple,
    word_vectors: tuple,
    embedding_head: tuple,
    priors: tuple,
    inverse_temperatures: Array,
) -> None:
    """Predict in one kernel, because for a single text a call's overhead equals its work."""
    name_weight, position_decay = term_weights
    table, idf, ngram_table = vocabulary
    ngram_offset, category_offset = index_offsets
    seen_in_training, biases = priors
    terms = count_terms(data, name_weight, position_decay)
    rows = compute_tfidf(terms, categories, category_offset, table, idf)
    compute_linear_logits(out, data, rows, term_scores, ngram_table, ngram_offset)
    if len(word_vectors[0]):
        add_embedding_logits(out, pool_word_vectors(data, rows, word_vectors), embedding_head)
    buckets = compute_oov_buckets(rows, seen_in_training)
    for row in range(len(out)):
        bias = biases[buckets[row]]
        for column in range(len(bias)):
            out[row, column] += bias[column]
        softmax_row(out[row])
        _scale_top_odds(out[row], inverse_temperatures)


@kernel
def _scale_top_odds(probabilities: Array, inverse_temperatures: Array) -> None:
    """Correct an overconfident softmax: scale the top log odds above `MIN_SCALED_ODDS`."""
    threshold, remainder = np.float32(MIN_SCALED_ODDS / (1 + MIN_SCALED_ODDS)), np.float32(0)
    inverse_temperature = np.float32(0)
    for column in range(len(probabilities)):
        is_top = np.float32(probabilities[column] > threshold)
        remainder += (np.float32(1) - is_top) * probabilities[column]
        inverse_temperature += is_top * inverse_temperatures[column]
    if 0 < remainder < 1 - threshold:
        excess_odds = (1 - remainder) / remainder / MIN_SCALED_ODDS
        odds = MIN_SCALED_ODDS * excess_odds**inverse_temperature
        top, factor = np.float32(odds / (1 + odds)), np.float32(1 / (1 + odds) / remainder)
        for column in range(len(probabilities)):
            rescaled = probabilities[column] * factor
            probabilities[column] = rescaled if probabilities[column] <= threshold else top


def compute_log_priors(class_counts: Array) -> dict[str, Array]:
    """Return the components "prior" (log counts) and "unused" (a penalty), shape (n_classes,).

    The unused codes share the Good-Turing probability that the next firm has a new code, which is
    about the fraction of firms that are the only one in their class.
    """
    is_unused, singleton_count = class_counts == 0, np.sum(class_counts == 1)
    new_code_odds = (singleton_count + 0.5) / (class_counts.sum() - singleton_count + 0.5)
    pseudocount = new_code_odds * (class_counts.sum() + 0.5) / max(is_unused.sum(), 1)
    return {
        "prior": np.log(class_counts + 0.5).astype(np.float32),
        "unused": (is_unused * np.log(min(pseudocount / 0.5, 1))).astype(np.float32),
    }


def fit_bucket_priors(
    class_counts: Array, firm_rows: SparseRows, term_count: int
) -> tuple[dict[str, Array], Array]:
    """Return `compute_log_priors` with shape (n_buckets, n_classes), and the terms that firms use.

    A firm with a new code is assumed equally likely in each bucket, so the odds of a new code rise
    in buckets that few of `firm_rows` reach. Each firm's bucket is computed leave-one-out.
    """
    indices = firm_rows.indices[: firm_rows.offsets[-1]]
    firm_counts = np.bincount(indices[indices >= 0], minlength=term_count)
    buckets = compute_oov_buckets(tuple(firm_rows), firm_counts > 1)
    bucket_counts = np.bincount(buckets, minlength=_OOV_BUCKET_COUNT)
    tail_counts = bucket_counts[::-1].cumsum()[::-1] + 0.5
    log_odds_ratios = np.log(np.maximum(bucket_counts.mean() / tail_counts, 1), dtype=np.float32)
    priors = {
        name: np.tile(prior, (_OOV_BUCKET_COUNT, 1))
        for name, prior in compute_log_priors(class_counts).items()
    }
    priors["unused"] += np.outer(log_odds_ratios, class_counts == 0)
    return priors, firm_counts > 0


@kernel
def compute_oov_buckets(rows: tuple, seen_in_training: Array) -> Array:
    """Return the OOV bucket of each of `rows`, the fields of a `SparseRows`."""
    offsets, indices, values, spans = rows
    buckets = np.empty(len(offsets) - 1, np.int64)
    for row in range(len(buckets)):
        oov_ratio = 0.0
        for entry in range(offsets[row], offsets[row + 1]):
            if spans[entry, 1] and (indices[entry] < 0 or not seen_in_training[indices[entry]]):
                oov_ratio += values[entry] ** 2
        buckets[row] = min(int(oov_ratio * _OOV_BUCKET_COUNT), _OOV_BUCKET_COUNT - 1)
    return buckets
