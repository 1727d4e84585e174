import json
import multiprocessing
import pickle

import joblib
import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import cross_val_score

from classifier.exceptions import ModelLoadError
from classifier.serialization import pack_artifact, unpack_artifact
from classifier.text import INSEE, TextCoder, training

WORDS_BY_CODE = {
    "01110": "wheat barley farming crops",
    "43220": "plumbing heating boilers drains",
    "64191": "bank deposits loans accounts",
    "65110": "insurance annuities policies assurance",
}
CODES = list(WORDS_BY_CODE)
FILLERS = ["services", "local", "family", "national", "quality", "general", "trading", "business"]
PHRASES = [("86230", "Dental practice; dentists and orthodontists"), ("64191", "Banks")]


def generate_texts(count, seed=0, error_rate=0.0):
    rng = np.random.default_rng(seed)
    codes = rng.choice(CODES, count)
    texts = [
        " ".join([*rng.choice(WORDS_BY_CODE[code].split(), 2), *rng.choice(FILLERS, 2)])
        for code in codes
    ]
    return texts, np.where(rng.random(count) < error_rate, rng.choice(CODES, count), codes)


def create_coder(**options):
    return TextCoder(pretrained="off", **options)


@pytest.fixture(scope="module")
def coder():
    return create_coder().fit(*generate_texts(300))


@pytest.fixture(scope="module")
def large_register():
    """100,000 texts and their codes."""
    texts, codes = generate_texts(500)
    return texts * 200, codes.tolist() * 200


@pytest.mark.parametrize("options", [{}, {"loss": "ova"}, {"recipe": INSEE}])
def test_predict_classifies_new_texts_and_misspelled_words(options):
    fitted = create_coder(**options).fit(*generate_texts(100))
    assert fitted.score(*generate_texts(50, seed=1)) == 1
    assert fitted.predict(["PLUMBNG", "insurence"]).tolist() == ["43220", "65110"]


def test_clone_is_unfitted_and_can_be_cross_validated(coder):
    cloned = clone(coder)
    assert cloned.get_params() == coder.get_params()
    with pytest.raises(NotFittedError):
        cloned.predict(["bank"])
    assert cross_val_score(cloned, *generate_texts(60), cv=2).min() > 0.9


def test_predict_returns_integer_codes_as_integers():
    assert create_coder().fit(["bank", "farm"], [7, 3]).predict(["farm"]).tolist() == [3]


def test_suggest_returns_highest_probabilities_in_order(coder):
    codes, top_probabilities = coder.suggest(["bank or insurance loans"])
    probabilities = coder.predict_proba(["bank or insurance loans"])[0]
    assert codes[0].tolist() == coder.classes_[np.argsort(-probabilities)].tolist()
    assert top_probabilities[0].tolist() == sorted(probabilities, reverse=True)
    assert coder.suggest([])[0].shape == coder.predict_proba([]).shape == (0, 4)


@settings(derandomize=True, deadline=None, max_examples=40)
@given(
    st.lists(st.text() | st.sampled_from([*WORDS_BY_CODE.values(), "x" * 500, None]), min_size=1)
)
def test_predict_proba_is_independent_of_batch(coder, texts):
    batched = coder.predict_proba(texts)
    assert np.array_equal(batched, np.vstack([coder.predict_proba([text]) for text in texts]))
    np.testing.assert_allclose(batched.sum(axis=1), 1, atol=1e-5)


def test_fit_with_tuned_settings_reproduces_model(coder):
    tuned = json.loads(json.dumps(coder.settings_))
    assert create_coder(settings=tuned).fit(*generate_texts(300)).to_bytes() == coder.to_bytes()


def test_fit_in_forked_process_reproduces_model(coder):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        forked = pool.apply_async(create_coder().fit, generate_texts(300)).get(timeout=120)
    assert forked.to_bytes() == coder.to_bytes()


