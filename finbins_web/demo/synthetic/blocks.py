"""Generates one block of synthetic firms, and its rows of each file."""

import datetime
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import polars as pl

from finbins_web.demo.synthetic.industries import (
    CODES,
    NEIGHBOUR_CDF,
    PRIORS,
    SIBLING_CDF,
    UNRESTRICTED_CDF,
    sample_transitions,
)
from finbins_web.demo.synthetic.survey import FORMS, Question, sample_answers, sample_sizes
from finbins_web.demo.synthetic.texts import (
    replace_randomly,
    replace_where,
    sample_descriptions,
    sample_identities,
    sample_permissions,
    sample_regulated_mask,
    sample_strings,
)

_FIRST_REFERENCE = 49_900_000_000
_COARSE_CODE_RATE = 0.01
_NON_TRADING_RATE = 0.008
_CEASED_RATE = 0.015
_GROUP_MEMBER_RATE = 0.07
_RESPONSE_RATE = 0.94


@dataclass(frozen=True)
class GeneratorConfig:
    seed: int
    questions: list[Question]
    period_count: int
    last_period: datetime.date
    channel: int
    error_rate: float
    missing_rate: float
    survey_rate: float = 0.9  # At 1, every firm also responds.


@dataclass(frozen=True, eq=False)
class FirmBlock:
    """Each table has its own random stream, so it does not depend on which others are generated."""

    config: GeneratorConfig
    first_index: int
    firm_count: int
    industries: np.ndarray | None = field(default=None, repr=False)  # None to sample them

    def generate_firms(self) -> pl.DataFrame:
        return self._firms.select(
            "ruref",
            "frosic2007",
            "FTEempt",
            "name",
            "description",
            "address",
            "postcode",
            "company_number",
            "ceased",
            "legal_status",
        )

    def generate_truth(self) -> pl.DataFrame:
        return self._firms.select("ruref", "true_code", "recorded_as", "regulator_id")

    def generate_permissions(self) -> pl.DataFrame:
        rng = self._create_rng("permissions")
        regulated = self._firms.filter(pl.col("regulator_id").is_not_null())
        # The regulator also lists firms that are not in the register.
        templates = regulated.head(regulated.height // 30)
        rows = np.arange(templates.height)
        unregistered = templates.with_columns(
            *sample_identities(rng, templates["industry"].to_numpy(), rows, in_series=rows < 0),
            regulator_id=(pl.col("regulator_id").cast(pl.Int64) + 1).cast(pl.String),
            company_number=pl.lit(None, pl.String),
        )
        firms = pl.concat([regulated, unregistered])
        firms = firms[rng.permutation(firms.height)]
        return sample_permissions(
            rng, firms, firms["industry"].to_numpy(), firms["secondary_industry"].to_numpy()
        )

    def generate_returns(self) -> pl.DataFrame:
        code = pl.col("frosic2007")
        form = (
            pl.when(code.str.contains("^(65|643)"))
            .then(pl.lit(FORMS[1]))
            .when(code.str.starts_with("64"))
            .then(pl.lit(FORMS[0]))
            .otherwise(pl.lit(FORMS[2]))
        )
        size_band = sum(((pl.col("FTEempt") >= staff) * 1 for staff in (10, 50, 250)), pl.lit(1))
        stratum = pl.format("{}{}", code.str.head(3).fill_null("999"), size_band)
        return (
            self._generate_answers()
            .filter("responded")
            .select(
                pl.col("ruref").alias("RUReference"),
                pl.col("period").alias("IDBRPeriod"),
                form.alias("FormType"),
                stratum.alias("CellSelection"),
                pl.col("received").alias("ReceiptDate"),
                code.alias("CurrentSIC"),
                *(
                    pl.when(form == question.form).then(question.name)
                    if question.form
                    else pl.col(question.name)
                    for question in self.config.questions
                ),
            )
        )

    def generate_wide_table(self) -> pl.DataFrame:
        return (
            self._generate_answers()
            .filter(pl.col("responded") | pl.col("is_latest"))
            .select(
                pl.col("ruref").alias("firm_id"),
                "name",
                "description",
                pl.col("frosic2007").alias("code"),
                "period",
                pl.col("FTEempt").alias("size"),
                *(question.name for question in self.config.questions),
            )
        )

    def _create_rng(self, stream: str) -> np.random.Generator:
        return np.random.default_rng([self.config.seed, self.first_index, *stream.encode()])

    @cached_property
    def _firms(self) -> pl.DataFrame:
        rng, count, is_sampled = self._create_rng("firms"), self.firm_count, self.industries is None
        rows = np.arange(count)
        heads = np.maximum.accumulate(np.where(rng.random(count) < _GROUP_MEMBER_RATE, 0, rows))
        in_group = np.bincount(heads, minlength=count)[heads] > 1
        in_series = in_group & (rng.random(count) < 0.5)[heads] & is_sampled
        source_rows = np.where(in_series, heads, rows)
        industries = self.industries
        if industries is None:
            industries = rng.choice(len(CODES), count, p=PRIORS)[source_rows]
        secondary_industries = sample_transitions(rng, industries, NEIGHBOUR_CDF)
        codes, name_industries = self._sample_codes(industries)
        is_trading = (codes["recorded_as"] != "non_trading").to_numpy()
        assets, staff = sample_sizes(rng, industries)
        descriptions = sample_descriptions(
            self._create_rng("descriptions"), industries, secondary_industries, self.config.channel
        ).gather(source_rows)
        identities = sample_identities(rng, name_industries, heads, in_series)
        serial = pl.Series(self.first_index + rows)
        has_number = identities["legal_status"].is_in(["Company", "Partnership"]).to_numpy()
        number = (90_000_000 + serial * 7919 % 10_000_000).cast(pl.String)
        regulator_id = (100_000 + serial * 7 + 3).cast(pl.String)
        dormant_descriptions = sample_strings(rng, "Dormant|Not trading", count)
        number = replace_randomly(rng, 0.25, None, replace_where(~has_number, None, number))
        is_ceased = (rng.random(count) < _CEASED_RATE) & is_sampled
        is_regulated = sample_regulated_mask(rng, industries) & is_trading
        return identities.hstack(codes).with_columns(
            ruref=(_FIRST_REFERENCE + serial).cast(pl.String),
            FTEempt=staff * is_trading,
            description=replace_where(is_trading, descriptions, dormant_descriptions),
            company_number=number,
            ceased=is_ceased,
            regulator_id=replace_where(~is_regulated, None, regulator_id),
            surveyed=is_trading & (rng.random(count) < self.config.survey_rate),
            industry=industries,
            secondary_industry=secondary_industries,
            assets=assets,
        )

    def _sample_codes(self, industries: np.ndarray) -> tuple[pl.DataFrame, np.ndarray]:
        """Return the true and recorded codes, and the industry that each firm's name suggests."""
        rng, config = self._create_rng("codes"), self.config
        error_rates = config.error_rate * np.array([0.3, 0.45, 0.25])
        other_rates = (_COARSE_CODE_RATE, _NON_TRADING_RATE) if self.industries is None else (0, 0)
        cdf = np.cumsum([*error_rates, config.missing_rate, *other_rates])
        kinds = ["sibling", "confusable", "stale", "missing", "coarse", "non_trading", "right"]
        kind = np.array(kinds)[np.searchsorted(cdf, rng.random(self.firm_count), "right")]
        recorded = industries
        for name, transitions in zip(
            kinds, (SIBLING_CDF, NEIGHBOUR_CDF, UNRESTRICTED_CDF), strict=False
        ):
            wrong_industries = sample_transitions(rng, industries, transitions)
            recorded = np.where(kind == name, wrong_industries, recorded)
        # Truncating 65110 to 6511 would lose nothing, so only subclasses are recorded coarsely.
        kind[(kind == "coarse") & np.char.endswith(CODES, "0")[industries]] = "right"
        codes = pl.Series(CODES)
        dormant_codes = sample_strings(rng, "99999|99999|74990", self.firm_count)
        true_code = replace_where(kind == "non_trading", dormant_codes, codes.gather(industries))
        code = replace_where(recorded != industries, codes.gather(recorded), true_code)
        code = replace_where(kind == "coarse", code.str.head(4), code)
        code = replace_where(kind == "missing", None, code)
        frame = pl.DataFrame({"frosic2007": code, "true_code": true_code, "recorded_as": kind})
        return frame, np.where(kind == "stale", recorded, industries)

    def _generate_answers(self) -> pl.DataFrame:
        """Return a row per firm and period, `responded` or not, with a column per question."""
        rng, config, firms = self._create_rng("answers"), self.config, self._firms
        periods = sample_answers(
            rng,
            config.questions,
            industries=firms["industry"].to_numpy(),
            secondary_industries=firms["secondary_industry"].to_numpy(),
            assets=firms["assets"].to_numpy(),
            staff=firms["FTEempt"].to_numpy(),
            period_count=config.period_count,
        )
        frames = []
        for lag, answers in zip(reversed(range(config.period_count)), periods, strict=True):
            responded = firms["surveyed"].to_numpy() & (rng.random(firms.height) < _RESPONSE_RATE)
            responded |= config.survey_rate == 1
            answers[:, ~responded] = np.nan
            figures = [
                pl.Series(question.name, row, nan_to_null=True).cast(pl.Int64)
                for question, row in zip(config.questions, answers, strict=True)
            ]
            end = pl.lit(config.last_period).dt.offset_by(f"-{3 * lag}mo").dt.month_end()
            frames.append(
                firms.with_columns(
                    period=end.dt.strftime("%Y%m"),
                    received=end + pl.duration(days=pl.lit(rng.integers(8, 50, firms.height))),
                    responded=responded,
                    is_latest=lag == 0,
                ).hstack(figures)
            )
        return pl.concat(frames)
