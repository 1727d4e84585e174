import json
import os
import socket
import subprocess
import sys

import numpy as np
import pytest
from fixtures.registers import build_code_tree, generate_coded_firms

from classifier import RegisterCoder, TextCoder
from classifier.exceptions import PretrainedModelError
from classifier.text.pretrained import REPOSITORY, REVISION, SHA256_BY_FILE, download_model

PHRASES = [("1", "Dental practice"), ("2", "Growing of cereals"), ("3", "Legal activities")]
UNSEEN_TEXTS = ["orthodontist", "wheat farm", "attorney"]
DOWNLOAD_PROGRAM = "from classifier.text.pretrained import download_model; download_model()"
LOAD_PROGRAM = "from classifier.text.pretrained import load_word_vectors as f; print(f().name)"


@pytest.fixture(scope="module")
def coder():
    return TextCoder().fit([], [], phrases=PHRASES)


@pytest.fixture(scope="module")
def model_files():
    return dict(zip(SHA256_BY_FILE, (path.read_bytes() for path in download_model()), strict=True))


def run_python(program, environment):
    return subprocess.run(
        [sys.executable, "-c", program],
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )


def write_files(directory, files):
    for name, content in files.items():
        (directory / name).parent.mkdir(exist_ok=True)
        (directory / name).write_bytes(content)


def test_word_vectors_classify_unseen_words(coder):
    assert coder.predict(UNSEEN_TEXTS).tolist() == ["1", "2", "3"]


def test_word_vectors_find_unused_code_when_every_name_has_unseen_words():
    rng = np.random.default_rng(0)
    codes = rng.choice(["Bank", "Insurance"], 300)
    names = [f"{''.join(rng.choice(list('aeiklmnorst'), 7))} {code} Ltd" for code in codes]
    other_phrases = [(f"9{number}", f"Trade {number}") for number in range(100)]
    coder = TextCoder().fit([""] * 300, codes, names=names, phrases=PHRASES + other_phrases)
    new_names = ["Wheat and Barley Farms Ltd", "Farmers Bank Ltd"]
    assert coder.predict(["", ""], names=new_names).tolist() == ["2", "Bank"]


def test_predict_proba_with_word_vectors_is_independent_of_batch(coder):
    in_batch = coder.predict_proba(UNSEEN_TEXTS * 100)[-1:]
    assert np.array_equal(in_batch, coder.predict_proba(UNSEEN_TEXTS[-1:]))


@pytest.mark.parametrize("shared", [None, {}])
def test_from_bytes_needs_no_pretrained_model_and_shares_word_vectors(coder, shared, tmp_path):
    stored = coder.to_bytes(shared)
    assert (len(stored) > 1e6) == (shared is None)
    write_files(tmp_path, {"model": stored, **(shared or {})})
    program = f"""
from pathlib import Path
from classifier import TextCoder
parts = {{path.name: path.read_bytes() for path in Path({str(tmp_path)!r}).iterdir()}}
first, second = (TextCoder.from_bytes(parts["model"], parts) for _ in range(2))
assert first._model.word_vectors is second._model.word_vectors
print(first.predict_proba({UNSEEN_TEXTS}).tolist())
"""
    process = run_python(program, {"FINBINS_PRETRAINED": "off"})
    assert process.returncode == 0, process.stderr
    expected = coder.predict_proba(UNSEEN_TEXTS)
    # Kernels loaded from numba's cache can round differently from freshly compiled ones.
    np.testing.assert_allclose(json.loads(process.stdout), expected, atol=1e-6)
    assert np.array_equal(
        TextCoder.from_bytes(stored, shared).predict_proba(UNSEEN_TEXTS), expected
    )


def test_fit_without_word_vectors_accepts_settings_tuned_with_them(coder, monkeypatch):
    monkeypatch.setenv("FINBINS_PRETRAINED", "off")
    refitted = TextCoder(settings=coder.settings_).fit([], [], phrases=PHRASES)
    assert refitted.predict(["cereals"]).tolist() == ["2"]
    assert len(refitted.to_bytes()) < 1e5


