"""The peer for the text model: fastText on one thread, with categories as tokens, as at INSEE."""

import re
import sys
import tempfile
import unicodedata
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import fasttext
import numpy as np
from numpy.typing import NDArray

from benchmarks.text_data import CodedTexts

CategoryColumns = Mapping[str, Sequence[str | None]] | None

_WORD = re.compile("[a-z0-9]+")


class FastTextParams(NamedTuple):
    """Hyperparameters, under fastText's own names."""

    loss: str
    lr: float
    epoch: int
    minn: int = 3
    wordNgrams: int = 2


def tune_fasttext(train: CodedTexts, best: FastTextParams) -> FastTextParams:
    """Search from `best` by coordinate descent, on top-1 accuracy of a fifth of `train`."""
    training, validation = train.split_validation()

    def measure_accuracy(params: FastTextParams) -> float:
        codes = FastText(params).fit(*training).suggest(validation.texts, validation.categories)[0]
        accuracy = float(np.mean(codes[:, 0] == np.array(validation.codes)))
        print(f"{params}: {accuracy:.1%}", file=sys.stderr)
        return accuracy

    best_accuracy = measure_accuracy(best)
    choices: dict[str, list[Any]] = {
        "minn": [best.minn + 1, best.minn - 1],
        "lr": [best.lr * 2, best.lr / 2],
        "wordNgrams": [best.wordNgrams + 1, max(best.wordNgrams - 1, 1)],
        "epoch": [best.epoch * 3 // 2],
    }
    for name, values in choices.items():
        for value in values:
            candidate = best._replace(**{name: value})
            with suppress(RuntimeError):  # fastText raises when too high a rate diverges.
                if (accuracy := measure_accuracy(candidate)) > best_accuracy:
                    best, best_accuracy = candidate, accuracy
                    break
    return best


class FastText:
    def __init__(self, params: FastTextParams) -> None:
        self.params = params
        self.tokens: dict[tuple[str, str | None], str] = {}

    def fit(
        self, texts: Sequence[str], codes: Sequence[str], categories: CategoryColumns
    ) -> FastText:
        # Short tokens, because long ones swamp a short text with their own character n-grams.
        for name, column in (categories or {}).items():
            for value in dict.fromkeys(column):
                self.tokens[name, value] = f" Q{len(self.tokens)}"
        lines = zip(codes, self._format_lines(texts, categories), strict=True)
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, "rows.txt")
            path.write_text("".join(f"__label__{code} {line}\n" for code, line in lines))
            size_params = {"dim": 100, "maxn": 6, "bucket": 500_000}
            self.model = fasttext.train_supervised(
                str(path), **size_params, **self.params._asdict(), thread=1, verbose=0
            )
        return self

    def predict_raw(self, texts: Sequence[str], categories: CategoryColumns) -> Any:
        """Return fastText's unconverted output. Only this is timed."""
        return self.model.predict(self._format_lines(texts, categories), k=5)

    def suggest(self, texts: Sequence[str], categories: CategoryColumns) -> tuple[NDArray, NDArray]:
        labels, probabilities = self.predict_raw(texts, categories)
        return np.char.replace(np.array(labels), "__label__", ""), np.array(probabilities)

    def _format_lines(self, texts: Sequence[str], categories: CategoryColumns) -> list[str]:
        ascii_texts = (
            unicodedata.normalize("NFKD", text).encode("ascii", "ignore") for text in texts
        )
        lines = [" ".join(_WORD.findall(text.decode().lower())) for text in ascii_texts]
        for name, column in (categories or {}).items():
            lines = [a + self.tokens.get((name, b), "") for a, b in zip(lines, column, strict=True)]
        return lines
