"""Coded texts for the text benchmark: the public data sets, and synthetic ones of any size."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray


class CodedTexts(NamedTuple):
    texts: list[str]
    codes: list[str]
    categories: dict[str, list[str | None]] | None

    def select_rows(self, rows: NDArray[np.intp]) -> CodedTexts:
        columns = {n: [column[i] for i in rows] for n, column in (self.categories or {}).items()}
        texts, codes = [self.texts[i] for i in rows], [self.codes[i] for i in rows]
        return CodedTexts(texts, codes, columns or None)

    def split_validation(self) -> tuple[CodedTexts, CodedTexts]:
        """Return the training rows, and every fifth row for validation."""
        mask = np.arange(len(self.texts)) % 5 == 0
        return self.select_rows(np.flatnonzero(~mask)), self.select_rows(np.flatnonzero(mask))


def load_dataset(directory: Path, name: str, split: str, max_rows: int | None = None) -> CodedTexts:
    rows = pl.read_csv(directory / f"data/text/{name}.csv.gz", infer_schema=False)
    rows = rows.filter(split=split)[:max_rows]
    categories = rows.drop("id", "text", "code", "split").to_dict(as_series=False)
    return CodedTexts(rows["text"].to_list(), rows["code"].to_list(), categories or None)


def generate_texts(row_count: int, seed: int, code_count: int = 732) -> CodedTexts:
    """Return texts of 3 to 12 synthetic words: the code's, its division's, and any of 300,000.

    Codes and words follow Zipf's law, and one code in twenty is wrong.
    """
    language_rng = np.random.default_rng(0)
    syllables = np.array([a + b for a in "bcdfglmnprstv" for b in ("a", "e", "i", "o", "u", "an")])
    spellings = syllables[language_rng.integers(len(syllables), size=(300_000, 4))].tolist()
    words = np.array(["".join(parts[: 3 + i % 2]) for i, parts in enumerate(spellings)], object)
    codes = np.array([f"{10 + i // 9}{i % 9 // 3}{i % 3}0" for i in range(code_count)], object)
    labels_by_rank = language_rng.permutation(code_count)
    topics = language_rng.integers(len(words), size=(2, code_count, 200))
    forms = np.array([f"form {number}" for number in range(12)], object)
    rng = np.random.default_rng(seed + 1)

    def sample_zipf(count: int, size: int | tuple[int, int]) -> NDArray[np.intp]:
        return ((count + 1) ** rng.random(size)).astype(np.intp) - 1

    result = CodedTexts([], [], {"form": []})
    for start in range(0, row_count, 100_000):
        size = min(100_000, row_count - start)
        labels, shape = labels_by_rank[sample_zipf(code_count, size)], (size, 12)
        code_words = topics[0, labels[:, None], sample_zipf(200, shape)]
        division_words = topics[1, labels[:, None] // 9, sample_zipf(200, shape)]
        draws = rng.random(shape)
        word_indices = np.select(
            [draws < 0.25, draws < 0.5],
            [code_words, division_words],
            sample_zipf(len(words), shape),
        )
        lengths = rng.integers(3, 13, size).tolist()
        texts = zip(words[word_indices].tolist(), lengths, strict=True)
        result.texts.extend(" ".join(text[:length]) for text, length in texts)
        recorded = np.where(rng.random(size) < 0.05, sample_zipf(code_count, size), labels)
        result.codes.extend(codes[recorded])
        (result.categories or {})["form"].extend(forms[(labels + sample_zipf(12, size)) % 12])
    return result
