"""Synthetic banks, drawn around the five published business models."""

import numpy as np
import polars as pl

from classifier.banks.config import ASSETS, FUNDING, INCOME, VARIABLES
from classifier.banks.profiles import PUBLISHED_PROFILES

# A row for each published model, in percent, in the order of VARIABLES. Values that the paper does
# not give are synthetic, chosen so that each side of the balance sheet and the income add up.
_MEAN_RATIOS = [
    (83, 8, 5, 0.3, 74, 4, 10, 9, 83, 13, 1, 3, 1),
    (60, 22, 12, 1, 72, 4, 12, 9, 68, 24, 3, 5, 2),
    (72, 14, 8, 2, 48, 26, 14, 8, 68, 24, 3, 5, 11),
    (31, 29, 30, 3, 67, 3, 11, 13, 22, 64, 8, 6, 18),
    (39, 22, 16, 16, 41, 18, 20, 7, 38, 31, 20, 11, 29),
]
_MODEL_PROBABILITIES = (0.28, 0.27, 0.19, 0.14, 0.12)
_MEAN_LOG_ASSETS = (13.0, 13.8, 15.0, 13.8, 16.5)
_MEAN_RETURNS_ON_ASSETS = (0.006, 0.005, 0.004, 0.009, 0.003)
_COUNTRIES = ("DE", "FR", "IT", "ES", "AT", "NL", "BE", "PT")
_NAME_PREFIXES = "Alder Birch Cedar Elm Fir Hazel Larch Maple Oak Pine Rowan Willow".split()  # noqa: SIM905
_NAME_SUFFIXES = ("brook", "dale", "field", "ford", "gate", "haven", "hill", "mere", "port", "wick")
_MODEL_CHANGE_RATE = 0.04  # Banks whose model is redrawn for the last three years.
_SUBSIDIARY_RATE, _SPECIALISED_RATE, _NEW_BANK_RATE = 0.08, 0.03, 0.03  # A study excludes these.


def generate_bank_filings(
    bank_count: int = 600, years: range = range(2018, 2025), seed: int = 0
) -> pl.DataFrame:
    """Return a bank file. Its extra column `drawn_from` names each row's true business model."""
    rng, mean_ratios = np.random.default_rng(seed), np.array(_MEAN_RATIOS) / 100
    initial_models = rng.choice(5, bank_count, p=_MODEL_PROBABILITIES)
    changes_model = rng.random(bank_count) < _MODEL_CHANGE_RATE
    final_models = np.where(changes_model, rng.choice(5, bank_count), initial_models)
    bank_effects = rng.normal(size=(bank_count, len(VARIABLES)))
    assets = np.exp(rng.normal(np.take(_MEAN_LOG_ASSETS, initial_models), 1.1))
    ids = np.array([f"B{number:05}" for number in range(1, bank_count + 1)])
    is_subsidiary, is_specialised, is_new = rng.random((3, bank_count)) < np.array(
        [[_SUBSIDIARY_RATE], [_SPECIALISED_RATE], [_NEW_BANK_RATE]]
    )
    parent_ids = rng.choice(ids[~is_subsidiary], bank_count)
    towns = np.char.add(
        rng.choice(_NAME_PREFIXES, bank_count), rng.choice(_NAME_SUFFIXES, bank_count)
    )
    identity = {
        "bank_id": ids,
        "name": [f"{town} Bank {number}" for number, town in enumerate(towns, 1)],
        "country": rng.choice(_COUNTRIES, bank_count),
        "parent_id": np.where(is_subsidiary, parent_ids, ""),
    }
    filings = []
    for year in years:
        models = final_models if year > years[-1] - 3 and len(years) > 3 else initial_models
        means = mean_ratios[models]
        noise = bank_effects + 0.4 * rng.normal(size=bank_effects.shape)
        samples = np.abs(means + noise * np.minimum(0.02, 0.15 * means))
        ratios = dict(zip(VARIABLES, samples.T, strict=True))
        for side, max_total in ((ASSETS, 0.99), (FUNDING, 1.0)):
            excess = np.maximum(sum(ratios[name] for name in side) / max_total, 1)
            ratios |= {name: ratios[name] / excess for name in side}
        assets = assets * rng.normal(1.03, 0.03, bank_count)
        income = (
            assets * rng.normal(0.028, 0.002, bank_count) / sum(ratios[name] for name in INCOME)
        )
        amounts = {name: ratios[name] * (income if name in INCOME else assets) for name in ratios}
        amounts["net_income"] = assets * rng.normal(np.take(_MEAN_RETURNS_ON_ASSETS, models), 0.002)
        amounts["other_consumer_loans"] = np.where(is_specialised, 0.6, 0.03) * assets
        rows = pl.DataFrame({**identity, "year": year, "total_assets": assets, **amounts})
        rows = rows.with_columns(
            pl.col(pl.Float64).round().cast(pl.Int64),
            drawn_from=np.take(list(PUBLISHED_PROFILES), models),
        )
        filings.append(rows.filter(~is_new | (year > years[-1] - 2)))
    return pl.concat(filings)
