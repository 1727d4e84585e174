"""The industries of the synthetic population: one for each UK SIC code in divisions 64 to 66."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Industry:
    code: str
    weight: float  # approximate firms per thousand
    family: str
    neighbours: str  # the codes that it is confused with, which are also its secondary activities
    assets: float  # median total assets, in thousands of pounds
    staff: float  # median employee count
    profile: str  # items and their mean percentages of total assets, of funding and of income


# fmt: off
INDUSTRIES = (
    Industry("64110", 0.4, "lending", "64191", 9e7, 2000,
        "bonds 60 loans 30 cash 5 deposits 92 equity 2 interest 90"),
    Industry("64191", 34, "lending", "64192 64921 64929", 9e5, 220,
        "loans 42 mortgages 20 cash 18 bonds 15 deposits 74 borrowing 10 equity 9"
        " interest 72 fees 20 trading 6"),
    Industry("64192", 12, "lending", "64191 64922", 7e5, 150,
        "mortgages 76 cash 12 bonds 9 deposits 85 borrowing 6 equity 7 interest 92 fees 6"),
    Industry("64201", 4, "holding", "64209 64202", 4e3, 1,
        "group 55 property 35 cash 5 owed 20 borrowing 20 equity 55 dividends 50 rent 45"),
    Industry("64202", 16, "holding", "64209 64204", 4e4, 2,
        "group 80 debtors 12 owed 30 borrowing 18 equity 48 dividends 80 interest 10"),
    Industry("64203", 11, "holding", "64209 64202", 9e3, 2,
        "group 62 property 18 debtors 15 owed 30 borrowing 15 equity 50 dividends 65 rent 25"),
    Industry("64204", 10, "holding", "64209 64202", 1e4, 2,
        "group 72 property 12 cash 8 owed 25 creditors 15 equity 55 dividends 70 rent 15"),
    Industry("64205", 34, "holding", "64209 64303", 9e4, 3,
        "group 74 loans 14 cash 8 borrowing 28 owed 12 equity 58 dividends 68 interest 28"),
    Industry("64209", 115, "holding", "64205 64202 64999", 8e3, 1,
        "group 78 debtors 10 cash 7 owed 35 borrowing 8 equity 52 dividends 80 fees 10"),
    Industry("64301", 24, "funds", "64304 64302 64303", 2e5, 1,
        "shares 86 bonds 8 cash 4 borrowing 10 equity 88 dividends 68 trading 25"),
    Industry("64302", 20, "funds", "64304 64301", 2e5, 0.4,
        "shares 62 bonds 32 cash 4 units 95 dividends 52 interest 30 trading 16"),
    Industry("64303", 44, "funds", "64301 64209 66300", 3e4, 3,
        "shares 66 loans 18 cash 12 units 30 equity 62 trading 58 interest 20 fees 14"),
    Industry("64304", 24, "funds", "64302 64301", 3e5, 0.4,
        "shares 54 bonds 40 cash 4 units 95 dividends 44 interest 36 trading 18"),
    Industry("64305", 9, "funds", "64306 64302", 1e5, 0.5,
        "property 88 cash 8 units 85 borrowing 10 rent 86 trading 10"),
    Industry("64306", 15, "funds", "64305 64209", 3e5, 8,
        "property 90 cash 5 borrowing 38 equity 58 rent 88 trading 8"),
    Industry("64910", 34, "lending", "64921 64992", 3e4, 12,
        "leases 78 loans 8 debtors 7 borrowing 50 owed 30 equity 14 interest 66 rent 22 fees 10"),
    Industry("64921", 54, "lending", "64929 64910 64191", 9e3, 18,
        "loans 78 leases 6 cash 9 borrowing 55 owed 15 equity 24 interest 80 fees 18"),
    Industry("64922", 27, "lending", "64192 64929 66190", 9e4, 14,
        "mortgages 84 cash 8 loans 5 borrowing 68 owed 20 equity 9 interest 86 fees 12"),
    Industry("64929", 27, "lending", "64921 64999 64922", 3e4, 7,
        "loans 74 mortgages 10 cash 9 borrowing 42 owed 32 equity 22 interest 80 fees 18"),
    Industry("64991", 24, "markets", "66120 64999", 6e4, 9,
        "shares 36 bonds 34 cash 16 debtors 12 borrowing 30 creditors 36 equity 30"
        " trading 80 interest 10"),
    Industry("64992", 14, "lending", "64929 64910", 2e4, 20,
        "debtors 68 loans 22 cash 6 borrowing 52 creditors 28 equity 16 fees 54 interest 44"),
    Industry("64999", 70, "markets", "66190 64929 64209", 2e4, 2,
        "bonds 26 loans 28 mortgages 12 cash 16 borrowing 56 owed 20 equity 18"
        " interest 62 trading 18 fees 14"),
    Industry("65110", 20, "insurance", "65201 65300 65120", 2e6, 160,
        "bonds 48 shares 36 property 6 reserves 88 equity 7 premiums 64 interest 18"
        " dividends 12"),
    Industry("65120", 44, "insurance", "65202 66220 65110", 1e5, 70,
        "bonds 52 cash 20 debtors 20 reserves 60 creditors 10 equity 27 premiums 90 interest 8"),
    Industry("65201", 4, "insurance", "65110 65202", 9e5, 40,
        "bonds 76 debtors 12 cash 8 reserves 80 equity 15 premiums 80 interest 18"),
    Industry("65202", 9, "insurance", "65120 65201", 2e5, 25,
        "bonds 60 debtors 24 cash 12 reserves 62 equity 30 premiums 88 interest 10"),
    Industry("65300", 30, "insurance", "65110 66290 66300", 2e5, 1,
        "bonds 46 shares 40 property 8 reserves 96 premiums 38 interest 28 dividends 26"),
    Industry("66110", 5, "markets", "66120 66190", 6e4, 90,
        "cash 52 debtors 20 bonds 14 creditors 48 equity 46 fees 90 interest 8"),
    Industry("66120", 40, "markets", "64991 66300 66190", 8e3, 20,
        "debtors 44 cash 38 shares 12 creditors 58 equity 36 fees 70 trading 22 interest 6"),
    Industry("66190", 125, "advice", "66300 66220 64999", 500, 5,
        "cash 48 debtors 30 creditors 30 borrowing 8 equity 58 fees 94"),
    Industry("66210", 17, "broking", "66290 66220", 500, 11,
        "debtors 56 cash 26 creditors 36 borrowing 12 equity 48 fees 96"),
    Industry("66220", 100, "broking", "66290 65120 66190", 1400, 10,
        "cash 40 debtors 44 creditors 62 equity 32 fees 88 premiums 8"),
    Industry("66290", 32, "broking", "66220 66210 65300", 1500, 16,
        "debtors 42 cash 36 creditors 40 owed 16 equity 42 fees 94"),
    Industry("66300", 62, "advice", "66190 64303 66120", 7e3, 15,
        "cash 46 debtors 26 shares 20 creditors 26 equity 68 fees 90 trading 5 dividends 3"),
)
# fmt: on

CODES = np.array([industry.code for industry in INDUSTRIES])
INDEX_BY_CODE = {industry.code: index for index, industry in enumerate(INDUSTRIES)}
_WEIGHTS = [industry.weight for industry in INDUSTRIES]
PRIORS = np.array(_WEIGHTS) / sum(_WEIGHTS)
FAMILIES = np.array([industry.family for industry in INDUSTRIES])


def _build_transition_cdf(is_allowed: np.ndarray) -> np.ndarray:
    weights = is_allowed * ~np.eye(len(INDUSTRIES), dtype=bool) * np.sqrt(PRIORS)
    return np.cumsum(weights, axis=1) / weights.sum(axis=1, keepdims=True)


# Cumulative transition probabilities between industries, shape (n_industries, n_industries).
NEIGHBOUR_CDF = _build_transition_cdf(
    np.array([np.isin(CODES, industry.neighbours.split()) for industry in INDUSTRIES])
)
SIBLING_CDF = _build_transition_cdf(CODES.astype("U2")[:, None] == CODES.astype("U2"))
UNRESTRICTED_CDF = _build_transition_cdf(np.ones((len(INDUSTRIES), len(INDUSTRIES))))


def sample_transitions(
    rng: np.random.Generator, industries: np.ndarray, cdf: np.ndarray
) -> np.ndarray:
    """Return a different industry index for each of `industries`, drawn from its row of `cdf`."""
    return (cdf[industries] > rng.random((len(industries), 1))).argmax(axis=1)
