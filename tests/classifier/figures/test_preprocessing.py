import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from classifier import FirmBatch
from classifier.figures.preprocessing import ZERO_RANK, FigureTables, RankTransformer, find_totals


def test_find_totals_detects_assets_and_turnover_from_values():
    rng = np.random.default_rng(0)
    assets = rng.lognormal(10, 2, (500, 1))
    turnover = assets * rng.lognormal(-1.5, 0.8, (500, 1))
    components = [total * rng.uniform(0.2, 0.5, (500, 6)) for total in (assets, turnover)]
    values = np.hstack([*components, turnover, assets]).astype(np.float32)
    assert find_totals(values)[:2] == [13, 12]


@settings(max_examples=40, deadline=None, derandomize=True)
@given(arrays(np.float32, (12, 3), elements=st.floats(width=32)))
def test_ranks_preserve_order_and_treat_missing_as_zero(values):
    firms = FirmBatch.from_columns([""] * 12, figures=dict(zip("abc", values.T, strict=True)))
    figures = FigureTables.from_firms(firms, "abc")
    transformer = RankTransformer.fit(figures, "abc")
    features = np.nan_to_num(transformer.compute_values(figures))
    ranks = transformer.transform(figures).astype(int)
    assert (np.sign(ranks - ZERO_RANK) == np.sign(features)).all()
    assert (np.diff(np.take_along_axis(ranks, features.argsort(axis=0), 0), axis=0) >= 0).all()
