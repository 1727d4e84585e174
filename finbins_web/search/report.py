"""A search's report and result files, for the command, the admin and the API."""

from typing import Any

import orjson
from django.http import Http404, HttpResponse

from classifier.search.candidates import CONFIGURATIONS
from finbins_web.core.charts import render_standalone_report
from finbins_web.core.views import create_download_response
from finbins_web.register.models import Feature
from finbins_web.register.schemes import get_scheme_index
from finbins_web.search.density import MIN_FIRMS_PER_BLOCK, REGION_PROBABILITY
from finbins_web.search.formatting import format_level
from finbins_web.search.models import Search
from finbins_web.search.plots import plot_accuracies, plot_pair_densities
from finbins_web.search.selectors import (
    build_candidate_table,
    build_summary,
    get_finding,
    get_test_result,
)
from finbins_web.tables.writer import to_csv_bytes

RESULT_FILE_NAMES = ("report.html", "candidates.csv", "summary.json")


def render_result_file(search: Search, name: str) -> bytes:
    """Return the content of the file `name`, one of `RESULT_FILE_NAMES`."""
    if name == "report.html":
        title, context = "Which figures tell the codes apart", build_report_context(search)
        return render_standalone_report(title, "search/report.html", context).encode()
    if name == "summary.json":
        return orjson.dumps(build_summary(search), option=orjson.OPT_INDENT_2)
    return to_csv_bytes(build_candidate_table(search))


def create_file_response(search: Search, name: str) -> HttpResponse:
    """Return the file `name` as a download, or raise `Http404`."""
    if name not in RESULT_FILE_NAMES:
        raise Http404(f"A search's files are {', '.join(RESULT_FILE_NAMES)}.")
    if not search.findings:
        raise Http404(f"{search} has not finished.")
    return create_download_response(name, render_result_file(search, name))


def build_report_context(search: Search) -> dict[str, Any]:
    """Return the context of the template search/report.html."""
    summary = build_summary(search)
    figures = Feature.objects.filter(kind=Feature.Kind.FIGURE).exclude(label="")
    labels = dict(figures.values_list("name", "label"))
    levels = [_build_level_context(search, summary, level, labels) for level in summary["levels"]]
    return {
        "search": search,
        "summary": summary,
        "accuracy_chart": plot_accuracies(summary),
        "levels": levels,
        "levels_won_by_all_figures": [
            level
            for level in levels
            if level["all_figures"]["accuracy"] > level["best"]["test_accuracy"]
        ],
        "beam_count": sum(not result["exhaustive"] for result in summary["searches"]),
        "scored_count": sum(result["candidates_scored"] for result in summary["searches"]),
        "has_labels": bool(labels.keys() & set(search.figures)),
        "min_firms_per_block": MIN_FIRMS_PER_BLOCK,
        "region_probability": REGION_PROBABILITY,
    }


def _build_level_context(
    search: Search, summary: dict[str, Any], level: dict[str, Any], labels: dict[str, str]
) -> dict[str, Any]:
    titles = {
        code: title
        for code, title in get_scheme_index(search.scheme).titles.items()
        if title != code
    }
    results = [
        result | {"title": CONFIGURATIONS[result["configuration"]], "test": get_test_result(result)}
        for result in summary["searches"]
        if result["level"] == level["level"]
    ]
    finding = get_finding(search, level["level"])
    plotted_names = [search.figures[index] for index in finding["plot"]["figures"]]
    axis_labels = [f"{name}: {labels[name]}" if name in labels else name for name in plotted_names]
    return level | {
        "name": format_level(level["level"]),
        "limits": finding["limits"],
        "searches": results,
        # Selected on the searched firms, because the maximum test accuracy is biased upwards.
        "best": min(results, key=lambda result: result["validation_brier"]),
        "majority_title": titles.get(level["majority"]["code"], ""),
        "leaders": [
            leader | {"label": labels.get(leader["figure"], "")} for leader in level["leaders"]
        ],
        "pairs": [
            pair
            | {
                "sides": [
                    {"code": code, "title": titles.get(code, ""), "firms": firm_count}
                    for code, firm_count in zip(pair["codes"], pair["firms"], strict=True)
                ],
                "label": labels.get(pair["figure"], ""),
            }
            for pair in level["pairs"]
        ],
        "density_chart": plot_pair_densities(finding["plot"], axis_labels, titles, level["level"]),
    }
