"""Agreement with the stored results of R, within the tolerances documented beside them."""

import json

import numpy as np
import polars as pl
import pytest
from scipy.linalg import subspace_angles

from classifier.banks import cophenetic_correlation, cut, diana, lof, robpca, vote, ward
from classifier.banks.hierarchy import compute_structure_coefficient

BANK_DATASETS = ["ties60", "banks300", "banks2125"]
INDEX_NAMES_BY_R_COLUMN = {
    "Pseudot2": "PseudoT2",
    "Ptbiserial": "PtBiserial",
    "CritValue_Duda": "Duda critical",
    "CritValue_PseudoT2": "PseudoT2 critical",
    "Fvalue_Beale": "Beale p-value",
}


class ReferenceResults:
    def __init__(self, directory):
        self.directory = directory
        self.summary = json.loads((directory / "summary.json").read_text())
        self.inputs = self.read_table("input").drop("id").to_numpy()
        self.scores = self.inputs
        if "robpca" in self.summary:
            self.scores = self.read_table("robpca_scores").select("PC1", "PC2", "PC3").to_numpy()

    def read_table(self, name):
        path = self.directory / f"{name}.csv"
        return pl.read_csv(path, infer_schema_length=None, null_values="NA")

    def assert_cuts_equal(self, method, tree):
        expected = self.read_table(f"{method}_cuts")
        for k in range(2, 11):
            np.testing.assert_array_equal(cut(tree, k) + 1, expected[f"k{k}"].to_numpy())


@pytest.fixture
def reference(shared, dataset):
    return ReferenceResults(shared / "reference" / "clustering" / dataset)


@pytest.mark.parametrize("dataset", ["grid40", *BANK_DATASETS])
def test_diana_matches_r_merges(reference):
    scores, merges = reference.scores, reference.read_table("diana_merges")
    tree, sides = diana(scores), merges.select("left", "right").to_numpy()
    assert (tree[:, :2] == np.where(sides < 0, -sides - 1, sides + len(scores) - 1)).all()
    np.testing.assert_allclose(tree[:, 2], merges["height"], rtol=0, atol=1e-10)
    reference.assert_cuts_equal("diana", tree)
    reference.assert_cuts_equal("diana", diana(scores, 10))
    expected = reference.summary["diana"]
    assert cophenetic_correlation(scores, tree) == pytest.approx(expected["cophenetic_correlation"])
    assert compute_structure_coefficient(tree) == pytest.approx(expected["coefficient"])


@pytest.mark.parametrize("dataset", BANK_DATASETS)
def test_ward_matches_r_cuts(reference):
    tree = ward(reference.scores)
    reference.assert_cuts_equal("ward", tree)
    heights = reference.read_table("ward_merges")["height"].sort()
    np.testing.assert_allclose(tree[:, 2], heights, rtol=0, atol=1e-10)
    expected = reference.summary["ward"]["cophenetic_correlation"]
    assert cophenetic_correlation(reference.scores, tree) == pytest.approx(expected)


@pytest.mark.parametrize("dataset", BANK_DATASETS)
@pytest.mark.parametrize("neighbours", [5, 20])
def test_lof_matches_r(reference, neighbours):
    expected = list(map(float, reference.read_table("lof")[f"lof_minpts{neighbours + 1}"]))
    np.testing.assert_allclose(lof(reference.inputs, neighbours), expected, rtol=1e-8)


@pytest.mark.parametrize("dataset", BANK_DATASETS)
def test_robpca_matches_r_subspace(reference):
    pca, expected = robpca(reference.inputs), reference.summary["robpca"]
    assert pca.h == expected["h"]
    assert np.degrees(subspace_angles(pca.loadings, np.array(expected["loadings"])).max()) < 1e-6
    expected_labels = reference.read_table("diana_cuts")["k5"].to_numpy()
    assert (cut(diana(pca.scores), 5) + 1 == expected_labels).all()
    np.testing.assert_allclose(pca.eigenvalues, expected["eigenvalues"], rtol=0.02)
    expected_outliers = reference.read_table("robpca_scores")["outlier"].to_numpy()
    assert (pca.is_outlier == expected_outliers).mean() >= 0.995


@pytest.mark.parametrize("dataset", BANK_DATASETS)
@pytest.mark.parametrize("method", ["diana", "ward"])
def test_vote_matches_r_values_and_choices_except_gap(reference, method):
    result = vote(reference.scores, method)
    for column in reference.read_table(f"nbclust_{method}_values").drop("k", "^.*Gap$"):
        actual = result.values[INDEX_NAMES_BY_R_COLUMN.get(column.name, column.name)]
        expected = [np.nan if value is None else float(value) for value in column]
        np.testing.assert_allclose(actual, expected, rtol=1e-8, atol=1e-15, err_msg=column.name)
    best = reference.read_table(f"nbclust_{method}_best").filter(pl.col("index") != "Gap")
    expected_choices = {index: k if k and k > 1 else None for index, k, _ in best.iter_rows()}
    assert {index: result.choices[index] for index in expected_choices} == expected_choices
