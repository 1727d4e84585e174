"""Static word vectors, distilled once per host from a downloaded pretrained transformer."""

import hashlib
import json
import logging
import os
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from weakref import WeakValueDictionary

import numpy as np

from classifier.exceptions import ModelLoadError, PretrainedModelError, translate_load_errors
from classifier.serialization import StoredKeys, pack_artifact, unpack_artifact
from classifier.text._numba import Array, kernel
from classifier.text.embeddings import normalize_vector
from classifier.text.tokenizer import (
    FNV_OFFSET_BASIS,
    MAX_WORD_BYTES,
    build_hash_table,
    find_key,
    update_hash,
)
from classifier.text.vocabulary import SparseRows

logger = logging.getLogger(__name__)

_NUMBER_SIGN = ord("#")  # A piece such as "##ing" continues a word.
_INSTANCES: WeakValueDictionary[str, WordVectors] = WeakValueDictionary()

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
REVISION = "751bff37182d3f1213fa05d7196b954e230abad9"
SHA256_BY_FILE = {
    "tokenizer.json": "da0e79933b9ed51798a3ae27893d3c5fa4a201126cef75586296df9b4d2c62a0",
    "onnx/model_quantized.onnx": "afdb6f1a0e45b715d0bb9b11772f032c399babd23bfc31fed1c170afc848bdb1",
}
_MAX_TIMEOUT_SECONDS = 600
_CONTEXT_WORD = "industry"  # Before this word, "plant" and "bar" take their business senses.
_DIMENSION_COUNT = 192
_BATCH_SIZE = 128  # Fixed, since the rounding of a quantized model depends on the batch.


class WordVectors:
    """The vector of the piece with hash `keys[i]` is `quantized[i] * scales[i]`."""

    def __init__(self, keys: Array, quantized: Array, scales: Array) -> None:
        self.keys, self.quantized, self.scales = keys, quantized, scales
        self.table = build_hash_table(keys)
        digest = hashlib.sha256(b"".join(array.tobytes() for array in (keys, quantized, scales)))
        self.name = f"word-vectors-{digest.hexdigest()[:16]}"
        _INSTANCES.setdefault(self.name, self)

    @classmethod
    def from_pieces(cls, pieces: Sequence[str], vectors: Array) -> WordVectors:
        """Quantize `vectors`, shape (len(pieces), n_dimensions)."""
        keys = [_hash_bytes(np.frombuffer(piece.encode(), np.uint8)) for piece in pieces]
        scales = np.maximum(np.abs(vectors).max(axis=1) / 127, 1e-12).astype(np.float32)
        quantized = np.rint(vectors / scales[:, None]).astype(np.int8, order="C")
        return cls(np.array(keys, np.int64), quantized, scales)

    @staticmethod
    def get_loaded(name: str) -> WordVectors | None:
        """Return this process's instance called `name`, if any, so that models share one copy."""
        return _INSTANCES.get(name)

    def to_bytes(self) -> bytes:
        return pack_artifact({}, _KEYS.to_dict(self))

    @staticmethod
    @translate_load_errors()
    def from_bytes(data: bytes) -> WordVectors:
        return _KEYS.from_dict(unpack_artifact(data)[1])

    def to_kernel_arrays(self) -> tuple[Array, Array, Array]:
        return self.table, self.quantized, self.scales

    def embed_rows(self, data: Array, rows: SparseRows) -> Array:
        """Return `pool_word_vectors` of `rows`, whose spans refer to `data`."""
        return pool_word_vectors(data, tuple(rows), self.to_kernel_arrays())


_KEYS = StoredKeys(WordVectors, keys="keys", quantized="steps", scales="scales")


@kernel
def pool_word_vectors(data: Array, rows: tuple, word_vectors: tuple) -> Array:
    """Return the L2-normalized weighted sum of each row's word vectors, or zeros if it has none.

    `rows` has the fields of a `SparseRows`. The result has shape (n_samples, n_dimensions).
    """
    offsets, _, values, spans = rows
    table, quantized, scales = word_vectors
    embeddings = np.zeros((len(offsets) - 1, quantized.shape[1]), np.float32)
    pieces = np.empty(MAX_WORD_BYTES, np.int64)
    for row in range(len(embeddings)):
        for entry in range(offsets[row], offsets[row + 1]):
            if spans[entry, 1]:
                piece_count = _split_word(data, spans[entry, 0], spans[entry, 1], table, pieces)
                for index in range(piece_count):
                    piece = pieces[index]
                    factor = values[entry] * scales[piece]
                    for axis in range(quantized.shape[1]):
                        embeddings[row, axis] += factor * np.float32(quantized[piece, axis])
        normalize_vector(embeddings[row])
    return embeddings


@kernel
def _split_word(data: Array, start: int, end: int, table: Array, out: Array) -> int:
    """Write the longest-match WordPieces of `data[start:end]` to `out`, and return their count.

    The count is 0 if no sequence of pieces spells the word.
    """
    out[0] = find_key(table, _hash_bytes(data[start:end]))
    if out[0] >= 0:
        return 1
    count, prefix_key = 0, FNV_OFFSET_BASIS
    while start < end:
        key, out[count] = prefix_key, -1
        for index in range(start, end):
            key = update_hash(key, np.int64(data[index]))
            piece = find_key(table, key)
            if piece >= 0:
                out[count], start = piece, index + 1
        if out[count] < 0:
            return 0
        count += 1
        prefix_key = update_hash(update_hash(FNV_OFFSET_BASIS, _NUMBER_SIGN), _NUMBER_SIGN)
    return count


@kernel
def _hash_bytes(data: Array) -> int:
    key = FNV_OFFSET_BASIS
    for byte in data:
        key = update_hash(key, np.int64(byte))
    return key


