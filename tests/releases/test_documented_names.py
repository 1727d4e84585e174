"""Every Python name that release 0.1.0's user manual shows still resolves, with its parameters.

The names are in strings so that a refactoring tool cannot rename them here.
"""

from inspect import signature
from pkgutil import resolve_name

import pytest

# Each dotted path with parameters that a caller may pass by keyword, in their positional order.
DOCUMENTED_CALLABLES = {
    "classifier.TextCoder": "language random_state recipe loss settings",
    "classifier.TextCoder.fit": "texts codes categories names phrases",
    "classifier.TextCoder.predict_proba": "",
    "classifier.TextCoder.predict": "",
    "classifier.TextCoder.score": "",
    "classifier.TextCoder.suggest": "texts count",
    "classifier.TextCoder.telling_words": "text code",
    "classifier.TextCoder.known_share": "texts",
    "classifier.TextCoder.predict_proba_and_known_share": "texts",
    "classifier.TextCoder.to_bytes": "shared",
    "classifier.TextCoder.from_bytes": "data shared",
    "classifier.text.Recipe": "drop_numbers drop_single_letters drop_stop_words stem",
    "classifier.FigureCoder": "figures totals level",
    "classifier.FigureCoder.fit": "",
    "classifier.FigureCoder.predict_proba": "",
    "classifier.RegisterCoder": "",
    "classifier.RegisterCoder.to_parts": "",
    "classifier.RegisterCoder.from_parts": "",
    "classifier.RegisterCoder.warm": "",
    "classifier.suspicion.learn_from_decisions": "",
    "classifier.suspicion.recalibrate": "",
    "classifier.copies.find_copies": "",
    "classifier.banks.lof": "",
    "classifier.banks.robpca": "components",
    "classifier.banks.diana": "",
    "classifier.banks.ward": "",
    "classifier.banks.cut": "",
    "classifier.banks.cophenetic_correlation": "",
    "classifier.banks.vote": "tree",
}

# Programs from the manual, for the attributes that exist only on results and fitted estimators.
DOCUMENTED_PROGRAMS = {
    "text": """
from classifier import TextCoder
from classifier.text import INSEE

coder = TextCoder(recipe=INSEE).fit(["retail bank", "life insurer"], ["64191", "65110"])
codes, probabilities = coder.suggest(["retail banks"])
assert codes[0][0] == "64191" and list(coder.classes_) == ["64191", "65110"]
assert TextCoder(settings=coder.settings_).settings == coder.settings_
""",
    "figures": """
import numpy as np
from classifier import FigureCoder

figures = np.random.default_rng(0).normal(size=(40, 3))
coder = FigureCoder().fit(figures, ["64191", "65110"] * 20)
assert coder.predict_proba(figures).shape == (40, len(coder.classes_))
""",
    "banks": """
import numpy as np
from classifier.banks import cut, diana, robpca, vote

points = np.random.default_rng(0).normal(size=(300, 13))
scores = robpca(points, components=3).scores
tree = diana(scores)
clusters = cut(tree, vote(scores, tree=tree).k)
assert scores.shape == (300, 3) and clusters.shape == (300,)
""",
}


@pytest.mark.parametrize(("path", "parameters"), DOCUMENTED_CALLABLES.items())
def test_documented_callable_keeps_its_parameters(path, parameters):
    expected = parameters.split()
    actual = signature(resolve_name(path)).parameters
    assert [name for name in actual if name in expected] == expected


@pytest.mark.parametrize("name", DOCUMENTED_PROGRAMS)
def test_documented_program_runs(name, monkeypatch):
    monkeypatch.setenv("FINBINS_PRETRAINED", "off")
    exec(DOCUMENTED_PROGRAMS[name], {})
