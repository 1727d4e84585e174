"""`TextCoder`: the scikit-learn estimator of the text model."""

import re
from collections import Counter
from collections.abc import Mapping, MutableMapping, Sequence
from functools import cache
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.exceptions import NotFittedError
from sklearn.utils import Tags, check_random_state
from threadpoolctl import ThreadpoolController

from classifier.exceptions import ModelLoadError, translate_load_errors
from classifier.serialization import bytes_to_array, pack_artifact, unpack_artifact
from classifier.text._numba import Array
from classifier.text.hyperparameters import TextHyperparameters
from classifier.text.inputs import (
    CategoryColumns,
    CategoryEncoder,
    TextInputs,
    encode_codes,
    get_column_names,
    parse_column,
    parse_inputs,
)
from classifier.text.linear import group_by_prefix
from classifier.text.model import FittedTextModel
from classifier.text.preprocessing import (
    RECIPE_KEYS,
    Recipe,
    check_language,
    is_informative,
    normalize_text,
    split_phrases,
    stem_words,
)
from classifier.text.pretrained import WordVectors, load_word_vectors
from classifier.text.tokenizer import format_line
from classifier.text.training import TextDataset, TextTrainer
from classifier.text.tuning import tune_and_fit
from classifier.text.vocabulary import VocabularyCoverage

_CHUNK_SIZE = 128  # samples, whose logits stay in the CPU cache
_DEFAULT_RECIPE = Recipe()
_RAW_WORD = re.compile(r"[^\s!-/:-@\[-`{-~‐-‧«»]+")
_get_threadpool_controller = cache(ThreadpoolController)


