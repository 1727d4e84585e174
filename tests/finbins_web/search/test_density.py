"""No single firm's figures can be read from a search's files."""

import html
import json
import re

import numpy as np
import polars as pl
import pytest
from django.core.management import call_command
from hypothesis import given, settings
from hypothesis import strategies as st

from finbins_web.search.density import estimate_density
from finbins_web.search.plots import plot_pair_densities


def render_chart(values, codes=None):
    codes = codes or ["64191"] * len(values[0])
    plot_data = {"largest": sorted(set(codes)), "codes": codes, "values": np.array(values).tolist()}
    return plot_pair_densities(plot_data, list("abcd")[: len(values)], {}, 5)


def parse_charts(page):
    return [json.loads(html.unescape(text)) for text in re.findall('data-figure="(.*?)"', page)]


@settings(max_examples=25, deadline=None, derandomize=True)
@given(seed=st.integers(0, 999), outlier=st.floats(1e12, 1e30), outlier_count=st.integers(1, 9))
def test_chart_does_not_depend_on_the_size_of_outliers(seed, outlier, outlier_count):
    values = np.random.default_rng(seed).lognormal(10, 1, (3, 150))
    charts = set()
    for amount in (1e12, outlier, -outlier):
        values[:, :outlier_count] = amount
        charts.add(render_chart(values))
    [chart] = charts
    assert parse_charts(chart)[0]["layout"]["xaxis"]["range"][1] < 16


def test_chart_does_not_depend_on_a_firms_value_within_its_cell():
    values = np.random.default_rng(0).lognormal(10, 1, (2, 150))
    charts = set()
    for amount in (20_000, 31_234.56, 50_000):
        values[:, 0] = amount
        charts.add(render_chart(values))
    assert len(charts) == 1


@pytest.mark.parametrize(("firm_count", "is_shown"), [(9, False), (10, True)])
def test_chart_omits_a_code_with_fewer_than_ten_firms(firm_count, is_shown):
    values = np.full((2, 50 + firm_count), 3000.0)
    [chart] = parse_charts(render_chart(values, ["large"] * 50 + ["small"] * firm_count))
    assert [trace["name"] for trace in chart["data"]] == ["large"] + ["small"] * is_shown


def test_chart_is_omitted_without_a_pair_of_figures_or_enough_firms():
    assert render_chart(np.ones((1, 100))) is None
    assert render_chart(np.ones((2, 9))) is None


def test_density_region_holds_about_three_quarters_of_the_firms():
    positions = np.random.default_rng(0).normal([6, -3], [2.5, 1.5], (3000, 2))
    grid = estimate_density(positions)
    rows, columns = np.nonzero(grid.values >= 1)
    region = set(zip(grid.x[columns], grid.y[rows], strict=True))
    coverage = np.mean([tuple(cell) in region for cell in np.rint(positions)])
    assert 0.72 < coverage < 0.82
    assert (6, -3) in region and (-3, 6) not in region


def test_density_pools_sparse_cells_but_keeps_zero_apart():
    grid = estimate_density(np.array([[0, y] for y in (5, 6, 7, 8)] * 3, float))
    rows, columns = np.nonzero(grid.values >= 1)
    assert set(grid.y[rows]) == {5, 6, 7, 8} and 0 in grid.x[columns]
    assert grid.values[:, grid.x > 1].sum() == 0


def test_output_directory_has_no_figure_of_any_firm(
    separable_firms, run_jobs, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    firms = separable_firms.with_columns(pl.col(pl.Float64).round().cast(pl.Int64) * 10 + 1_000_003)
    (tmp_path / "firms.csv").write_text(firms.write_csv() + ",64191,64191" + ",7654321" * 8 + "\n")
    options = {"level": [5], "configuration": ["rf"], "skip_bad_rows": True}
    call_command("search", "firms.csv", out="results", **options)

    files = {path.name: path.read_text() for path in (tmp_path / "results").iterdir()}
    assert files.keys() == {"report.html", "candidates.csv", "summary.json"}
    assert "7654321" in (tmp_path / "firms.bad-rows.csv").read_text()
    files["report.html"] = files["report.html"].partition("<body>")[2]
    numbers = set(re.findall(r"(?<![\d.])\d{7,}", "\n".join(files.values())))
    assert not numbers & set(firms.select(pl.col(pl.Int64)).to_numpy().astype(str).ravel())
    _, density_chart = parse_charts(files["report.html"])
    assert {trace["type"] for trace in density_chart["data"]} == {"contour"}
