import numpy as np

from classifier.model_selection import assign_folds, hash_references


def test_folds_are_the_same_in_every_release():
    id_hashes = hash_references(["1", "2", "49900001234", "Société"])
    assert assign_folds(id_hashes).tolist() == [3, 1, 1, 2]


def test_folds_are_balanced_for_serial_numbers():
    id_hashes = hash_references([str(5 * number) for number in range(10_000)])
    assert np.bincount(assign_folds(id_hashes)).min() > 1850