class TextCoder(ClassifierMixin, BaseEstimator):
    """Predicts codes from a firm's description, name and categories, with built-in tuning.

    `recipe` adds preprocessing steps, `loss` is "softmax" or "ova" (one versus all), and
    `pretrained` is a directory or "off", overriding FINBINS_PRETRAINED. With another coder's
    `settings_` as `settings`, it fits once without a search; `{}` selects the defaults.

    In every method, `texts` is a sequence of descriptions or a pandas or Polars data frame. A
    frame's column `description` (or `text`) holds the descriptions, `name` the names, and any other
    column a category. A single column with any name but `name` holds the descriptions.

    >>> coder = TextCoder(pretrained="off").fit(["retail bank", "life insurer"], ["64", "65"])
    >>> coder.predict(["banking"]).tolist()
    ['64']
    """

    def __init__(
        self,
        language: str = "english",
        random_state: Any = 0,
        *,
        recipe: Recipe | None = None,
        loss: str = "softmax",
        pretrained: str | None = None,
        settings: Mapping[str, Any] | None = None,
    ) -> None:
        self.language = language
        self.random_state = random_state
        self.recipe = recipe
        self.loss = loss
        self.pretrained = pretrained
        self.settings = settings

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.string = tags.input_tags.one_d_array = tags.input_tags.allow_nan = True
        tags.input_tags.two_d_array = False
        return tags

    def fit(
        self,
        texts: Any,
        codes: Any,
        categories: Any = None,
        *,
        names: Any = None,
        phrases: Sequence[tuple[str, str]] | None = None,
    ) -> Self:
        """Fit on coded firms, on the scheme's (code, phrase) pairs in `phrases`, or on both.

        `codes` and `names` have one value per text. `categories` is a mapping of names to columns,
        a data frame or a 2-D array. Raises `PretrainedModelError` if that model is unavailable.
        """
        check_language(self.language)
        if self.loss not in ("softmax", "ova"):
            raise ValueError(f'loss must be "softmax" or "ova", got {self.loss!r}.')
        descriptions, names, columns = parse_inputs(texts, categories, names)
        codes = parse_column(codes, "codes", len(descriptions))
        phrases = split_phrases(phrases or ())
        classes, labels = encode_codes([*codes, *(code for code, _ in phrases)])
        encoder = CategoryEncoder.from_columns(columns)
        lines = self._format_lines(descriptions, names)
        lines += self._format_lines([phrase for _, phrase in phrases], None)
        encoded = encoder.encode_columns(columns, len(codes))
        dataset = TextDataset(
            np.array(lines, object),
            np.vstack([encoded, encoder.encode_columns({}, len(phrases))]),
            labels,
            is_phrase=np.arange(len(labels)) >= len(codes),
        )
        trainer = TextTrainer(
            group_by_prefix([str(code) for code in classes]),
            encoder.value_count,
            load_word_vectors(self.pretrained),
            one_versus_all=self.loss == "ova",
            seed=int(check_random_state(self.random_state).randint(2**31)),
        )
        # One BLAS thread gives the same rounding on any number of cores.
        with _get_threadpool_controller().limit(limits=1):
            params, components = tune_and_fit(trainer, dataset, self.settings)
        words = components.words
        stems = words if self.recipe and self.recipe.stem else stem_words(words, self.language)
        self._set_fitted_state(components.to_model(params), classes, encoder, stems)
        self._frame_columns = get_column_names(texts)
        return self

    def predict_proba(
        self, texts: Any, categories: Any = None, *, names: Any = None
    ) -> NDArray[np.float32]:
        """Return probabilities of shape (n_samples, n_classes), in the order of `classes_`."""
        descriptions, names, columns = self._parse_inputs(texts, categories, names)
        return self._compute_probabilities(self._format_lines(descriptions, names), columns)

    def predict_proba_and_known_share(
        self, texts: Any, categories: Any = None, *, names: Any = None
    ) -> tuple[NDArray[np.float32], NDArray[np.float64]]:
        """Return `predict_proba` and `known_share`, preprocessing the texts only once."""
        descriptions, names, columns = self._parse_inputs(texts, categories, names)
        lines = self._format_lines(descriptions, names)
        probabilities = self._compute_probabilities(lines, columns)
        if self.recipe:
            lines = self._format_lines(descriptions, names, use_recipe=False)
        return probabilities, self._compute_coverage(lines)

    def suggest(
        self, texts: Any, categories: Any = None, *, names: Any = None, count: int = 5
    ) -> tuple[Array, NDArray[np.float32]]:
        """Return the `count` likeliest codes of each text, best first, and their probabilities.

        Both have shape (n_samples, min(count, n_classes)).
        """
        if count < 1:
            raise ValueError(f"count must be at least 1, got {count}.")
        descriptions, names, columns = self._parse_inputs(texts, categories, names)
        lines = self._format_lines(descriptions, names)
        encoded = self._encoder.encode_columns(columns, len(lines))
        if len(lines) <= _CHUNK_SIZE:
            labels, probabilities = self._model.predict_top_k(lines, encoded, count)
        else:
            chunks = (slice(i, i + _CHUNK_SIZE) for i in range(0, len(lines), _CHUNK_SIZE))
            results = [self._model.predict_top_k(lines[c], encoded[c], count) for c in chunks]
            labels, probabilities = map(np.concatenate, zip(*results, strict=True))
        return self.classes_.take(labels), probabilities

    def predict(self, texts: Any, categories: Any = None, *, names: Any = None) -> Array:
        """Return the likeliest code of each text, shape (n_samples,)."""
        return self.suggest(texts, categories, names=names, count=1)[0][:, 0]

    def known_share(self, texts: Any, names: Any = None) -> NDArray[np.float64]:
        """Return the fraction of each text's informative words seen in training; NaN for none."""
        descriptions, names, _ = self._parse_inputs(texts, None, names)
        return self._compute_coverage(self._format_lines(descriptions, names, use_recipe=False))

    def telling_words(self, text: str, code: str, name: str = "") -> list[tuple[str, float]]:
        """Return the words of `name` and `text` that support `code`, by descending importance.

        A word's importance is the log ratio of the code's probability for that word alone to its
        probability for an empty text, times the square root of the word's count.
        """
        self._check_fitted()
        counts: Counter[str] = Counter()
        spellings: dict[str, str] = {}
        for raw_word in _RAW_WORD.findall(f"{name or ''} {text or ''}"):
            words = _DEFAULT_RECIPE.split_words(raw_word)
            for word in words:
                if is_informative(word, self.language):
                    counts[word] += 1
                    spellings.setdefault(word, raw_word.lower() if len(words) == 1 else word)
        labels = np.flatnonzero(self.classes_ == code)
        if not len(labels):
            return []
        logs = np.log(self.predict_proba(["", *counts])[:, labels[0]])
        importances = (logs[1:] - logs[0]) * np.sqrt(list(counts.values()))
        pairs = zip(spellings.values(), importances.tolist(), strict=True)
        return sorted((pair for pair in pairs if pair[1] > 0), key=lambda pair: -pair[1])

    def to_bytes(self, shared: MutableMapping[str, bytes] | None = None) -> bytes:
        """Serialize the model. Its word vectors go in `shared`, if given, once for many models."""
        self._check_fitted()
        word_vectors = self._model.word_vectors
        header = {
            "language": self.language,
            "recipe": RECIPE_KEYS.to_dict(self.recipe or _DEFAULT_RECIPE),
            "loss": self.loss,
            "settings": self.settings_,
            "classes": self.classes_.tolist(),
            "categories": self._encoder.values,
            "stems": " ".join(sorted(self._coverage.stems)),
            "word_vectors": word_vectors and word_vectors.name,
        }
        arrays = self._model.to_arrays()
        if word_vectors and shared is None:
            arrays["word_vectors"] = bytes_to_array(word_vectors.to_bytes())
        elif word_vectors and shared is not None:
            shared[word_vectors.name] = word_vectors.to_bytes()
        return pack_artifact(header, arrays)

    @classmethod
    @translate_load_errors()
    def from_bytes(cls, data: bytes, shared: Mapping[str, bytes] | None = None) -> Self:
        """Invert `to_bytes`, or raise `ModelLoadError`. It needs no pretrained model."""
        header, arrays = unpack_artifact(data)
        word_vectors = None
        if (name := header["word_vectors"]) and not (word_vectors := WordVectors.get_loaded(name)):
            if "word_vectors" in arrays:
                word_vectors = WordVectors.from_bytes(arrays["word_vectors"].tobytes())
            elif shared is None:
                raise ModelLoadError(f"The model was stored without {name}: pass it in `shared`.")
            else:
                word_vectors = WordVectors.from_bytes(shared[name])
        recipe = RECIPE_KEYS.from_dict(header["recipe"])
        coder = cls(
            header["language"],
            recipe=None if recipe == _DEFAULT_RECIPE else recipe,
            loss=header["loss"],
        )
        params = TextHyperparameters.from_settings(header["settings"])
        coder._set_fitted_state(
            FittedTextModel.from_arrays(arrays, params, word_vectors),
            np.array(header["classes"]),
            CategoryEncoder(header["categories"]),
            header["stems"].split(),
        )
        return coder

    def _set_fitted_state(
        self, model: FittedTextModel, classes: Array, encoder: CategoryEncoder, stems: list[str]
    ) -> None:
        self.classes_, self.settings_ = classes, model.params.to_settings()
        self._model, self._encoder = model, encoder
        self._coverage = VocabularyCoverage(stems, self.language)
        self._frame_columns = []

    def _check_fitted(self) -> None:
        if not hasattr(self, "_model"):
            raise NotFittedError("This TextCoder is not fitted yet. Call `fit` first.")

    def _parse_inputs(self, texts: Any, categories: Any, names: Any) -> TextInputs:
        """Parse prediction inputs. A frame's columns must match those of `fit`, in any order."""
        self._check_fitted()
        inputs = parse_inputs(texts, categories, names)
        if hasattr(texts, "columns"):
            frame_columns, (_, _, columns) = get_column_names(texts), inputs
            missing = [name for name in self._frame_columns if name not in frame_columns]
            unexpected = [
                n for n in frame_columns if n in columns and n not in self._encoder.values
            ]
            if missing or unexpected:
                raise ValueError(
                    "The columns of texts differ from those passed to fit: "
                    f"missing {missing}, unexpected {unexpected}."
                )
        return inputs

    def _format_lines(
        self, descriptions: Sequence[Any], names: Sequence[Any] | None, use_recipe: bool = True
    ) -> list[bytes]:
        recipe = self.recipe if use_recipe else None
        preprocess = recipe.build_preprocessor(self.language) if recipe else normalize_text
        if names is None:
            return [format_line(b"", preprocess(text)) for text in descriptions]
        fields = map(preprocess, names), map(preprocess, descriptions)
        return list(map(format_line, *fields, strict=True))

    def _compute_probabilities(
        self, lines: list[bytes], columns: CategoryColumns
    ) -> NDArray[np.float32]:
        encoded = self._encoder.encode_columns(columns, len(lines))
        probabilities = np.empty((len(lines), len(self.classes_)), np.float32)
        for start in range(0, len(lines), _CHUNK_SIZE):
            chunk = slice(start, start + _CHUNK_SIZE)
            self._model.predict_proba(lines[chunk], encoded[chunk], out=probabilities[chunk])
        return probabilities

    def _compute_coverage(self, lines: list[bytes]) -> NDArray[np.float64]:
        ratios = np.empty(len(lines))
        for start in range(0, len(lines), _CHUNK_SIZE):
            chunk = slice(start, start + _CHUNK_SIZE)
            ratios[chunk] = self._coverage.compute_ratios(lines[chunk])
        return ratios
