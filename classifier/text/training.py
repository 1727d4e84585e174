"""Fits the component models for fixed hyperparameters, and stacks them into one model."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from classifier.text._numba import Array
from classifier.text.embeddings import (
    EmbeddingComponents,
    EmbeddingHead,
    fit_embedding_components,
)
from classifier.text.hyperparameters import TextHyperparameters
from classifier.text.linear import TermScores, TrainingTargets, compress_weights, fit_sgd
from classifier.text.model import (
    FittedTextModel,
    compute_log_priors,
    compute_oov_buckets,
    fit_bucket_priors,
)
from classifier.text.pretrained import WordVectors
from classifier.text.tokenizer import tokenize_lines
from classifier.text.vocabulary import FittedVocabulary, SparseRows, Vocabulary, fit_vocabulary

MAX_VOCABULARY_BYTES = 40_000_000  # of text; the vocabulary is fitted on a subsample above this
MAX_FULL_RATE_SAMPLES = 20_000  # More samples add more gradient noise, so they get a lower rate.
_MAX_WEIGHTS = 300_000_000  # features times classes, four bytes each during training
_MAX_FEATURES = 600_000
_MAX_EMBEDDED_SAMPLES = 60_000
_KEEP_THRESHOLD = 0.33  # of `compress_weights`, at a learning rate of 1
_UNUSED_CODE_PHRASE_WEIGHT = 3.0  # A code with no firm is trained on its few phrases alone.
_UNUSED_CODE_SHRINKAGE = 0.5  # on the inverse temperature, which no validation firm can calibrate
_WEIGHT_GROWTH_PER_MARGIN = 0.1
_LONG_TEXT_BYTES = 200
_CHUNK_SIZE = 4096  # samples


@dataclass(frozen=True)
class TextDataset:
    """Preprocessed samples: firms' texts and the scheme's phrases."""

    lines: Array  # of bytes objects, from `format_line`
    categories: Array
    labels: Array
    is_phrase: Array

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: Array | slice) -> TextDataset:
        return TextDataset(
            self.lines[index], self.categories[index], self.labels[index], self.is_phrase[index]
        )

    @cached_property
    def byte_count(self) -> int:
        return sum(map(len, self.lines))

    @cached_property
    def has_long_texts(self) -> bool:
        """Whether most of the bytes are in long lines."""
        lengths = np.fromiter(map(len, self.lines), np.int64, len(self))
        return bool(2 * lengths[lengths > _LONG_TEXT_BYTES].sum() > self.byte_count)

    def vectorize_lines(
        self, vocabulary: Vocabulary, params: TextHyperparameters
    ) -> tuple[Array, SparseRows]:
        """Return the concatenated lines, and their TF-IDF rows."""
        terms = tokenize_lines(self.lines, params.name_weight, params.position_decay)
        return terms.data, vocabulary.vectorize_terms(terms, self.categories)

    def draw_subsample(self, max_size: int, rng: np.random.Generator) -> TextDataset:
        """Return at most `max_size` samples, dropping those of frequent classes first."""
        if len(self) <= max_size:
            return self
        sort_keys = rng.random(len(self)) * np.bincount(self.labels)[self.labels]
        return self[np.sort(np.argpartition(sort_keys, max_size)[:max_size])]


@dataclass(frozen=True)
class ComponentModels:
    """The result of one fit, before stacking."""

    words: list[str]  # of the vocabulary
    linear_model: FittedTextModel
    priors: Mapping[str, Array]  # from `fit_bucket_priors`
    class_counts: Array  # of firms
    word_vectors: WordVectors | None = None
    embedding_components: EmbeddingComponents | None = None

    def predict_logits(self, dataset: TextDataset) -> dict[str, Array]:
        """Return the logits of each component, shape (n_samples, n_classes)."""
        linear = self.linear_model
        data, rows = dataset.vectorize_lines(linear.vocabulary, linear.params)
        buckets = compute_oov_buckets(tuple(rows), linear.seen_in_training)
        logits = {name: prior[buckets] for name, prior in self.priors.items()}
        logits["words"] = np.log(linear.predict_proba(dataset.lines.tolist(), dataset.categories))
        if self.embedding_components and self.word_vectors:
            embeddings = self.word_vectors.embed_rows(data, rows)
            logits |= self.embedding_components.predict_logits(embeddings)
        return logits

    def to_model(self, params: TextHyperparameters) -> FittedTextModel:
        """Stack the components with the weights and temperature in `params`."""
        components, scores = self.embedding_components, self.linear_model.term_scores
        weights = params.stacking_weights if components else params.linear_weights
        shrinkage = np.where(self.class_counts, 1, _UNUSED_CODE_SHRINKAGE).astype(np.float32)
        return FittedTextModel(
            params,
            self.linear_model.vocabulary,
            scores._replace(scales=scores.scales * np.float32(weights["words"])),
            self.word_vectors,
            components.to_head(weights) if components else EmbeddingHead.create_empty(),
            self.linear_model.seen_in_training,
            np.sum([weights[name] * prior for name, prior in self.priors.items()], axis=0),
            shrinkage * params.inverse_temperature,
        )


@dataclass(frozen=True)
class TextTrainer:
    """The inputs that stay fixed while tuning varies the hyperparameters and the samples."""

    prefix_groups: Array
    category_value_count: int
    word_vectors: WordVectors | None
    one_versus_all: bool
    seed: int

    def fit_components(self, dataset: TextDataset, params: TextHyperparameters) -> ComponentModels:
        rng, targets = np.random.default_rng(self.seed), self._build_targets(dataset, params)
        max_size = len(dataset) * MAX_VOCABULARY_BYTES // dataset.byte_count + 1
        subsample = dataset.draw_subsample(max_size, rng)
        fitted = fit_vocabulary(
            tokenize_lines(subsample.lines, params.name_weight, params.position_decay),
            self.category_value_count,
            min(_MAX_WEIGHTS // len(targets.class_counts), _MAX_FEATURES),
            params,
        )
        vocabulary, class_counts = fitted.vocabulary, targets.class_counts
        _, firm_rows = subsample[~subsample.is_phrase].vectorize_lines(vocabulary, params)
        priors, seen_in_training = fit_bucket_priors(class_counts, firm_rows, len(vocabulary.keys))
        del firm_rows  # Free it before SGD allocates the weights.
        linear_model = FittedTextModel(
            params,
            vocabulary,
            self._fit_term_scores(dataset, targets, fitted, params, rng),
            word_vectors=None,
            embedding_head=EmbeddingHead.create_empty(),
            seen_in_training=seen_in_training,
            biases=np.zeros_like(priors["prior"]),
            inverse_temperatures=np.ones_like(targets.biases[0]),
        )
        if not (self.word_vectors and params.stacking_weights):
            return ComponentModels(fitted.words, linear_model, priors, class_counts)

        subsample = dataset.draw_subsample(_MAX_EMBEDDED_SAMPLES, rng)
        chunks = (subsample[i : i + _CHUNK_SIZE] for i in range(0, len(subsample), _CHUNK_SIZE))
        embeddings = [
            self.word_vectors.embed_rows(*chunk.vectorize_lines(vocabulary, params))
            for chunk in chunks
        ]
        components = fit_embedding_components(
            np.concatenate(embeddings),
            self._build_targets(subsample, params),
            "network" in params.stacking_weights,
            rng,
        )
        return ComponentModels(
            fitted.words, linear_model, priors, class_counts, self.word_vectors, components
        )

    def _fit_term_scores(
        self,
        dataset: TextDataset,
        targets: TrainingTargets,
        fitted: FittedVocabulary,
        params: TextHyperparameters,
        rng: np.random.Generator,
    ) -> TermScores:
        learning_rate = params.learning_rate * min(MAX_FULL_RATE_SAMPLES / len(dataset), 1) ** 0.25
        weights = fit_sgd(
            lambda chunk: dataset[chunk].vectorize_lines(fitted.vocabulary, params)[1][:3],
            targets,
            fitted.term_feature_matrix,
            fitted.document_frequencies,
            learning_rate=learning_rate,
            epoch_count=math.ceil(_choose_epoch_count(dataset) * params.epoch_multiplier),
            prefix_sharing=params.prefix_sharing,
            one_versus_all=self.one_versus_all,
            rng=rng,
            margin=params.margin,
        )
        # Rescale, so that the default stacking weights suit any margin.
        weights /= 1 + _WEIGHT_GROWTH_PER_MARGIN * params.margin
        keep_threshold = _KEEP_THRESHOLD * learning_rate**0.5
        return compress_weights(weights, fitted.term_feature_matrix, keep_threshold)

    def _build_targets(self, dataset: TextDataset, params: TextHyperparameters) -> TrainingTargets:
        labels, is_phrase = dataset.labels, dataset.is_phrase
        class_count = self.prefix_groups.shape[1]
        class_counts = np.bincount(labels[~is_phrase], minlength=class_count)
        firm_biases = np.sum(list(compute_log_priors(class_counts).values()), axis=0)
        phrase_biases = np.log(np.bincount(labels[is_phrase], minlength=class_count) + 0.5)
        phrase_weights = np.where(
            class_counts > 0, params.phrase_weight, _UNUSED_CODE_PHRASE_WEIGHT
        )
        return TrainingTargets(
            labels,
            np.where(is_phrase, phrase_weights[labels], 1).astype(np.float32),
            is_phrase.astype(np.int64),
            np.array([firm_biases, phrase_biases], np.float32),
            class_counts,
            self.prefix_groups,
        )


def _choose_epoch_count(dataset: TextDataset) -> int:
    """Return 8 for 0.5 MB of text, 2 for 50 MB and 1 for 500 MB; at most 3 for long texts."""
    max_count = 3 if dataset.has_long_texts else 8
    return int(np.clip(round(6.5 * (dataset.byte_count / 1e6) ** -0.3), 1, max_count))
