"""The synthetic survey's questions and answers. Amounts are in thousands of pounds.

Industries overlap, items sum to their totals, and some answers are missing.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from finbins_web.demo.synthetic.industries import FAMILIES, INDUSTRIES

# Each section's total, then its items. The last item is the residual of those that are asked.
_SECTIONS = {
    "assets": {
        "assets": "Total assets",
        "cash": "Cash and bank balances",
        "loans": "Loans",
        "mortgages": "Mortgage loans",
        "leases": "Finance leases",
        "bonds": "Debt securities",
        "shares": "Shares held",
        "group": "Investments in subsidiaries",
        "property": "Investment property",
        "debtors": "Trade debtors",
        "other assets": "Other assets",
    },
    "liabilities": {
        "liabilities": "Total liabilities",
        "deposits": "Deposits",
        "borrowing": "Borrowing",
        "owed": "Amounts owed to group companies",
        "reserves": "Insurance and pension reserves",
        "units": "Amounts due to unit holders",
        "creditors": "Trade creditors",
        "other liabilities": "Other liabilities",
    },
    "income": {
        "income": "Total income",
        "interest": "Interest received",
        "dividends": "Dividends received",
        "fees": "Fees and commissions",
        "premiums": "Premiums and contributions",
        "rent": "Rent received",
        "trading": "Gains on dealing",
        "other income": "Other income",
    },
}
_RESULTS = {"equity": "Net assets", "profit": "Profit or loss", "pay": "Staff costs"}

FORMS = ("0641", "0651", "0661")
# Asked on one form only: the label, the index in FORMS, and the items that the answer scales with.
_SUPPLEMENTS = {
    "advances": ("New lending in the period", 0, ("loans", "mortgages", "leases")),
    "claims": ("Claims and benefits paid", 1, ("premiums",)),
    "client money": ("Client money held", 2, ("creditors",)),
    "write-offs": ("Bad debts written off", 0, ("interest",)),
    "purchases": ("Purchases of investments", 1, ("bonds", "shares")),
    "fees shared": ("Commissions passed on", 2, ("fees",)),
}
_COUNTERPARTIES = (
    "other counterparties",
    "UK banks",
    "UK households",
    "UK non-financial companies",
    "UK insurers and pension funds",
    "other UK financial firms",
    "UK central government",
    "UK local government",
    "UK non-profit bodies",
    "the European Union",
    "North America",
    "Asia",
)

# A short survey asks a prefix of this list.
_ITEMS_BY_IMPORTANCE = (
    "assets, liabilities, income, other assets, other liabilities, other income, loans, fees,"
    " group, shares, reserves, deposits, interest, creditors, equity, mortgages, bonds, advances,"
    " claims, client money, property, leases, units, debtors, cash, borrowing, owed, premiums,"
    " dividends, rent, trading, profit, pay, write-offs, purchases, fees shared"
)
_CORE_ITEMS = _ITEMS_BY_IMPORTANCE.split(", ")
_DETAILED_ITEMS = [item for items in _SECTIONS.values() for item in list(items)[1:-1]]
_MIN_QUESTIONS = 10
_MAX_QUESTIONS = len(_CORE_ITEMS) + len(_DETAILED_ITEMS) * (1 + len(_COUNTERPARTIES))

_ITEMS_BY_SECTION = {section: list(items)[1:] for section, items in _SECTIONS.items()}
_SECTION_BY_ITEM = {item: section for section, items in _SECTIONS.items() for item in items}
# Net assets are a component of the funding, but are reported outside total liabilities.
_COMPONENTS = _ITEMS_BY_SECTION | {"liabilities": [*_ITEMS_BY_SECTION["liabilities"], "equity"]}
# Of the Dirichlet distribution: the lower it is, the more a firm differs from its industry.
_CONCENTRATION = 4.5
_BASELINE_PROPORTION = 0.018

ArraysByItem = dict[str, np.ndarray]


@dataclass(frozen=True)
class Question:
    name: str
    label: str
    item: str
    # A question asks for the item, its change over the period, or its part with one counterparty.
    is_change: bool = False
    counterparty: int | None = None
    form: str | None = None


def build_questionnaire(count: int) -> list[Question]:
    """Return the `count` most important questions, sorted by name."""
    if not _MIN_QUESTIONS <= count <= _MAX_QUESTIONS:
        raise ValueError(
            f"question_count must be {_MIN_QUESTIONS} to {_MAX_QUESTIONS}, got {count}."
        )
    supplements = {item: label for item, (label, _, _) in _SUPPLEMENTS.items()}
    numbers_and_labels = {
        item: (start + 20 * index, label)
        for start, labels in zip(
            (1000, 2000, 3000, 3500, 9000),
            (*_SECTIONS.values(), _RESULTS, supplements),
            strict=True,
        )
        for index, (item, label) in enumerate(labels.items())
    }
    questions = []
    for item in _CORE_ITEMS:
        number, label = numbers_and_labels[item]
        form = FORMS[_SUPPLEMENTS[item][1]] if item in _SUPPLEMENTS else None
        questions.append(Question(f"q{number}", label, item, form=form))
    for item in _DETAILED_ITEMS:
        number, label = numbers_and_labels[item]
        questions.append(Question(f"q{number + 19}", f"{label}: change", item, is_change=True))
    for item in _DETAILED_ITEMS:
        number, label = numbers_and_labels[item]
        questions += [
            Question(f"q{number + 1 + index}", f"{label}: {counterparty}", item, counterparty=index)
            for index, counterparty in enumerate(_COUNTERPARTIES)
        ]
    return sorted(questions[:count], key=lambda question: question.name)


def sample_sizes(rng: np.random.Generator, industries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each firm's total assets (thousands of pounds) and employee count, correlated."""
    log_scale = rng.normal(size=len(industries))
    assets = np.array([industry.assets for industry in INDUSTRIES])[industries]
    staff = np.array([industry.staff for industry in INDUSTRIES])[industries]
    staff = staff * np.exp(log_scale + rng.normal(0, 0.8, len(industries)))
    return assets * np.exp(1.7 * log_scale) + 20, np.round(staff).astype(int)


