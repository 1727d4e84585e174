from dataclasses import replace

import numpy as np
import pytest
from fixtures.registers import build_code_tree, generate_coded_firms

from classifier import CodeTree, RegisterCoder
from classifier.figures import boosting
from classifier.model_selection import assign_folds, hash_references
from classifier.serialization import pack_artifact, unpack_artifact

TREE = build_code_tree()


@pytest.fixture(scope="module")
def tunable_register():
    """The smallest size at which the figure models are tuned."""
    return generate_coded_firms(1000, with_text=False)


def create_plan(firms, codes, tree=TREE):
    return RegisterCoder(tree).create_training_plan(firms, codes)


def test_firm_is_never_predicted_by_model_trained_on_its_code():
    register = generate_coded_firms(120, with_text=False)
    rows = np.flatnonzero(assign_folds(hash_references(register.firms.references)) == 2)
    changed_codes = register.codes.copy()
    for row in rows:
        changed_codes[row] = "6530"
    expected = create_plan(register.firms, register.codes).run_step("figures-2", {})
    assert create_plan(register.firms, changed_codes).run_step("figures-2", {}) == expected

    model = RegisterCoder(TREE).fit(register.firms, changed_codes)
    firms = register.firms.take_rows(rows)
    renamed = replace(firms, references=[f"new {reference}" for reference in firms.references])
    column = model.classes_.tolist().index("6530")
    assert model.predict_proba(firms)[:, column].max() < 0.1
    assert model.predict_proba(renamed)[:, column].mean() > 0.2


def test_steps_give_same_model_in_any_order_on_fresh_plans():
    register = generate_coded_firms(80)
    expected = RegisterCoder(TREE).fit(register.firms, register.codes).to_parts()
    firms, codes = register.firms.take_rows(np.arange(80)[::-1]), register.codes[::-1]
    artifacts = {}
    for stage in create_plan(firms, codes).list_stages():
        for step in reversed(stage):
            artifacts |= create_plan(firms, codes).run_step(step, artifacts)
    assert artifacts | create_plan(firms, codes).assemble_model(artifacts) == expected


def test_grid_search_selects_best_params_without_other_split(monkeypatch, tunable_register):
    firms, codes, tree = tunable_register.firms, tunable_register.codes, CodeTree({}, {})
    stump, expected = {"max_depth": 1, "min_child_weight": 1000}, boosting.PARAMETER_GRID[0]
    monkeypatch.setattr(boosting, "PARAMETER_GRID", [stump, expected])
    tuning_steps = create_plan(firms, codes, tree).list_stages()[0]
    assert {"tune-figures-forest-1", "tune-figures-boosting-0"} < set(tuning_steps)
    in_other_split = assign_folds(hash_references(firms.references)) > 2
    for labels in (codes, np.where(in_other_split, "6419", codes).tolist()):
        [artifact] = (
            create_plan(firms, labels, tree).run_step("tune-figures-boosting-0", {}).values()
        )
        assert unpack_artifact(artifact)[0]["settings"] == expected


@pytest.mark.parametrize(("fold", "split"), [(0, 1), (2, 1), (3, 0)])
def test_fold_uses_params_tuned_on_other_split(tunable_register, fold, split):
    plan = create_plan(tunable_register.firms, tunable_register.codes, CodeTree({}, {}))
    steps = [step for step in plan.list_stages()[0] if step.endswith(f"-{split}")]
    artifacts = dict.fromkeys(steps, pack_artifact({"settings": None}))
    assert len(artifacts) == 3
    assert list(plan.run_step(f"figures-{fold}", artifacts)) == [f"figures-{fold}"]
