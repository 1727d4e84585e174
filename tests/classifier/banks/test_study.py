import numpy as np
import polars as pl
import pytest
from sklearn.metrics import silhouette_score

from classifier.banks.config import INCOME, VARIABLES, StudyConfig
from classifier.banks.model import ClusterModel
from classifier.banks.profiles import PUBLISHED_PROFILES, name_clusters
from classifier.banks.study import fit_study
from classifier.exceptions import ClusteringError, ModelLoadError
from classifier.serialization import pack_artifact, unpack_artifact
from finbins_web.banks.synthetic import generate_bank_filings

COLUMNS = {name: index for index, name in enumerate(VARIABLES)}


def sample_banks(bank_count, seed):
    """Return synthetic banks' ratios, and the names of their true business models."""
    filings = generate_bank_filings(bank_count, range(2020, 2021), seed)
    assets, income = pl.col("total_assets"), pl.sum_horizontal(*INCOME)
    ratios = (pl.col(name) / (income if name in INCOME else assets) for name in VARIABLES)
    return filings.select(ratios).to_numpy(writable=True), filings["drawn_from"].to_numpy()


def get_names(clustering):
    return np.array([cluster_name.name for cluster_name in clustering.names])


@pytest.fixture
def ratios():
    return sample_banks(300, seed=0)[0]


@pytest.fixture(scope="module")
def result():
    return fit_study(sample_banks(300, seed=0)[0], StudyConfig())


def test_fit_study_recovers_five_published_models(result):
    names, true_names = get_names(result.clustering), sample_banks(300, seed=0)[1]
    assert set(names) == set(PUBLISHED_PROFILES)
    assert (names[result.model.labels] == true_names[result.member_rows]).mean() > 0.95
    assert result.clustering.stability.jaccard.min() > 0.8 and result.alternative is None


def test_alternative_has_five_noisy_models_when_vote_selects_three():
    ratios, true_names = sample_banks(300, seed=3)
    ratios += np.random.default_rng(0).normal(0, np.minimum(0.03, 0.3 * ratios))
    result = fit_study(ratios, StudyConfig())
    alternative = result.alternative
    assert result.clustering.k == 3 and alternative.published_count == alternative.k == 5
    names = get_names(alternative)[alternative.labels]
    assert (names == true_names[result.member_rows]).mean() > 0.9
    rerun = fit_study(ratios, StudyConfig("consolidated", k=5)).clustering
    assert (rerun.labels == alternative.labels).all()
    assert (rerun.stability.jaccard == alternative.stability.jaccard).all()


def test_stable_fixed_k_has_no_alternative():
    assert fit_study(sample_banks(100, seed=0)[0], StudyConfig(k=2)).alternative is None


def test_silhouette_is_low_for_one_gaussian_and_high_for_distinct_models(result):
    gaussian = fit_study(np.random.default_rng(0).normal(size=(60, 13)), StudyConfig()).clustering
    expected = silhouette_score(gaussian.data.scores, gaussian.labels)
    assert gaussian.silhouette == pytest.approx(expected)
    assert gaussian.silhouette < 0.4 and result.clustering.silhouette > 0.6


def test_fit_study_finds_planted_outlier_among_few_banks():
    ratios = sample_banks(20, seed=0)[0]
    ratios[7, COLUMNS["equity"]] = 0.9
    assert fit_study(ratios, StudyConfig()).outlier_rows.tolist() == [7]


def test_fit_study_does_not_depend_on_row_order(ratios, result):
    order = np.random.default_rng(0).permutation(300)
    shuffled = fit_study(ratios[order], StudyConfig())
    assert (order[shuffled.member_rows] == result.member_rows).all()
    assert shuffled.model.to_bytes() == result.model.to_bytes()


def test_fit_study_is_deterministic_without_cluster_structure():
    ratios = np.random.default_rng(0).normal(size=(80, 13))
    first, second = (fit_study(ratios, StudyConfig("consolidated", k=9)) for _ in range(2))
    np.testing.assert_array_equal(
        first.clustering.stability.assignment_counts, second.clustering.stability.assignment_counts
    )
    assert (first.votes["diana"].values["Gap"] == second.votes["diana"].values["Gap"]).all()


def test_loaded_model_reproduces_member_labels_and_predicts_new_banks(ratios, result):
    model = ClusterModel.from_bytes(result.model.to_bytes())
    members = model.predict(ratios[result.member_rows])
    assert (members.labels == model.labels).all() and not members.is_far.any()
    new_ratios, true_names = sample_banks(500, seed=1)
    predictions = model.predict(new_ratios)
    is_confident = predictions.confidence > 0.8
    is_correct = get_names(result.clustering)[predictions.labels] == true_names
    assert is_correct[is_confident].mean() > 0.98
    assert is_confident.mean() > 0.8 and predictions.is_far.mean() < 0.05
    assert (predictions.runner_up_labels != predictions.labels).all()


def test_model_is_stored_under_released_keys(result):
    header, arrays = unpack_artifact(result.model.to_bytes())
    assert header == {"softness": result.model.temperature, "reach": result.model.max_distance}
    assert " ".join(arrays) == "columns means deviations loadings members labels outliers"
    with pytest.raises(ModelLoadError, match="'softness' is missing"):
        ClusterModel.from_bytes(pack_artifact({}, arrays))


def test_model_marks_extreme_bank_as_far_and_cannot_predict_without_loans(ratios, result):
    extreme, incomplete = ratios[:2]
    extreme[COLUMNS["assets_under_management"]], incomplete[COLUMNS["net_loans"]] = 40, np.nan
    assert result.model.predict(extreme[None]).is_far.all()
    assert result.model.can_predict(np.array([extreme, incomplete])).tolist() == [True, False]


def test_confidence_is_low_between_two_clusters(ratios, result):
    members = ratios[result.member_rows]
    centroids = [members[result.model.labels == label].mean(axis=0) for label in (0, 1)]
    confidence = result.model.predict(np.linspace(*centroids, 21)).confidence
    assert confidence.min() < 0.3 and confidence[[0, -1]].min() > 0.9


def test_fit_study_drops_constant_missing_and_duplicate_variables():
    ratios = sample_banks(80, seed=2)[0]
    ratios[:, COLUMNS["trading_assets"]] = 0
    ratios[:, COLUMNS["trading_income"]] = np.nan
    ratios[:, COLUMNS["equity"]] = ratios[:, COLUMNS["wholesale_debt"]] / 2
    result = fit_study(ratios, StudyConfig("consolidated", k=3, max_correlation=0.999))
    assert result.constant_variables == ["trading_assets"]
    assert list(map(set, result.near_duplicates.items())) == [{"equity", "wholesale_debt"}]
    assert len(result.model.columns) == 10 and len(result.clustering.names) == 3


def test_fit_study_rejects_identical_banks():
    with pytest.raises(ClusteringError, match="differ between banks"):
        fit_study(np.ones((50, 13)), StudyConfig())


def test_name_clusters_gives_published_name_to_nearest_cluster_only():
    variables = ["net_loans", "customer_deposits", "net_interest_income"]
    means = np.array([[0.78, 0.80, 0.88], [0.83, 0.75, 0.83], [0.10, 0.75, 0.83]])
    labels = np.repeat([0, 1, 2], [40, 40, 10])
    names = name_clusters(means[labels], variables, labels)
    assert [name.is_published for name in names] == [False, True, False]
    assert [name.name for name in names[1:]] == ["Pure retail", "Low loans"]