def sample_answers(
    rng: np.random.Generator,
    questions: Sequence[Question],
    *,
    industries: np.ndarray,
    secondary_industries: np.ndarray,
    assets: np.ndarray,
    staff: np.ndarray,
    period_count: int,
) -> Iterator[np.ndarray]:
    """Yield an array (n_questions, n_firms) per period, oldest first, with NaN for no answer."""
    count = len(industries)
    asked_items = {question.item for question in questions}
    secondary_weight = rng.beta(0.6, 3, (count, 1))
    weights = {}
    for section in _SECTIONS:
        profiles = _parse_profiles(section)
        mixture = (1 - secondary_weight) * profiles[industries]
        mixture += secondary_weight * profiles[secondary_industries]
        weights[section] = rng.gamma(_CONCENTRATION * (mixture + _BASELINE_PROPORTION)) + 1e-9
    # Firms with fee income have a much higher asset turnover than lenders.
    fee_weights = weights["income"][:, _ITEMS_BY_SECTION["income"].index("fees")]
    fee_ratio = fee_weights / weights["income"].sum(axis=1)
    yields = 0.02 * np.exp(2.6 * fee_ratio + rng.normal(0, 0.7, count))
    solvency = np.where(rng.random(count) < 0.06, -0.5, 1)
    reports_detail = rng.random(count) < np.clip(np.log10(assets) / 5 - 0.2, 0.1, 0.9)
    counterparty_weights = {
        item: _sample_counterparty_weights(rng, industries, item)
        for item in sorted({q.item for q in questions if q.counterparty is not None})
    }
    previous = _sample_accounts(rng, weights, assets, yields, solvency, staff, asked_items)
    for _ in range(period_count):
        assets = assets * np.exp(rng.normal(0.01, 0.08, count))
        current = _sample_accounts(rng, weights, assets, yields, solvency, staff, asked_items)
        yield _fill_questionnaire(
            rng, questions, current, previous, counterparty_weights, reports_detail
        )
        previous = current


@cache
def _parse_profiles(section: str) -> np.ndarray:
    """Return mean proportions (n_industries, n_items). The item "other ..." takes the residual."""
    items = _COMPONENTS[section]
    proportions = np.zeros((len(INDUSTRIES), len(items)))
    for row, industry in zip(proportions, INDUSTRIES, strict=True):
        tokens = industry.profile.split()
        percentages = dict(zip(tokens[::2], tokens[1::2], strict=True))
        row[:] = [float(percentages.get(item, 0)) / 100 for item in items]
        row[items.index(f"other {section}")] = 1 - row.sum()
    return np.maximum(proportions, 0)


