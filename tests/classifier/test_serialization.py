import io
import json
import zipfile
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from classifier import FirmBatch, RegisterCoder
from classifier.exceptions import ModelLoadError
from classifier.serialization import StoredKeys, pack_artifact, unpack_artifact


class Split(NamedTuple):
    threshold: float
    column: int = 0


def test_stored_keys_must_cover_every_field_once():
    for keys in (
        {"threshold": "cut"},
        {"threshold": "a", "column": "a"},
        {"cut": "a", "column": "b"},
    ):
        with pytest.raises(TypeError, match="needs a distinct stored key"):
            StoredKeys(Split, **keys)


def test_stored_keys_do_not_default_a_missing_key():
    with pytest.raises(KeyError, match="col"):
        StoredKeys(Split, threshold="cut", column="col").from_dict({"cut": 0.5})


@settings(max_examples=300, deadline=None, derandomize=True)
@given(st.integers(0, 10**6), st.integers(1, 255), st.booleans())
def test_unpack_detects_corruption(position, mask, truncate):
    data = bytearray(pack_artifact({"key": 1}, {"values": np.arange(99)}))
    data[position % len(data)] ^= mask
    try:
        header, arrays = unpack_artifact(bytes(data[: position % len(data)] if truncate else data))
    except ModelLoadError:
        return
    # A changed timestamp is harmless, and a changed directory entry can hide the array.
    assert not truncate
    assert header == {"key": 1}
    assert [array.tolist() for array in arrays.values()] in ([list(range(99))], [])


def generate_damaged_parts(parts, name):
    header, arrays = unpack_artifact(parts[name])
    yield {key: part for key, part in parts.items() if key != name}
    yield parts | {name: parts[name][:-50]}
    for key in header:
        yield parts | {name: pack_artifact({k: v for k, v in header.items() if k != key}, arrays)}
    for key in arrays:
        yield parts | {name: pack_artifact(header, {k: v for k, v in arrays.items() if k != key})}


@pytest.mark.parametrize("name", ["about", "version", "text-5", "figures-5", "peers"])
def test_damaged_model_raises_model_load_error(fitted_register, name):
    firm = FirmBatch.from_columns(["new"], descriptions=["mortgages"], figures={"Assets": [1]})

    def load_and_use(parts):
        model = RegisterCoder.from_parts(parts)
        model.warm()
        model.explain_prediction(firm, None, "6419")

    for parts in generate_damaged_parts(fitted_register.model.to_parts(), name):
        with pytest.raises(ModelLoadError, match="Train again"):
            load_and_use(parts)


def test_unpack_rejects_newer_format():
    with pytest.raises(ModelLoadError, match="format 99"):
        unpack_artifact(pack_artifact({"format": 99}))


def test_every_artifact_is_versioned_plain_arrays(fitted_register):
    for name, part in fitted_register.model.to_parts().items():
        with np.load(io.BytesIO(part), allow_pickle=False) as archive:
            assert json.loads(archive["header.json"])["format"] == 1, name
            arrays = [archive[key] for key in archive.files if key != "header.json"]
        assert all(array.dtype.kind in "biufU" for array in arrays), name


def test_pack_and_unpack_reject_pickles():
    objects, part = np.array([{"any": "object"}]), io.BytesIO(pack_artifact({}))
    with pytest.raises(ValueError, match="allow_pickle"):
        pack_artifact({}, {"objects": objects})
    with zipfile.ZipFile(part, "a") as archive, archive.open("objects.npy", "w") as member:
        np.save(member, objects)
    with pytest.raises(ValueError, match="allow_pickle"):
        unpack_artifact(part.getvalue())
