"""A seeded, synthetic register of UK financial firms, in the file layouts of its three sources."""

import datetime
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import polars as pl

from finbins_web.demo.synthetic.blocks import FirmBlock, GeneratorConfig
from finbins_web.demo.synthetic.industries import INDEX_BY_CODE
from finbins_web.demo.synthetic.survey import build_questionnaire
from finbins_web.demo.synthetic.texts import CHANNELS

TableGenerator = Callable[[FirmBlock], pl.DataFrame]


@dataclass(frozen=True, eq=False)
class SyntheticRegister:
    """Generates its tables lazily. The methods that write files hold one block at a time."""

    config: GeneratorConfig
    first_index: int
    firm_count: int
    industries: np.ndarray | None = None
    block_size: int = 20_000

    @cached_property
    def register(self) -> pl.DataFrame:
        return self._concat_blocks(FirmBlock.generate_firms)

    @cached_property
    def returns(self) -> pl.DataFrame:
        """Quarterly returns. The form, and so a few of the questions, follow the recorded code."""
        return self._concat_blocks(FirmBlock.generate_returns)

    @cached_property
    def questions(self) -> pl.DataFrame:
        labels = [(question.name, question.label) for question in self.config.questions]
        return pl.DataFrame(labels, schema=["question", "label"], orient="row")

    @cached_property
    def permissions(self) -> pl.DataFrame:
        return self._concat_blocks(FirmBlock.generate_permissions)

    @cached_property
    def truth(self) -> pl.DataFrame:
        """The ground truth: `ruref`, `true_code`, `recorded_as` and `regulator_id`.

        `recorded_as` is right, missing, coarse or non_trading, or a kind of wrong code: sibling,
        confusable or stale.
        """
        return self._concat_blocks(FirmBlock.generate_truth)

    def to_wide_table(self) -> pl.DataFrame:
        """Return a single firm file, with a row per firm and period.

        It has no forms, so every firm is asked every question: missingness would leak the code.
        """
        return self._concat_blocks(FirmBlock.generate_wide_table)

    def resample_firms(
        self,
        references: Sequence[str],
        codes: Sequence[str],
        *,
        seed: int,
        channel: int | None = None,
        period: datetime.date | None = None,
    ) -> pl.DataFrame:
        """Return a new description and return for firms `references`, with the true `codes`.

        The columns are those of the wide table, without `name` and `code`.
        """
        config = replace(
            self.config,
            seed=seed,
            period_count=1,
            survey_rate=1,
            channel=self.config.channel if channel is None else channel,
            last_period=period or self.config.last_period,
        )
        resampled = SyntheticRegister(config, self.first_index, len(codes), _get_industries(codes))
        rows = resampled.to_wide_table().drop("name", "code")
        return rows.with_columns(firm_id=pl.Series(references, dtype=pl.String))

    def write_files(self, directory: Path) -> dict[str, Path]:
        """Write the files to `directory`. Return their paths by import kind, in import order."""
        directory.mkdir(parents=True, exist_ok=True)
        paths = {
            "firms": directory / "synthetic-register.csv",
            "returns": directory / "synthetic-returns.txt",
            "questions": directory / "synthetic-questions.csv",
            "permissions": directory / "synthetic-permissions.txt",
        }
        self._write_blocks(FirmBlock.generate_firms, paths["firms"], ",")
        self._write_blocks(FirmBlock.generate_returns, paths["returns"], "|")
        self.questions.write_csv(paths["questions"])
        self._write_blocks(FirmBlock.generate_permissions, paths["permissions"], "|")
        return paths

    def write_wide_table(self, path: Path) -> Path:
        """Write the wide table to `path` as CSV, and return `path`."""
        self._write_blocks(FirmBlock.generate_wide_table, path, ",")
        return path

    def _iterate_blocks(self) -> Iterator[FirmBlock]:
        for start in range(0, max(self.firm_count, 1), self.block_size):
            stop = min(start + self.block_size, self.firm_count)
            industries = None if self.industries is None else self.industries[start:stop]
            yield FirmBlock(self.config, self.first_index + start, stop - start, industries)

    def _concat_blocks(self, generate_table: TableGenerator) -> pl.DataFrame:
        return pl.concat(map(generate_table, self._iterate_blocks()))

    def _write_blocks(self, generate_table: TableGenerator, path: Path, separator: str) -> None:
        with path.open("wb") as file:
            for index, block in enumerate(self._iterate_blocks()):
                generate_table(block).write_csv(file, separator=separator, include_header=not index)


def generate_register(
    firm_count: int = 5000,
    seed: int = 0,
    question_count: int = 250,
    period_count: int = 2,
    *,
    channel: int = 0,
    first_index: int = 0,
    codes: Sequence[str] | None = None,
    error_rate: float = 0.03,
    missing_rate: float = 0.1,
    last_period: datetime.date = datetime.date(2025, 12, 31),
) -> SyntheticRegister:
    """Return a lazy register. Every `seed` samples the same population.

    `channel` 1 gives descriptions a different vocabulary. References are numbered from
    `first_index`. `error_rate` and `missing_rate` are fractions of the recorded codes. With true
    `codes`, there is one firm for each, and none is ceased, non-trading or coarsely coded.

    >>> generate_register(300).register.height
    300
    """
    industries = None if codes is None else _get_industries(codes)
    firm_count = firm_count if industries is None else len(industries)
    if firm_count < 0:
        raise ValueError(f"firm_count must be at least 0, got {firm_count}.")
    if period_count < 1:
        raise ValueError(f"period_count must be at least 1, got {period_count}.")
    if channel not in range(len(CHANNELS)):
        raise ValueError(f"channel must be 0 to {len(CHANNELS) - 1}, got {channel}.")
    questionnaire = build_questionnaire(question_count)
    config = GeneratorConfig(
        seed, questionnaire, period_count, last_period, channel, error_rate, missing_rate
    )
    return SyntheticRegister(config, first_index, firm_count, industries)


def _get_industries(codes: Sequence[str]) -> np.ndarray:
    if unknown := set(codes) - INDEX_BY_CODE.keys():
        raise ValueError(f"codes must be five-digit UK SIC codes in 64 to 66, got {min(unknown)}.")
    return np.array([INDEX_BY_CODE[code] for code in codes], dtype=int)