def _sample_counterparty_weights(
    rng: np.random.Generator, industries: np.ndarray, item: str
) -> np.ndarray:
    """Return sparse weights (n_counterparties, n_firms) that depend on each firm's family."""
    # The families' means ignore the seed, so that every register is from one population.
    population_rng = np.random.default_rng(list(item.encode()))
    families, family_indices = np.unique(FAMILIES, return_inverse=True)
    means = population_rng.dirichlet(np.ones(len(_COUNTERPARTIES)), len(families) + 1)
    probabilities = (means[family_indices] + 3 * means[-1]).astype(np.float32)[industries].T / 2
    weights = np.maximum(probabilities - rng.random(probabilities.shape, np.float32), 0)
    weights[0] += 1e-9
    return weights


def _sample_accounts(
    rng: np.random.Generator,
    weights: dict[str, np.ndarray],
    assets: np.ndarray,
    yields: np.ndarray,
    solvency: np.ndarray,
    staff: np.ndarray,
    asked_items: set[str],
) -> ArraysByItem:
    count = len(assets)
    amounts: ArraysByItem = {}
    totals = {"assets": assets, "liabilities": assets}
    totals["income"] = assets * yields * np.exp(rng.normal(0, 0.15, count))
    for section, total in totals.items():
        ratios = weights[section] * np.exp(rng.normal(0, 0.12, weights[section].shape))
        ratios /= ratios.sum(axis=1, keepdims=True)
        ratios[ratios < 0.004] = 0
        if section == "liabilities":
            equity, ratios = ratios[:, -1] * solvency, ratios[:, :-1]
            total = total * (1 - equity) / np.maximum(ratios.sum(axis=1), 1e-9)
        items, item_amounts = _ITEMS_BY_SECTION[section], np.round(ratios.T * total)
        amounts |= dict(zip(items, item_amounts, strict=True))
        amounts[section] = item_amounts.sum(axis=0)
        unasked = sum(amounts[item] for item in items if item not in asked_items)
        amounts[f"other {section}"] = amounts[f"other {section}"] + unasked
    amounts["equity"] = amounts["assets"] - amounts["liabilities"]
    amounts["profit"] = np.round(amounts["income"] * rng.normal(0.18, 0.25, count))
    amounts["pay"] = np.round(staff * rng.lognormal(2.6, 0.3, count))
    for item, (_, _, sources) in _SUPPLEMENTS.items():
        amounts[item] = np.round(sum(amounts[s] for s in sources) * rng.beta(1.5, 5, count))
    return amounts


def _fill_questionnaire(
    rng: np.random.Generator,
    questions: Sequence[Question],
    current: ArraysByItem,
    previous: ArraysByItem,
    counterparty_weights: ArraysByItem,
    reports_detail: np.ndarray,
) -> np.ndarray:
    count = len(reports_detail)
    breakdowns = {}
    for item, weights in counterparty_weights.items():
        asked_count = sum(q.item == item and q.counterparty is not None for q in questions)
        ratios = weights[:asked_count] / weights.sum(axis=0).astype(float)
        breakdowns[item] = np.floor(ratios * current[item])
        breakdowns[item][0] += current[item] - breakdowns[item].sum(axis=0)
    skips_section = {section: rng.random(count) < 0.03 for section in (*_SECTIONS, None)}
    # Most firms leave a field empty when they have nothing to report; some write 0.
    reports_zeros = rng.random(count) < 0.2
    answers = np.empty((len(questions), count))
    for row, question in zip(answers, questions, strict=True):
        item = question.item
        is_blank = skips_section[_SECTION_BY_ITEM.get(item)]
        if question.counterparty is not None:
            row[:] = breakdowns[item][question.counterparty]
            is_blank = is_blank | ~reports_detail | (row == 0)
        elif question.is_change:
            row[:] = current[item] - previous[item]
            is_blank = is_blank | ~reports_detail | (row == 0)
        else:
            row[:] = current[item]
            is_blank = is_blank | ((row == 0) & ~reports_zeros & (item not in _SECTIONS))
        row[is_blank] = np.nan
    return answers
