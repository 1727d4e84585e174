import polars as pl
import pytest

from finbins_web.core.exceptions import FinBinsError
from finbins_web.features.leakage import get_usable_features
from finbins_web.lifecycle.training import create_version
from finbins_web.register.models import Feature, Scheme

CODES = ["64191", "65110"] * 100


def create_firms(**columns):
    return pl.DataFrame({"firm_id": range(1, len(CODES) + 1), "code": CODES, **columns})


def test_import_excludes_copy_of_code_unless_forced(import_text):
    file = create_firms(cursic=CODES).write_csv()
    assert list(import_text(file)["left_out"]) == ["cursic"]
    selection = get_usable_features()
    assert "cursic" not in [*selection.figures.values(), *selection.categories]

    assert import_text(file, use=["CURSIC"])["left_out"] == {}
    with pytest.raises(FinBinsError, match="no such figure"):
        import_text(file, use=["absent"])


def test_training_excludes_copy_that_no_import_marked(import_text):
    import_text(create_firms(cursic=CODES).write_csv())
    Feature.objects.update(exclusion_reason="")
    version = create_version(scheme=Scheme.get_current(), changes={}, user=None)
    assert (list(version.exclusion_reasons), version.figures, version.categories) == (
        ["cursic"],
        [],
        [],
    )


def test_import_excludes_question_of_form_that_leaks_code(import_text):
    import_text(create_firms().write_csv())
    returns = "RUReference|IDBRPeriod|FormType|q1|q2|q3\n" + "".join(
        f"{row}|202012|{row % 2}|{row}|{row + 5}|{row if row % 4 == 1 else ''}\n"
        for row in range(1, len(CODES) + 1)
    )
    assert list(import_text(returns, kind="returns")["left_out"]) == ["q3"]
