"""The method from end to end: outliers, scaling, components, trees, the vote and stability."""

from dataclasses import dataclass

import numpy as np

from classifier.banks.clustering import (
    Clustering,
    ClusteringData,
    find_alternative,
    get_tree_method,
)
from classifier.banks.config import MIN_BANKS, VARIABLES, StudyConfig
from classifier.banks.decomposition import RobustPCA, robpca
from classifier.banks.hierarchy import build_tree
from classifier.banks.model import ClusterModel
from classifier.banks.neighbors import lof
from classifier.banks.preprocessing import (
    FloatArray,
    IntArray,
    find_near_duplicates,
    find_varying_columns,
    standardize_columns,
)
from classifier.banks.validity.vote import ClusterCountVote, vote
from classifier.exceptions import ClusteringError

_LOF_NEIGHBOURS = 20


@dataclass(frozen=True)
class StudyResult:
    """Per-member arrays are in the order of `member_rows`."""

    outlier_factors: FloatArray  # The LOF of each input row.
    member_rows: IntArray
    outlier_rows: IntArray
    constant_variables: list[str]
    varying_variables: list[str]  # The rows and columns of `correlations`.
    correlations: FloatArray
    near_duplicates: dict[str, str]  # From each dropped variable to the one that it duplicates.
    pca: RobustPCA
    trees: dict[str, FloatArray]  # By tree method, as are `tree_labels` and `votes`.
    tree_labels: dict[str, IntArray]  # Each tree cut into the study's number of clusters.
    votes: dict[str, ClusterCountVote]
    clustering: Clustering
    alternative: Clustering | None
    model: ClusterModel


def fit_study(ratios: FloatArray, config: StudyConfig) -> StudyResult:
    """Cluster banks by `ratios`, shape (n_banks, 13). A column with any NaN is ignored.

    Raises `ClusteringError` if the banks are too few or too similar.
    """
    if len(ratios) < MIN_BANKS:
        raise ClusteringError(f"A study needs {MIN_BANKS} banks, and {len(ratios)} are left.")
    complete_columns = np.flatnonzero(~np.isnan(ratios).any(axis=0))
    factors, member_rows, outlier_rows = _find_outliers(
        ratios[:, complete_columns], config.outlier_share
    )
    members = ratios[member_rows]
    varying_columns = complete_columns[find_varying_columns(members[:, complete_columns])]
    varying_variables = _get_variable_names(varying_columns)
    correlations = np.atleast_2d(np.corrcoef(standardize_columns(members[:, varying_columns]).T))
    duplicates = find_near_duplicates(correlations, config.max_correlation or np.inf)
    columns = np.delete(varying_columns, [dropped for dropped, _ in duplicates])
    selected = members[:, columns]
    points = standardize_columns(selected)

    try:
        pca = robpca(points, config.component_count)
    except ValueError as error:
        raise ClusteringError(f"The banks are too similar to cluster. {error}") from error
    trees = {method: build_tree(pca.scores, method) for method in ("diana", "ward")}
    votes = {method: vote(pca.scores, method, tree=tree) for method, tree in trees.items()}
    k = config.k or votes[get_tree_method(config.method)].k
    if k > (distinct_count := len(np.unique(pca.scores.round(9), axis=0))):
        raise ClusteringError(f"Only {distinct_count} banks differ, too few for {k} clusters.")
    variables = _get_variable_names(complete_columns)
    data = ClusteringData(members[:, complete_columns], variables, selected, pca.scores, trees)
    clustering = Clustering(data, config.method, k)

    means, scales = selected.mean(axis=0), selected.std(axis=0, ddof=1)
    outliers = (ratios[outlier_rows][:, columns] - means) / scales
    model = ClusterModel(columns, means, scales, pca.loadings, points, clustering.labels, outliers)
    return StudyResult(
        outlier_factors=factors,
        member_rows=member_rows,
        outlier_rows=outlier_rows,
        constant_variables=_get_variable_names(np.setdiff1d(complete_columns, varying_columns)),
        varying_variables=varying_variables,
        correlations=correlations,
        near_duplicates={
            varying_variables[dropped]: varying_variables[kept] for dropped, kept in duplicates
        },
        pca=pca,
        trees=trees,
        tree_labels={method: Clustering(data, method, k).labels for method in trees},
        votes=votes,
        clustering=clustering,
        alternative=find_alternative(clustering, is_k_fixed=bool(config.k)),
        model=model.calibrate_confidence(clustering.stability.assignment_counts),
    )


def _find_outliers(ratios: FloatArray, share: float) -> tuple[FloatArray, IntArray, IntArray]:
    """Return each row's LOF, the inlier row indices and the outlier row indices."""
    # ROBPCA and ties depend on the row order, so sort the rows by their values.
    order = np.lexsort(ratios.T[::-1]) if ratios.size else np.arange(len(ratios))
    # If most banks were neighbours, every bank would have the same local density.
    factors = lof(standardize_columns(ratios[order]), min(_LOF_NEIGHBOURS, len(ratios) // 3))
    threshold = np.sort(factors)[len(factors) - 1 - round(share * len(factors))]
    return factors[order.argsort()], order[factors <= threshold], order[factors > threshold]


def _get_variable_names(columns: IntArray) -> list[str]:
    return [VARIABLES[column] for column in columns]