def test_directory_gives_same_model_as_download(coder, model_files, tmp_path, monkeypatch):
    write_files(tmp_path, model_files)
    monkeypatch.setenv("FINBINS_PRETRAINED", str(tmp_path))
    assert TextCoder().fit([], [], phrases=PHRASES).to_bytes() == coder.to_bytes()


def test_fit_rejects_directory_without_model(tmp_path):
    with pytest.raises(PretrainedModelError, match=r"No such file.*tokenizer\.json'\)"):
        TextCoder(pretrained=str(tmp_path)).fit([], [], phrases=PHRASES)


@pytest.mark.parametrize("name", SHA256_BY_FILE)
def test_fit_rejects_directory_with_truncated_file(model_files, name, tmp_path):
    write_files(tmp_path, model_files | {name: model_files[name][:1000]})
    with pytest.raises(PretrainedModelError, match=f"Could not load .* in {tmp_path}"):
        TextCoder(pretrained=str(tmp_path)).fit([], [], phrases=PHRASES)


def test_download_requests_pinned_revision_despite_huge_timeouts(mock_hub, model_files):
    mock_hub.files = model_files
    timeouts = dict.fromkeys(["HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"], "1500000000")
    process = run_python(DOWNLOAD_PROGRAM, mock_hub.environment | timeouts)
    assert process.returncode == 0, process.stderr
    assert mock_hub.downloads == [
        f"/{REPOSITORY}/resolve/{REVISION}/{name}" for name in model_files
    ]


def test_download_rejects_file_with_wrong_checksum(mock_hub):
    mock_hub.files = {"tokenizer.json": b"<html>Log in to the proxy</html>"}
    process = run_python(DOWNLOAD_PROGRAM, mock_hub.environment)
    assert "tokenizer.json does not have the SHA-256 checksum" in process.stderr.splitlines()[-1]


def test_corrupt_caches_are_rebuilt(mock_hub, model_files, tmp_path):
    mock_hub.files = model_files
    environment = mock_hub.environment | {"XDG_CACHE_HOME": str(tmp_path)}
    first_run = run_python(LOAD_PROGRAM, environment)
    assert first_run.stdout.startswith("word-vectors-"), first_run.stderr
    paths = [*tmp_path.glob("finbins-text/*.npz"), *tmp_path.glob("hub-cache/*/snapshots/*/*/*")]
    originals = [path.read_bytes() for path in paths]
    assert len(originals) == 2
    for path, content in zip(paths, originals, strict=True):
        middle = len(content) // 2
        path.write_bytes(content[:middle] + b"corrupt" + content[middle + 7 :])
    mock_hub.downloads.clear()

    assert run_python(LOAD_PROGRAM, environment).stdout == first_run.stdout
    assert [path.read_bytes() for path in paths] == originals
    assert [url.rpartition("/")[2] for url in mock_hub.downloads] == ["model_quantized.onnx"]

    mock_hub.files = {}
    assert run_python(LOAD_PROGRAM, environment).stdout == first_run.stdout


def test_fit_without_connection_fails_without_retries_and_gives_remedy(mock_hub):
    program = "from classifier import TextCoder; TextCoder().fit(['bank', 'farm'], ['1', '2'])"
    with socket.socket() as unconnectable:
        unconnectable.bind(("127.0.0.1", 0))
        endpoint = {"HF_ENDPOINT": f"http://127.0.0.1:{unconnectable.getsockname()[1]}"}
        process = run_python(program, mock_hub.environment | endpoint)
    message = process.stderr.splitlines()[-1]
    assert "PretrainedModelError: Could not download" in message
    assert "FINBINS_PRETRAINED=off" in message
    assert "Retrying" not in process.stderr


def test_assemble_rejects_folds_trained_with_and_without_word_vectors(monkeypatch):
    register = generate_coded_firms(60, with_figures=False)
    training = RegisterCoder(build_code_tree()).create_training_plan(register.firms, register.codes)
    parts = {}
    for stage in training.list_stages():
        for step in stage:
            monkeypatch.setenv("FINBINS_PRETRAINED", "off" if step == "text-2" else "")
            parts |= training.run_step(step, parts)
    with pytest.raises(PretrainedModelError, match="same value on every worker"):
        training.assemble_model(parts)
