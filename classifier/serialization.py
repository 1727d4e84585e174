"""The format of every stored artifact: a NumPy .npz file with a JSON header, never a pickle."""

import inspect
import io
import json
import zipfile
from annotationlib import Format
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from classifier.exceptions import ModelLoadError

FORMAT_VERSION = 1

NamedArrays = Mapping[str, NDArray[Any]]


class StoredKeys[Record]:
    """The stored key of each field of a record class, so that a rename cannot change the format.

    `keys` maps every parameter of `record_class` to its key, in the order in which they are stored.

    >>> from typing import NamedTuple
    >>> class Split(NamedTuple):
    ...     threshold: float
    >>> keys = StoredKeys(Split, threshold="cut")
    >>> keys.to_dict(Split(0.5)), keys.from_dict({"cut": 0.5})
    ({'cut': 0.5}, Split(threshold=0.5))
    """

    def __init__(self, record_class: Callable[..., Record], /, **keys: str) -> None:
        fields = inspect.signature(record_class, annotation_format=Format.STRING).parameters
        if fields.keys() != keys.keys() or len(set(keys.values())) < len(keys):
            raise TypeError(f"Each of {list(fields)} needs a distinct stored key, got {keys}.")
        self._record_class = record_class
        self._keys = keys

    def to_dict(self, record: Record) -> dict[str, Any]:
        """Return the fields of `record` by stored key. Values are not copied or converted."""
        return {key: getattr(record, field) for field, key in self._keys.items()}

    def from_dict(self, stored: Mapping[str, Any]) -> Record:
        """Build a record, ignoring other keys of `stored`. A missing key raises `KeyError`."""
        return self._record_class(**{field: stored[key] for field, key in self._keys.items()})


def pack_artifact(header: Mapping[str, Any], arrays: NamedArrays | None = None) -> bytes:
    """Serialize a JSON `header` and `arrays`. Equal arguments give equal bytes."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        header_json = json.dumps({"format": FORMAT_VERSION, **header})
        archive.writestr(zipfile.ZipInfo("header.json"), header_json)
        for name, array in (arrays or {}).items():
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)
    return buffer.getvalue()


def unpack_artifact(data: bytes) -> tuple[dict[str, Any], dict[str, NDArray[Any]]]:
    """Return the header and arrays of `pack_artifact`, or raise `ModelLoadError`."""
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            header = json.loads(archive.read("header.json"))
            format_version = int(header.pop("format"))
            names = [name for name in archive.namelist() if name != "header.json"]
            arrays = {name.removesuffix(".npy"): _read_array(archive, name) for name in names}
    except MemoryError:
        raise
    except Exception as error:  # zipfile, json and NumPy raise many types for corrupt bytes.
        raise ModelLoadError(f"The stored model is corrupt: {error!r}. Train again.") from error
    if format_version > FORMAT_VERSION:
        raise ModelLoadError(
            f"The model is stored in format {format_version} and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade FinBins, or train again."
        )
    return header, arrays


def _read_array(archive: zipfile.ZipFile, name: str) -> NDArray[Any]:
    with archive.open(name) as member:
        array = np.lib.format.read_array(member, allow_pickle=False)
        member.read()  # zipfile verifies the CRC only at the end of a member.
    return array


def bytes_to_array(data: bytes) -> NDArray[np.uint8]:
    """Wrap `data` as an array, to nest it in another artifact."""
    return np.frombuffer(data, np.uint8)


def add_key_prefix(prefix: str, arrays: NamedArrays) -> dict[str, NDArray[Any]]:
    """Return `arrays` with each key changed to "prefix.key"."""
    return {f"{prefix}.{name}": array for name, array in arrays.items()}


def select_key_prefix(prefix: str, arrays: NamedArrays) -> dict[str, NDArray[Any]]:
    """Return the arrays whose keys are "prefix.key", by key. It reverses `add_key_prefix`."""
    start = f"{prefix}."
    return {name[len(start) :]: array for name, array in arrays.items() if name.startswith(start)}
