"""Banks' business models by Humblot's method (BNP Paribas): LOF, ROBPCA, DIANA and a vote.

Public names are imported lazily, so that importing the package loads neither numba nor SciPy.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from classifier.banks.decomposition import robpca
    from classifier.banks.hierarchy import cophenetic_correlation, cut, diana, ward
    from classifier.banks.neighbors import lof
    from classifier.banks.validity.vote import vote

__all__ = ["cophenetic_correlation", "cut", "diana", "lof", "robpca", "vote", "ward"]

_MODULES = {
    "cophenetic_correlation": "hierarchy",
    "cut": "hierarchy",
    "diana": "hierarchy",
    "lof": "neighbors",
    "robpca": "decomposition",
    "vote": "validity.vote",
    "ward": "hierarchy",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
