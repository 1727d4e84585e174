"""Compares each compiled kernel with a plain reference implementation."""

from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse
from scipy.special import expit, softmax
from sklearn.preprocessing import normalize

from classifier.text.embeddings import (
    EmbeddingHead,
    add_embedding_logits,
    add_product,
    fit_mlp,
    quantize_matrix,
)
from classifier.text.hyperparameters import TextHyperparameters
from classifier.text.linear import (
    TrainingTargets,
    compress_weights,
    compute_linear_logits,
    fit_sgd,
    group_by_prefix,
)
from classifier.text.pretrained import WordVectors
from classifier.text.tokenizer import MAX_NGRAMS_PER_WORD, format_line, hash_ngrams, tokenize_lines
from classifier.text.vocabulary import VocabularyCoverage, fit_vocabulary

WORDS = st.lists(st.text("abя银", min_size=1, max_size=7), max_size=12)
quick = settings(derandomize=True, deadline=None, max_examples=50)


def hash_fnv1a(text):
    key = 0xCBF29CE484222325
    for byte in text.encode():
        key = (key ^ byte) * 0x100000001B3 % 2**64
    return key - 2**64 * (key >= 2**63)


def build_targets(labels, codes):
    return TrainingTargets(
        labels,
        sample_weights=np.ones(len(labels), np.float32),
        is_phrase=np.zeros(len(labels), np.int64),
        biases=np.full((1, len(codes)), -np.log(len(codes)), np.float32),
        class_counts=np.bincount(labels),
        prefix_groups=group_by_prefix(codes),
    )


def format_lines(texts):
    return [format_line(b"", text.encode()) for text in texts]


def vectorize_texts(texts):
    terms = tokenize_lines(format_lines(texts), 1.0, 0.0)
    fitted = fit_vocabulary(terms, 0, 3000, TextHyperparameters())
    rows = fitted.vocabulary.vectorize_terms(terms, np.empty((len(texts), 0), np.int32))
    return terms.data, fitted, rows


@quick
@given(st.lists(WORDS, min_size=1, max_size=4))
def test_tokenize_lines_counts_distinct_words_and_bigrams(rows):
    terms = tokenize_lines(format_lines(map("  ".join, rows)), 1.0, 0.0)
    for words, (start, end) in zip(rows, pairwise(terms.offsets), strict=True):
        keys, counts = terms.keys[start:end], terms.counts[start:end]
        is_word = terms.spans[start:end, 1] > 0
        word_counts = dict(zip(keys[is_word], counts[is_word], strict=True))
        assert word_counts == Counter(map(hash_fnv1a, words))
        bigram_counts = Counter(pairwise(["", *words, ""])) if words else {}
        assert sorted(counts[~is_word]) == sorted(bigram_counts.values())


@quick
@given(st.text("abя银", min_size=1, max_size=12))
def test_hash_ngrams_counts_characters_not_bytes(word):
    keys, padded = np.empty(MAX_NGRAMS_PER_WORD, np.int64), f" {word} "
    data = np.frombuffer(word.encode(), np.uint8)
    count = hash_ngrams(data, 0, len(data), keys)
    ngrams = [padded[i : i + n] for n in (3, 4, 5) for i in range(len(padded) - n + 1)]
    assert sorted(keys[:count]) == sorted(map(hash_fnv1a, ngrams))


@quick
@given(
    st.lists(st.lists(st.sets(st.sampled_from(["bank", "farm", "zzyx", "qwrt", "ltd", "the"])))),
    st.sampled_from([4, 2**18]),
)
def test_coverage_is_independent_of_cache_size_and_earlier_batches(batches, cache_size):
    coverage = VocabularyCoverage(["bank", "farm", "ltd"], "english", cache_size)
    for batch in batches:
        expected = [
            len(words & {"bank", "farm"}) / (len(words - {"ltd", "the"}) or np.nan)
            for words in batch
        ]
        ratios = coverage.compute_ratios(format_lines(" ".join(sorted(words)) for words in batch))
        np.testing.assert_array_equal(ratios, expected)


