import numpy as np
from fixtures.registers import build_code_tree, generate_coded_firms

from classifier import CodeTree, FirmBatch, RegisterCoder
from classifier.label_noise import AuditRecord
from classifier.serialization import pack_artifact, unpack_artifact

REFERENCES = [str(row) for row in range(400)]


def test_noise_is_not_auto_codable_with_imbalanced_classes():
    codes = ["6419"] * 392 + ["6511"] * 8
    texts = ["takes deposits" if code == "6419" else "sells annuities" for code in codes]
    regions = {"region": ["N"] * 400}
    firms = FirmBatch.from_columns(REFERENCES, descriptions=texts, categories=regions)
    model = RegisterCoder(build_code_tree()).fit(firms, codes)
    texts = ["takes deposits", "", "Ltd", "n/a", "haha", "asdfgh jkl"]
    for categories in (None, {"region": ["N"] * 6}):
        new = FirmBatch.from_columns(list("abcdef"), descriptions=texts, categories=categories)
        predictions = model.predict_with_diagnostics(new, [None] * 6)
        assert predictions.is_auto_codable.tolist() == [True] + [False] * 5
    assert predictions.unknown_word_ratio[[0, 4]].tolist() == [0, 1]


def test_unseen_code_is_not_auto_codable_at_any_threshold():
    titles = {"6419": "Banks", "6511": "Life insurance", "9602": "Hairdressing and beauty salons"}
    texts = ["takes deposits", "sells annuities"] * 200
    model = RegisterCoder(CodeTree(dict.fromkeys(titles), titles))
    model.fit(FirmBatch.from_columns(REFERENCES, descriptions=texts), ["6419", "6511"] * 200)
    header, arrays = unpack_artifact(model.to_parts()["version"])
    for entry in header["blends"]:
        entry["folds"] = [stacker | {"cut": 0} for stacker in entry["folds"]]
    model = RegisterCoder.from_parts(model.to_parts() | {"version": pack_artifact(header, arrays)})
    new = FirmBatch.from_columns(["a", "b"], descriptions=["takes deposits", titles["9602"]])
    predictions = model.predict_with_diagnostics(new, [None, None])
    assert predictions.codes[:, 0].tolist() == ["6419", "9602"]
    assert predictions.is_auto_codable.tolist() == [True, False]


def test_label_noise_prevents_automatic_coding_until_audited():
    register = generate_coded_firms(600, error_rate=0.12, with_figures=False)
    firms, codes, model = register.firms, register.codes, RegisterCoder(build_code_tree())
    artifacts = model.fit(firms, codes).to_parts()
    automatic = model.evaluation_["automatic"]
    assert (automatic["share"], automatic["cause"]) == (0, "wrong_recorded_codes")
    assert "Wrong recorded codes" in automatic["message"]
    coverage = {entry["target_error"]: entry["share"] for entry in automatic["other_targets"]}
    assert coverage[0.2] > 0.9
    assert not model.predict_with_diagnostics(firms, codes).is_auto_codable.any()

    audits = [
        AuditRecord(firms.references[row], register.truth[row], codes[row]) for row in range(250)
    ]
    artifacts |= model.create_training_plan(firms, codes).assemble_model(artifacts, audits)
    model = RegisterCoder.from_parts(artifacts)
    assert model.evaluation_["automatic"]["basis"] == "audits"
    assert model.evaluation_["wrong_codes"]["audits_wrong"] == register.wrong[:250].sum()
    new = generate_coded_firms(300, seed=1, with_figures=False, prefix="new")
    predictions = model.predict_with_diagnostics(new.firms, [None] * 300)
    assert predictions.is_auto_codable.mean() > 0.8
    assert np.mean((predictions.codes[:, 0] != new.truth)[predictions.is_auto_codable]) < 0.05
