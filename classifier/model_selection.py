"""Cross-validation folds. A firm's fold is a hash of its reference, the same in every release."""

from collections.abc import Sequence
from zlib import crc32

import numpy as np
from numpy.typing import NDArray

from classifier.data import IndexArray

FOLD_COUNT = 5
FULL_MODEL_INDEX = FOLD_COUNT
"""The index of the model that holds out no fold. It predicts for firms outside the training set."""

TUNING_SPLITS = ((0, 1, 2), (3, 4))
"""Hyperparameters are tuned on each split separately. A fold's model uses the other split's."""


def hash_references(references: Sequence[str]) -> NDArray[np.uint32]:
    """Return the CRC-32 of each reference's UTF-8, mixed so that serial numbers sort randomly."""
    checksums = map(crc32, map(str.encode, references))
    mixed = [(product := crc * 0x9E3779B1 & 0xFFFFFFFF) ^ product >> 16 for crc in checksums]
    return np.array(mixed, np.uint32)


def assign_folds(id_hashes: NDArray[np.uint32]) -> IndexArray:
    """Return the fold of each result of `hash_references`."""
    return (id_hashes % FOLD_COUNT).astype(np.intp)


def select_fold_models(references: Sequence[str], trained_hashes: NDArray[np.uint32]) -> list[int]:
    """Return the index of the model that was not trained on each firm.

    It is the firm's fold if its hash is in the sorted `trained_hashes`, else FULL_MODEL_INDEX.
    """
    if not len(trained_hashes):
        return [FULL_MODEL_INDEX] * len(references)
    id_hashes = hash_references(references)
    matches = trained_hashes.take(trained_hashes.searchsorted(id_hashes), mode="clip").tolist()
    return [
        id_hash % FOLD_COUNT if id_hash == match else FULL_MODEL_INDEX
        for id_hash, match in zip(id_hashes.tolist(), matches, strict=True)
    ]


def get_tuning_split(fold: int) -> int:
    """Return the split that tunes the model of `fold`. The full model uses the larger one."""
    return 1 if fold in TUNING_SPLITS[0] else 0