def test_from_bytes_reproduces_predictions():
    texts, codes = generate_texts(80)
    forms = {"form": [code[0] for code in codes]}
    fitted = create_coder(recipe=INSEE).fit(texts, codes, forms, phrases=PHRASES)
    loaded = TextCoder.from_bytes(fitted.to_bytes())
    assert np.array_equal(loaded.predict_proba(texts, forms), fitted.predict_proba(texts, forms))
    assert loaded.known_share(["dentist zzyx"]) == 0.5


def test_to_bytes_uses_released_keys(coder):
    header, arrays = unpack_artifact(coder.to_bytes())
    assert " ".join(header) == "language recipe loss settings classes categories stems word_vectors"
    assert " ".join(header["recipe"]) == "drop_numbers drop_single_letters drop_stop_words stem"
    assert " ".join(header["settings"]) == (
        "rate passes sharing margin pairs gram_rarity fading name_weight phrase_weight certainty "
        "blend blend_of_words"
    )
    assert " ".join(arrays) == (
        "keys rarity gram_keys scores.starts scores.codes scores.steps scores.scales "
        "meaning.centre meaning.direct meaning.first meaning.second familiar biases certainties"
    )


def test_from_bytes_rejects_model_with_missing_array(coder):
    header, arrays = unpack_artifact(coder.to_bytes())
    del arrays["scores.steps"]
    with pytest.raises(ModelLoadError, match="scores.steps"):
        TextCoder.from_bytes(pack_artifact(header, arrays))


def test_pickle_after_predict_reproduces_predictions():
    fitted = TextCoder().fit(*generate_texts(40), phrases=PHRASES)
    expected = fitted.predict_proba(["orthodontist", "bank"])
    unpickled = pickle.loads(pickle.dumps(fitted))
    assert np.array_equal(unpickled.predict_proba(["orthodontist", "bank"]), expected)


def test_known_share_works_on_read_only_memory_map(coder, tmp_path):
    joblib.dump(coder, tmp_path / "coder")
    assert joblib.load(tmp_path / "coder", mmap_mode="r").known_share(["bank zzyxq"]) == 0.5


def test_failed_fit_keeps_previous_model():
    fitted = create_coder().fit(["bank", "farm"], ["1", "2"])
    with pytest.raises(ValueError, match="unknown keys"):
        fitted.set_params(settings={"speed": 1}).fit(["bank", "farm"], ["8", "9"])
    assert fitted.predict(["farm"]).tolist() == ["2"]


def test_predict_uses_name_and_description():
    names, codes = generate_texts(100)
    fitted = create_coder().fit(["services"] * 100, codes, names=names)
    assert fitted.predict(["", "boilers"], names=["Barley Ltd", ""]).tolist() == ["01110", "43220"]


@pytest.mark.parametrize(
    "to_table",
    [
        lambda values: {"form": values},
        lambda values: pl.DataFrame({"form": values}),
        lambda values: np.array(values, object)[:, None],
    ],
)
def test_predict_uses_categories_and_ignores_missing_or_unseen_values(to_table):
    fitted = create_coder().fit(["advice"] * 60, ["69", "70"] * 30, to_table(["LLP", "PLC"] * 30))
    assert fitted.predict(["advice"] * 2, to_table(["llp", "PLC"])).tolist() == ["69", "70"]
    expected = fitted.predict_proba(["advice"] * 2)
    assert np.array_equal(fitted.predict_proba(["advice"] * 2, to_table([None, "new"])), expected)


def test_predict_classifies_non_latin_scripts():
    texts = ["ремонт обуви", "商业银行", "보험 회사"]
    fitted = create_coder(language="russian").fit(texts, ["1", "2", "3"])
    assert fitted.predict(["Ремонтная", "银行", "보험"]).tolist() == ["1", "2", "3"]


def test_fit_accepts_phrases_without_firms():
    fitted = create_coder().fit([], [], phrases=PHRASES)
    assert fitted.predict(["dentist", "bank"]).tolist() == ["86230", "64191"]