def load_word_vectors(source: str | os.PathLike[str] | None = None) -> WordVectors | None:
    """Return the word vectors of the model in directory `source`, or None if it is "off".

    `source` defaults to FINBINS_PRETRAINED, and then to a download from Hugging Face. Raises
    `PretrainedModelError` if the model cannot be obtained; the next call tries again.
    """
    source = str(source or os.environ.get("FINBINS_PRETRAINED", "")).strip()
    return None if source.lower() == "off" else _load_or_distill(source)


def download_model() -> list[Path]:
    """Return the verified paths of `SHA256_BY_FILE`, downloading any missing or corrupt file."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    from huggingface_hub import constants

    # These override the client's timeout arguments, and httpcore2 overflows above 2**31 ms.
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_TIMEOUT_SECONDS)
    constants.HF_HUB_DOWNLOAD_TIMEOUT = min(constants.HF_HUB_DOWNLOAD_TIMEOUT, _MAX_TIMEOUT_SECONDS)
    try:
        return [_download_file(name, constants.HF_HUB_ETAG_TIMEOUT) for name in SHA256_BY_FILE]
    except Exception as error:  # The client's exceptions have no common base class.
        raise _create_error(f"Could not download {REPOSITORY} from Hugging Face", error) from error


def _download_file(name: str, timeout: float) -> Path:
    import huggingface_hub as hub

    cached_path = hub.try_to_load_from_cache(REPOSITORY, name, revision=REVISION)
    if isinstance(cached_path, str) and _is_intact(Path(cached_path), name):
        return Path(cached_path)
    is_corrupt = isinstance(cached_path, str)
    # One request first, because the download retries for minutes before it fails.
    url = hub.hf_hub_url(REPOSITORY, name, revision=REVISION)
    hub.get_hf_file_metadata(url, token=False, timeout=timeout)
    path = Path(
        hub.hf_hub_download(
            REPOSITORY, name, revision=REVISION, token=False, force_download=is_corrupt
        )
    )
    if not _is_intact(path, name):
        raise ValueError(f"{name} does not have the SHA-256 checksum of revision {REVISION}")
    return path


def _is_intact(path: Path, name: str) -> bool:
    return hashlib.sha256(path.read_bytes()).hexdigest() == SHA256_BY_FILE[name]


def _create_error(failure: str, cause: Exception) -> PretrainedModelError:
    detail = f"{type(cause).__name__}: {cause}".partition("\n")[0].rstrip(". ")
    return PretrainedModelError(
        f"{failure} ({detail}). Allow access to Hugging Face, or set FINBINS_PRETRAINED to a "
        f"directory that holds {' and '.join(SHA256_BY_FILE)} from {REPOSITORY}, or set "
        "FINBINS_PRETRAINED=off to train a less accurate text model without it. Then train again."
    )


@cache
def _load_or_distill(directory: str) -> WordVectors:
    if directory:
        paths = [Path(directory).expanduser() / name for name in SHA256_BY_FILE]
    else:
        paths = download_model()
    failure = f"Could not load the pretrained model in {paths[0].parent}"
    try:
        tokenizer, model = (path.read_bytes() for path in paths)
    except OSError as error:
        raise _create_error(failure, error) from error
    cache_path = _get_cache_path(tokenizer, model)
    with suppress(OSError, ModelLoadError):  # A missing or corrupt cache file is rebuilt.
        return WordVectors.from_bytes(cache_path.read_bytes())
    logger.info("Distilling word vectors from the pretrained model. This is done once.")
    try:
        word_vectors = _distill_word_vectors(json.loads(tokenizer)["model"]["vocab"], model)
    except Exception as error:  # ONNX Runtime's exceptions have no common base class.
        raise _create_error(failure, error) from error
    with suppress(OSError):  # Without a writable cache, the next process distills them again.
        cache_path.parent.mkdir(parents=True, exist_ok=True)
        temporary_path = cache_path.with_suffix(f".{os.urandom(4).hex()}")
        temporary_path.write_bytes(word_vectors.to_bytes())
        temporary_path.replace(cache_path)
    return word_vectors


def _get_cache_path(tokenizer: bytes, model: bytes) -> Path:
    parameters = f"{_CONTEXT_WORD} {_DIMENSION_COUNT}".encode()
    digest = hashlib.sha256(tokenizer + model + parameters).hexdigest()
    cache_directory = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
    return cache_directory / "finbins-text" / f"word-vectors-{digest[:16]}.npz"


def _distill_word_vectors(token_ids: dict[str, int], model: bytes) -> WordVectors:
    """Embed each WordPiece in a two-word phrase, and keep the leading principal components."""
    pieces = [
        piece for piece in token_ids if piece.isascii() and piece.removeprefix("##").isalnum()
    ]
    cls_id, context_id, sep_id = (token_ids[token] for token in ("[CLS]", _CONTEXT_WORD, "[SEP]"))
    phrases = np.array([[cls_id, token_ids[piece], context_id, sep_id] for piece in pieces])
    vectors = _embed_phrases(model, phrases)
    vectors -= vectors.mean(axis=0)
    components = np.linalg.eigh(vectors.T @ vectors)[1][:, -_DIMENSION_COUNT:]
    return WordVectors.from_pieces(pieces, vectors @ components)


def _embed_phrases(model: bytes, phrases: Array) -> Array:
    """Return the mean-pooled output of `model` for each row of token ids in `phrases`."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1  # No threads before a fork.
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    embeddings = []
    for start in range(0, len(phrases), _BATCH_SIZE):
        ids = phrases[start : start + _BATCH_SIZE].astype(np.int64)
        inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}
        embeddings.append(session.run(None, inputs)[0].mean(axis=1))
    return np.concatenate(embeddings)
