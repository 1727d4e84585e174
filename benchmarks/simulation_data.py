"""The simulation's synthetic firms: their true codes, and the data that they send each week."""

import datetime
from dataclasses import dataclass

import numpy as np
import polars as pl

from finbins_web.demo.synthetic import generate_register

FIRST_MONDAY = datetime.date(2025, 1, 6)
QUESTION_COUNT = 12


@dataclass(frozen=True)
class SimulationConfig:
    seed: int = 0
    firm_count: int = 3000
    week_count: int = 104
    weekly_births: int = 40  # Through the API, with a name and a description.
    uncoded_rate: float = 0.25
    change_rate: float = 0.05  # The share of firms that change activity in a year.
    weekly_cases: int = 12  # Audits included.
    weekly_audits: int = 2
    retraining_threshold: int = 250  # Decisions.
    new_channel_week: int = 53  # From then on, new firms have informal descriptions.
    bad_challenger_week: int = 96


def get_week_start(week: int) -> datetime.date:
    return FIRST_MONDAY + datetime.timedelta(weeks=week)


def is_wrong(code: str | None, true_code: str) -> bool:
    """Return whether `code` contradicts `true_code`. A missing or coarser code does not."""
    return bool(code) and not true_code.startswith(code)


class Population:
    """The true codes by week, and the baseline: an office that re-checks firms in rotation."""

    def __init__(self, config: SimulationConfig) -> None:
        self.config, self.rng = config, np.random.default_rng(config.seed)
        self.initial_register = generate_register(
            config.firm_count,
            config.seed,
            QUESTION_COUNT,
            1,
            missing_rate=0,
            last_period=datetime.date(2024, 12, 31),
        )
        self.truth: dict[str, str] = {}
        self._initial_truth: dict[str, str] = {}
        self.recorded_codes: dict[str, str] = {}
        self.changes: list[dict[str, str]] = []
        self.sizes: list[int] = []
        self._add_firms(self.initial_register)

    def _add_firms(self, register) -> None:
        firms = register.truth.join(register.register, on="ruref", maintain_order="left")
        true_codes = dict(firms.select("ruref", "true_code").iter_rows())
        self.truth |= true_codes
        self._initial_truth |= true_codes
        trading = firms.filter(pl.col("recorded_as") != "non_trading").drop_nulls("frosic2007")
        self.recorded_codes |= dict(trading.select("ruref", "frosic2007").iter_rows())

    def _sample_codes(self, count: int) -> list[str]:
        trading = self.initial_register.truth.filter(pl.col("recorded_as") != "non_trading")
        return self.rng.choice(trading["true_code"].to_list(), count).tolist()

    def generate_births(self, week: int) -> list[dict[str, str | None]]:
        config = self.config
        born = generate_register(
            seed=config.seed,
            question_count=QUESTION_COUNT,
            period_count=1,
            codes=self._sample_codes(config.weekly_births),
            first_index=len(self.truth),
            channel=int(week >= config.new_channel_week),
            missing_rate=config.uncoded_rate,
        )
        self._add_firms(born)
        return born.to_wide_table().select("firm_id", "name", "description", "code").to_dicts()

    def change_activities(self, week: int) -> pl.DataFrame:
        """Change some true codes, and return those firms' new descriptions and returns."""
        firms = list(self.recorded_codes)
        count = self.rng.binomial(len(firms), self.config.change_rate / 52)
        changed = dict(
            zip(
                self.rng.choice(firms, count, False).tolist(),
                self._sample_codes(count),
                strict=True,
            )
        )
        self.truth |= changed
        self.changes.append(changed)
        self.sizes.append(len(firms))
        if not changed:
            return pl.DataFrame()
        seed = 1000 * self.config.seed + week
        return self.initial_register.resample_firms(
            list(changed), [*changed.values()], seed=seed, period=get_week_start(week)
        )

    def simulate_rotation(self, weekly_checks: list[int]) -> list[int]:
        """Return the codes corrected each week by re-checking coded firms in round-robin order."""
        codes, truth, firms = (
            dict(self.recorded_codes),
            dict(self._initial_truth),
            list(self.recorded_codes),
        )
        corrected, position = [], 0
        for changed, size, check_count in zip(self.changes, self.sizes, weekly_checks, strict=True):
            truth |= changed
            checked = [firms[(position + step) % size] for step in range(check_count)]
            position = (position + check_count) % size
            corrected.append(sum(is_wrong(codes[firm], truth[firm]) for firm in checked))
            codes |= {firm: truth[firm] for firm in checked}
        return corrected