def test_unused_codes_get_little_probability_but_can_be_suggested():
    unused = [(f"9{number}", f"general business services {number}x") for number in range(60)]
    fitted = create_coder().fit(*generate_texts(200), phrases=PHRASES + unused)
    probabilities = fitted.predict_proba([*generate_texts(50, seed=1)[0], ""])
    assert probabilities[:, ~np.isin(fitted.classes_, CODES)].sum(axis=1).max() < 0.01
    assert fitted.predict(["general services"])[0] in CODES
    assert "86230" in fitted.suggest(["dentists and orthodontists"])[0]


@pytest.mark.parametrize("fixed_settings", [{}, None])
def test_out_of_vocabulary_text_raises_prior_of_unused_codes(fixed_settings):
    unused = [(f"9{number}", f"trade{number} and other work") for number in range(300)]
    phrases = [*unused, ("96020", "Hairdressing and other beauty treatment")]
    fitted = create_coder(settings=fixed_settings).fit(*generate_texts(450), phrases=phrases)
    probabilities = fitted.predict_proba(["Hairdressing salon", ""])[:, fitted.classes_ == "96020"]
    assert "96020" in fitted.suggest(["Hairdressing salon"])[0]
    assert probabilities[0] > 0.002 > 0.0001 > probabilities[1]
    assert fitted.predict(["Bank loans for a hairdressing salon"]) == "64191"


def test_unused_code_has_higher_temperature():
    fitted = create_coder().fit(*generate_texts(20), phrases=PHRASES)
    header, arrays = unpack_artifact(fitted.to_bytes())
    np.testing.assert_allclose(arrays["certainties"], [0.7, 0.7, 0.7, 0.7, 0.35])
    uniform = TextCoder.from_bytes(
        pack_artifact(header, arrays | {"certainties": np.float32([0.7] * 5)})
    )
    actual, baseline = (
        model.suggest(["dental practice", "bank"])[1] for model in (fitted, uniform)
    )
    assert 2 / 3 < actual[0, 0] < baseline[0, 0]
    assert actual[1, 0] == baseline[1, 0]


def test_probabilities_are_low_when_codes_are_random():
    rng = np.random.default_rng(0)
    words = ["".join(letters) for letters in rng.choice(list("aeiklmnorst"), (600, 6))]
    texts = [" ".join(row) for row in rng.choice(words, (600, 3))]
    fitted = create_coder().fit(texts[:400], rng.choice(CODES, 400))
    assert fitted.suggest(texts[400:], count=1)[1].mean() < 0.35


def test_high_probabilities_are_calibrated():
    fitted = create_coder().fit(*generate_texts(1500, error_rate=0.1), names=["Acme"] * 1500)
    texts, codes = generate_texts(2000, seed=1, error_rate=0.1)
    predicted, probabilities = fitted.suggest(texts, names=["Acme"] * 2000, count=1)
    is_high, is_correct = probabilities[:, 0] > 0.9, predicted[:, 0] == codes
    assert is_high.sum() > 200
    assert probabilities[is_high].mean() == pytest.approx(is_correct[is_high].mean(), abs=0.03)


def test_large_register_fits_stacking_weights_despite_fixed_settings(large_register):
    priors_only = {"blend_of_words": {"words": 0.01, "prior": 1.0, "unused": 1.0}}
    fitted = create_coder(settings=priors_only).fit(*large_register)
    assert fitted.suggest(["bank loans"])[1].max() > 0.9


def test_vocabulary_subsample_keeps_rare_codes(large_register, monkeypatch):
    monkeypatch.setattr(training, "MAX_VOCABULARY_BYTES", 600_000)
    texts, codes = large_register
    rare_texts = [f"dentist{letter * 3}" for letter in "bcdfg"] * 4
    fitted = create_coder(settings={}).fit([*texts, *rare_texts], [*codes, *["86230"] * 20])
    assert fitted.known_share(rare_texts).min() == 1
    assert fitted.predict([rare_texts[0], "bank"]).tolist() == ["86230", "64191"]