@pytest.mark.parametrize("one_versus_all", [False, True])
@pytest.mark.parametrize("document_frequency", [0.0, 1.0])
@pytest.mark.parametrize("margin", [0.0, 2.0])
def test_fit_sgd_matches_reference_with_or_without_term_cache(
    one_versus_all, document_frequency, margin
):
    rng = np.random.default_rng(0)
    values, labels = rng.random((60, 3), np.float32), rng.integers(4, size=60)
    term_feature_matrix = np.kron(np.eye(3), [0.6, 0.3]).astype(np.float32)
    targets = build_targets(labels, ["11", "12", "21", "22"])

    def load_rows(rows):
        return np.arange(len(rows) + 1) * 3, np.tile(np.arange(3), len(rows)), values[rows].ravel()

    weights = fit_sgd(
        load_rows,
        targets,
        sparse.csr_array(term_feature_matrix),
        np.full(3, document_frequency),
        learning_rate=1.5,
        epoch_count=1,
        prefix_sharing=0.5,
        one_versus_all=one_versus_all,
        rng=np.random.default_rng(1),
        margin=margin,
    )

    expected, same_prefix = np.zeros((6, 4)), np.kron(np.eye(2), np.ones((2, 2)))
    for step, row in enumerate(np.random.default_rng(1).permutation(60)):
        features = values[row] @ term_feature_matrix
        logits = features @ expected + targets.biases[0] - margin * np.eye(4)[labels[row]]
        error = (expit if one_versus_all else softmax)(logits)
        error[labels[row]] -= 1
        expected -= (1 - step / 60) * np.outer(features, error + 0.5 * same_prefix @ error)
    np.testing.assert_allclose(weights, expected, atol=1e-3)


@pytest.mark.parametrize("max_dense_bytes", [0, 70, 10**6])
def test_compute_linear_logits_matches_matrix_product(max_dense_bytes):
    data, fitted, rows = vectorize_texts(["retail bank", "retail banking", "bank of banks"])
    matrix, vocabulary = fitted.term_feature_matrix, fitted.vocabulary
    weights = np.random.default_rng(0).normal(0, 3, (matrix.shape[1], 7)).astype(np.float32)
    logits = np.empty((3, 7), np.float32)
    scores = compress_weights(weights, matrix, 0.0).to_kernel_arrays(7, max_dense_bytes)
    compute_linear_logits(
        logits, data, tuple(rows), scores, vocabulary.ngram_table, len(vocabulary.keys)
    )
    tfidf = sparse.csr_array((rows.values, rows.indices, rows.offsets), shape=(3, matrix.shape[0]))
    np.testing.assert_allclose(logits, tfidf @ matrix @ weights, atol=0.08)


@quick
@given(st.integers(1, 5), st.integers(0, 11), st.integers(1, 150))
def test_add_product_matches_numpy_and_is_independent_of_batch(row_count, inner_size, column_count):
    rng = np.random.default_rng(0)
    vectors = rng.random((row_count, inner_size), np.float32)
    matrix = rng.random((inner_size, column_count), np.float32)
    batched, row_by_row = np.ones((2, row_count, column_count), np.float32)
    add_product(batched, vectors, quantize_matrix(matrix))
    for row in range(row_count):
        add_product(row_by_row[row : row + 1], vectors[row : row + 1], quantize_matrix(matrix))
    np.testing.assert_allclose(batched, 1 + vectors @ matrix, rtol=1e-4)
    assert (batched == row_by_row).all()


def test_embed_rows_splits_words_into_longest_pieces():
    word_vectors = WordVectors.from_pieces(["ban", "bank", "##ing", "##i", "ing"], np.eye(5))
    data, _, rows = vectorize_texts(["bank", "banking", "bankx"])
    expected = [[0, 1, 0, 0, 0], [0, 0.5**0.5, 0.5**0.5, 0, 0], [0] * 5]
    np.testing.assert_allclose(word_vectors.embed_rows(data, rows), expected, atol=1e-6)


def test_add_embedding_logits_matches_reference_and_skips_zero_embeddings():
    rng = np.random.default_rng(0)
    shapes = [6, (6, 5), (6, 9), (9, 5), (3, 6)]
    *arrays, embeddings = (rng.normal(0, 0.3, shape).astype(np.float32) for shape in shapes)
    head, logits = EmbeddingHead(*arrays), np.zeros((3, 5), np.float32)
    embeddings = normalize(embeddings) * np.float32([[1], [1], [0]])
    centered = normalize(embeddings - head.mean) * [[1], [1], [0]]
    add_embedding_logits(logits, embeddings, head.to_kernel_arrays())
    mlp_logits = np.maximum(centered @ head.hidden_weights, 0) @ head.output_weights
    np.testing.assert_allclose(logits, centered @ head.linear_weights + mlp_logits, atol=1e-4)


def test_fit_mlp_learns_xor():
    rng = np.random.default_rng(0)
    embeddings = normalize(rng.normal(size=(2000, 2))).astype(np.float32)
    labels = (embeddings.prod(axis=1) > 0).astype(np.int64)
    hidden_weights, output_weights = fit_mlp(embeddings, build_targets(labels, ["1", "2"]), rng)
    logits = np.maximum(embeddings @ hidden_weights, 0) @ output_weights
    assert np.mean(logits.argmax(axis=1) == labels) > 0.95
