"""Classifies firms by name and description (after Faria and Seimandi, INSEE, 2023)."""

from classifier.text.estimator import TextCoder
from classifier.text.preprocessing import INSEE, Recipe

__all__ = ["INSEE", "Recipe", "TextCoder"]
