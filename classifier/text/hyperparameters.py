"""The hyperparameters that tuning selects, and their keys in `TextCoder.settings_`."""

from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

from classifier.serialization import StoredKeys

# The stacking weight of each component, when there are too few coded firms to fit it. The keys are
# stored. "words" is the linear model; `fit_embedding_components` and `compute_log_priors`
# describe the others.
DEFAULT_WEIGHTS = {
    "words": 0.65,
    "firms": 0.4,
    "breadth": -0.2,
    "vacancy": 1.0,
    "scheme": 0.45,
    "network": 0.3,
    "prior": 1.1,
    "unused": 1.0,
}
DEFAULT_LINEAR_WEIGHTS = {"words": 1.0, "prior": 0.9, "unused": 1.0}


@dataclass(frozen=True)
class TextHyperparameters:
    learning_rate: float = 3.0
    epoch_multiplier: float = 1.0  # on the default epoch count
    prefix_sharing: float = 0.5  # the fraction of a gradient applied to codes with a common prefix
    margin: float = 0.0  # in log odds, by which the true class must lead in training
    use_bigrams: bool = True
    use_ngram_idf: bool = True
    position_decay: float = 0.0  # A description's last word counts 1 / (1 + position_decay).
    name_weight: float = 1.0
    phrase_weight: float = 1.0
    inverse_temperature: float = 0.7  # Below 1, it lowers the highest probabilities.
    # If this is empty no word vectors are used, and without "network" no MLP is trained.
    stacking_weights: Mapping[str, float] = field(default_factory=DEFAULT_WEIGHTS.copy)
    # The stacking weights of a model without word vectors.
    linear_weights: Mapping[str, float] = field(default_factory=DEFAULT_LINEAR_WEIGHTS.copy)

    def to_settings(self) -> dict[str, Any]:
        """Return a JSON-serializable copy, by stored key."""
        return deepcopy(_KEYS.to_dict(self))

    def apply_settings(self, settings: Mapping[str, Any]) -> TextHyperparameters:
        """Return a copy with the values in `settings`, which has some or all stored keys."""
        current = self.to_settings()
        if unknown := sorted(settings.keys() - current.keys()):
            raise ValueError(f"settings has unknown keys {unknown}. Valid keys: {list(current)}.")
        return _KEYS.from_dict(current | dict(settings))

    @staticmethod
    def from_settings(settings: Mapping[str, Any]) -> TextHyperparameters:
        """Invert `to_settings`. A missing key raises `KeyError`."""
        return _KEYS.from_dict(settings)


_KEYS = StoredKeys(
    TextHyperparameters,
    learning_rate="rate",
    epoch_multiplier="passes",
    prefix_sharing="sharing",
    margin="margin",
    use_bigrams="pairs",
    use_ngram_idf="gram_rarity",
    position_decay="fading",
    name_weight="name_weight",
    phrase_weight="phrase_weight",
    inverse_temperature="certainty",
    stacking_weights="blend",
    linear_weights="blend_of_words",
)

# A long description is most informative at its start, and outweighs the name and the class priors.
LONG_TEXT_DEFAULTS = TextHyperparameters(
    learning_rate=8.0,
    use_bigrams=False,
    position_decay=5.0,
    name_weight=0.3,
    stacking_weights={
        "words": 0.7,
        "firms": 0.85,
        "breadth": -0.05,
        "vacancy": 0.9,
        "prior": 0.75,
        "unused": 1.0,
    },
    linear_weights=DEFAULT_LINEAR_WEIGHTS | {"prior": 0.65},
)
