"""A study's thirteen variables, its parameters and its limits."""

from dataclasses import dataclass

from classifier.serialization import StoredKeys

METHOD_LABELS = {"diana": "DIANA", "ward": "Ward", "consolidated": "DIANA consolidated by k-means"}
MIN_BANKS, MAX_BANKS = 16, 50_000  # The vote needs 12 banks after the outliers are removed.
MAX_CLUSTERS, MAX_COMPONENTS = 20, 10
DEFAULT_OUTLIER_SHARE = 0.0283  # The fraction that LOF removed in the paper.

# Each variable with its display label.
ASSETS = {
    "net_loans": "loans",
    "securities": "securities",
    "interbank_assets": "interbank lending",
    "trading_assets": "trading assets",
}
FUNDING = {
    "customer_deposits": "deposits",
    "wholesale_debt": "wholesale debt",
    "interbank_liabilities": "interbank borrowing",
    "equity": "equity",
}
INCOME = {
    "net_interest_income": "interest income",
    "fee_income": "fee income",
    "trading_income": "trading income",
    "other_income": "other income",
}
# Income variables are ratios to net banking income, and the others are ratios to total assets.
LABELS = {**ASSETS, **FUNDING, **INCOME, "assets_under_management": "assets under management"}
VARIABLES = tuple(LABELS)
NEAR_DUPLICATE_CORRELATION = 0.9


@dataclass(frozen=True)
class StudyConfig:
    """`k` is the number of clusters, or None to use the vote.

    `max_correlation` is the correlation above which a variable is dropped, or None to keep all.
    """

    method: str = "diana"
    k: int | None = None
    component_count: int = 3
    outlier_share: float = DEFAULT_OUTLIER_SHARE
    max_correlation: float | None = None

    def __post_init__(self) -> None:
        # Users read these in the admin and the API too, so they name no command-line option.
        if self.method not in METHOD_LABELS:
            methods = ", ".join(METHOD_LABELS)
            raise ValueError(f'The method must be one of {methods}, got "{self.method}".')
        if self.k is not None and not 2 <= self.k <= MAX_CLUSTERS:
            raise ValueError(
                f"The number of clusters must be from 2 to {MAX_CLUSTERS}, got {self.k}."
            )
        if not 1 <= self.component_count <= MAX_COMPONENTS:
            raise ValueError(
                f"The number of components must be from 1 to {MAX_COMPONENTS}, "
                f"got {self.component_count}."
            )
        if not 0 <= self.outlier_share <= 0.25:
            raise ValueError(
                f"The share of outliers must be from 0 to 0.25, got {self.outlier_share}."
            )
        if self.max_correlation is not None and not 0.5 <= self.max_correlation < 1:
            raise ValueError(
                "The correlation above which a variable is dropped must be at least 0.5 and "
                f"below 1, got {self.max_correlation}."
            )


# These keys are also the names of the command's options, the form's fields and the API's.
CONFIG_KEYS = StoredKeys(
    StudyConfig,
    method="method",
    k="k",
    component_count="components",
    outlier_share="outlier_share",
    max_correlation="drop_correlated",
)