def test_known_share_counts_noise_as_unknown_even_if_seen_in_training():
    texts = ["haha", "asdfgh", "xxx", "Plumbers Ltd"] * 10
    fitted = create_coder().fit(texts, ["1", "1", "1", "2"] * 10)
    assert np.isnan(fitted.known_share(["", "Ltd", "n/a", "The Co. 123", None])).all()
    ratios = fitted.known_share(["haha", "asdfgh", "xxx", "a plumber", "plumber jfkdl"])
    assert ratios.tolist() == [0, 0, 0, 1, 0.5]


@pytest.mark.parametrize("options", [{}, {"recipe": INSEE}])
def test_predict_proba_and_known_share_matches_separate_calls(options):
    fitted = create_coder(**options).fit(*generate_texts(100))
    texts = ["plumbing zzyx", "Limited", "banks and the bank", "", "qwrt haha farming"] * 40
    names = ["Plumbing Ltd", "", None, "Wheat plc", "Boilers"] * 40
    for _ in range(2):
        probabilities, ratios = fitted.predict_proba_and_known_share(texts, names=names)
        np.testing.assert_array_equal(ratios, [0.5, np.nan, 1, 1, 0.5] * 40)
        np.testing.assert_array_equal(probabilities, fitted.predict_proba(texts, names=names))


def test_telling_words_returns_input_words_without_punctuation_or_duplicates(coder):
    words = coder.telling_words("The “Boilers”, boilers; and a bank.", "43220", name="Plumbing Ltd")
    assert [word for word, _ in words] == ["boilers", "plumbing"]
    assert coder.telling_words("bank", "no such code") == []


@pytest.mark.parametrize(("texts", "codes"), [(["", None], ["1", "2"]), (["bank"], ["1"])])
def test_fit_accepts_empty_texts_or_single_code(texts, codes):
    probabilities = create_coder().fit(texts * 20, codes * 20).predict_proba(["bank"])
    np.testing.assert_allclose(probabilities, [[1 / len(codes)] * len(codes)], atol=1e-4)


@pytest.mark.parametrize(
    ("options", "arguments", "message"),
    [
        ({}, ([], []), "nothing to learn"),
        ({}, (["a", "b"], ["1"]), "2 texts but 1 codes"),
        ({}, (["a", "b"], ["1", None]), "no code"),
        ({}, (["a", "b"], ["1", 2]), "all as text"),
        ({}, ("ab", ["1", "2"]), "texts as a list.*got str"),
        ({}, (["a"], None), "codes as a list.*got NoneType"),
        ({}, (np.array([["a", "b"]]), ["1"]), r"got shape \(1, 2\)"),
        ({}, (["a"], ["1"], {"form": []}), "0 values of 'form'"),
        ({"language": "klingon"}, (["a"], ["1"]), "not a known language"),
        ({"loss": "hinge"}, (["a"], ["1"]), "softmax"),
        ({"settings": {"speed": 1}}, (["a"], ["1"]), r"unknown keys \['speed'\]"),
    ],
)
def test_fit_rejects_invalid_input(options, arguments, message):
    with pytest.raises(ValueError, match=message):
        create_coder(**options).fit(*arguments)


def test_predict_rejects_string_as_names(coder):
    with pytest.raises(ValueError, match="names as a list"):
        coder.predict(["bank", "farm"], names="AB")


def test_default_settings_weight_start_of_long_description_most():
    texts, codes = generate_texts(60)
    padding = " ".join(FILLERS * 5)
    fitted = create_coder(settings={}).fit([f"{text} {padding}" for text in texts], codes)
    both_orders = [f"bank {padding} plumbing", f"plumbing {padding} bank"]
    assert fitted.predict(both_orders).tolist() == ["64191", "43220"]
