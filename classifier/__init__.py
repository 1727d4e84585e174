"""The models of FinBins: arrays in, arrays out.

Names load on first use, so that importing the package costs nothing.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from classifier.data import FirmBatch
    from classifier.ensemble.estimator import RegisterCoder
    from classifier.figures.estimator import FigureCoder
    from classifier.hierarchy import CodeTree
    from classifier.text import TextCoder

__all__ = ["CodeTree", "FigureCoder", "FirmBatch", "RegisterCoder", "TextCoder"]

_EXPORT_PATHS = (
    "classifier.hierarchy.CodeTree",
    "classifier.figures.estimator.FigureCoder",
    "classifier.data.FirmBatch",
    "classifier.ensemble.estimator.RegisterCoder",
    "classifier.text.TextCoder",
)


def __getattr__(name: str) -> Any:
    for path in _EXPORT_PATHS:
        module, _, attribute = path.rpartition(".")
        if attribute == name:
            return getattr(import_module(module), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
