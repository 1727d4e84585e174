"""Two synthetic years of a register, through the real jobs, on a temporary installation.

Firms are born and change activity, a new channel sends informal text, and simulated coders
work a fixed number of cases a week. The peer is an office that re-checks firms in rotation.
"""

import argparse
import logging
import os
import shutil
import time
from dataclasses import replace
from pathlib import Path

import polars as pl

from benchmarks.measuring import print_row, print_table
from benchmarks.simulation_data import SimulationConfig

QUICK_CONFIG = SimulationConfig(
    firm_count=600,
    week_count=14,
    new_channel_week=6,
    bad_challenger_week=14,
    change_rate=0.2,
    weekly_cases=8,
    weekly_audits=1,
)
POOLED_WEEKS = 8  # Weeks that are pooled to measure accuracy.


def compute_accuracies(result, config: SimulationConfig) -> dict[str, float]:
    """Return top-1 accuracy on new firms before and after the new channel and the retraining."""
    promotion_weeks = [week for week, version in result.trainings if version.is_live]
    retrained = min(
        (week for week in promotion_weeks if week >= config.new_channel_week),
        default=config.week_count,
    )
    spans = {
        "before": (config.new_channel_week - POOLED_WEEKS, config.new_channel_week - 1),
        "changed": (config.new_channel_week, retrained),
        "retrained": (retrained + 1, retrained + POOLED_WEEKS),
        "last": (max(config.week_count - POOLED_WEEKS, retrained) + 1, config.week_count),
    }
    accuracy = pl.col("correct_suggestions").sum() / pl.col("born").sum()
    return {
        name: result.weeks.filter(pl.col("week").is_between(*span)).select(accuracy).item()
        for name, span in spans.items()
    }


def print_report(result, config: SimulationConfig) -> None:
    total, accuracies = result.weeks.sum().row(0, named=True), compute_accuracies(result, config)
    alerts = [week - config.new_channel_week for week, _ in result.alerts]
    first = min((lag for lag in alerts if lag >= 0), default=None)
    recovery = (
        "{before:.1%} before, {changed:.1%} after the change, {retrained:.1%} once retrained, "
        "{last:.1%} at the end"
    )
    measured = {
        "No alert before the change": f"{sum(lag < 0 for lag in alerts)} alerts",
        "An alert within two weeks": "none" if first is None else f"in week {first + 1}",
        "Recovery: new firms' first suggestion right": recovery.format(**accuracies),
        "A bad challenger is held back": result.bad_challenger.status,
        "Automatic codes wrong": f"{total['automatic_wrong']} of {total['automatic']}",
    }
    print_table(["Target", "Measured"], measured.items())
    print_table(["Wrong codes corrected (target 5x)", "Cases", "FinBins", "Rotation", "Ratio"], [])
    for effort, title in (
        ("cases", "Rotation gets all the coders' time"),
        ("checks", "Rotation, too, spends time on firms without a code"),
    ):
        corrected, baseline = total["corrected"], total[f"rotation_{effort}"]
        print_row(title, total[effort], corrected, baseline, f"{corrected / max(baseline, 1):.1f}x")
    events = [
        (week, f"{version}, {version.status}. {version.reason}")
        for week, version in result.trainings
    ]
    print()
    for week, text in sorted(events + result.alerts):
        print(f"- Week {week}: {text}")


def save_chart(result, config: SimulationConfig, path: Path) -> None:
    from playwright.sync_api import sync_playwright
    from plotly.subplots import make_subplots

    from finbins_web.core.charts import COLOURS

    weeks = result.weeks
    trainings = [(week, version.is_live) for week, version in result.trainings]
    titles = ["New firms whose first suggestion is right", "Wrong codes corrected, at equal effort"]
    figure = make_subplots(2, shared_xaxes=True, subplot_titles=titles, vertical_spacing=0.12)
    accuracy = weeks["correct_suggestions"] / weeks["born"]

    def add_trace(row, name, colour, x, y, **style) -> None:
        style = {"mode": "lines"} | style
        figure.add_scatter(x=list(x), y=list(y), name=name, row=row, col=1, **style)
        figure.data[-1].update(line_color=COLOURS[colour], marker_color=COLOURS[colour])

    add_trace(1, "Each week", 5, weeks["week"], accuracy, mode="markers", marker_size=5)
    add_trace(1, "Mean of four weeks", 0, weeks["week"], accuracy.rolling_mean(4))
    for name, colour, symbol, event_weeks in (
        ("Alert", 3, "triangle-up", [week for week, _ in result.alerts]),
        ("New model goes live", 2, "diamond", [week for week, is_live in trainings if is_live]),
        ("Challenger held back", 4, "x", [week for week, is_live in trainings if not is_live]),
    ):
        marker_style = {"mode": "markers", "marker_symbol": symbol, "marker_size": 12}
        add_trace(1, name, colour, event_weeks, [1.03] * len(event_weeks), **marker_style)
    add_trace(2, "FinBins", 1, weeks["week"], weeks["corrected"].cum_sum())
    add_trace(2, "Rotation", 6, weeks["week"], weeks["rotation_cases"].cum_sum(), line_dash="dash")
    change = {"annotation_text": "A new channel", "annotation_position": "bottom left"}
    figure.add_vline(config.new_channel_week - 0.5, line_dash="dot", row=1, col=1, **change)
    figure.update_layout(
        title="Two simulated years of a synthetic register", template="plotly_white"
    )
    figure.update_yaxes(title="Share of firms", tickformat=".0%", row=1)
    figure.update_yaxes(title="Codes, in all", row=2)
    figure.update_xaxes(title="Week", row=2)
    with sync_playwright() as playwright:
        chromium = os.environ.get("CHROMIUM") or shutil.which("chromium")
        browser = playwright.chromium.launch(executable_path=chromium)
        page = browser.new_page(viewport={"width": 1000, "height": 680})
        page.set_content(figure.to_html(default_height="660px", config={"staticPlot": True}))
        page.wait_for_selector(".legend")
        page.screenshot(path=path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a small register for a quarter")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--chart", type=Path, help="write the chart to this PNG file")
    parser.add_argument("--data", help="not used: all of it is synthetic")
    options = parser.parse_args()
    config = replace(QUICK_CONFIG if options.quick else SimulationConfig(), seed=options.seed)

    import django

    from finbins_web.local.installation import Installation
    from finbins_web.local.machine import limit_numeric_threads

    installation = Installation.create_ephemeral()
    os.environ.update(installation.get_environment(), DJANGO_SETTINGS_MODULE="finbins_web.settings")
    limit_numeric_threads()
    django.setup()
    logging.disable(logging.INFO)

    from benchmarks.simulation_office import run_simulation
    from finbins_web.local.launcher import run_installation

    with run_installation(installation):
        result = run_simulation(config)
    print_report(result, config)
    print(f"\n{time.process_time():.0f} s of CPU, excluding PostgreSQL.")
    if options.chart:
        save_chart(result, config, options.chart)


if __name__ == "__main__":
    main()
