"""The statistics page: totals and flows as tables, a chart and CSV files."""

import datetime
from typing import Any

import polars as pl
from django import forms
from django.http import HttpRequest, HttpResponse
from django.utils import timezone
from django.utils.text import Truncator

from classifier.data import SIZE_FIGURE
from finbins_web.core.charts import escape_label, render_chart
from finbins_web.core.exceptions import FinBinsError
from finbins_web.core.views import create_download_response, render_page
from finbins_web.register.models import Feature, Scheme
from finbins_web.statistics.models import Sector
from finbins_web.statistics.selectors import (
    BY_SECTOR,
    NO_GROUP,
    compute_flows,
    compute_totals,
    get_grouping_choices,
    get_sectors_by_code,
)
from finbins_web.tables.writer import to_csv_bytes

_DATE_WIDGET = forms.DateInput({"type": "date"}, format="%Y-%m-%d")
_MAX_LISTED_FLOWS = 50
_MAX_BARS = 12


class StatisticsForm(forms.Form):
    """Always bound: a field that `data` lacks takes its default."""

    by = forms.ChoiceField(label="Group by")
    figure = forms.ChoiceField(label="Total of")
    year = forms.IntegerField(required=False, min_value=1900, max_value=2200)
    since = forms.DateField(label="Flows from", widget=_DATE_WIDGET)
    until = forms.DateField(label="to", widget=_DATE_WIDGET)

    def __init__(self, data: dict[str, Any], scheme: Scheme) -> None:
        groupings = get_grouping_choices(scheme)
        has_sectors = len(set(get_sectors_by_code(scheme).values())) > 1
        today = timezone.now().date()
        defaults = {
            "by": BY_SECTOR if has_sectors else "2" if "2" in groupings else list(groupings)[-1],
            "figure": SIZE_FIGURE,
            "since": today - datetime.timedelta(days=365),
            "until": today,
        }
        super().__init__(defaults | data)
        figures = Feature.objects.filter(kind=Feature.Kind.FIGURE)
        self.figure_labels = {SIZE_FIGURE: "Size (employees)"}
        self.figure_labels |= {figure.name: str(figure) for figure in figures}
        self.fields["by"].choices = groupings  # type: ignore[attr-defined]
        self.fields["figure"].choices = self.figure_labels  # type: ignore[attr-defined]

    def clean_until(self) -> datetime.date:
        until: datetime.date = self.cleaned_data["until"]
        if until < self.cleaned_data.get("since", until):
            raise forms.ValidationError("The flows' period ends before it begins.")
        return until


def show_statistics(request: HttpRequest) -> HttpResponse:
    """Show totals and flows, or send the one named in the parameter `download` as a file."""
    scheme = Scheme.get_current()
    context: dict[str, Any] = {"form": scheme and StatisticsForm(request.GET.dict(), scheme)}
    if scheme and (form := context["form"]).is_valid():
        data = form.cleaned_data
        options = {name: data[name] for name in ("by", "figure", "year")}
        flow_options: dict[str, Any] = options | {
            "since": datetime.datetime.combine(data["since"], datetime.time.min, datetime.UTC),
            "until": datetime.datetime.combine(data["until"], datetime.time.max, datetime.UTC),
        }
        try:
            if request.GET.get("download") == "flows":
                flows = compute_flows(scheme, **flow_options)
                return create_download_response("flows.csv", to_csv_bytes(flows))
            totals = compute_totals(scheme, **options)
            if request.GET.get("download") == "totals":
                return create_download_response("totals.csv", to_csv_bytes(totals))
            flows = compute_flows(scheme, **flow_options, include_first_codes=False)
        except FinBinsError as error:
            form.add_error(None, str(error))
        else:
            label = form.figure_labels[data["figure"]]
            context |= {
                "label": label,
                "totals": totals.to_dicts(),
                "chart": _plot_totals(totals, label),
                "flows": flows.head(_MAX_LISTED_FLOWS).to_dicts(),
            }
    return render_page(request, "statistics/statistics.html", "Statistics", **context)


def _plot_totals(totals: pl.DataFrame, label: str) -> str:
    largest = totals.filter(pl.col("group") != NO_GROUP).top_k(_MAX_BARS, by="total").sort("total")
    bar_labels = [
        escape_label(Truncator(title if group == Sector.OUTSIDE else f"{group} {title}").chars(50))
        for group, title in largest["group", "title"].rows()
    ]
    series = {
        "If the open flags were accepted": largest["total"] + largest["total_change_if_accepted"],
        "As coded now": largest["total"],
    }
    traces = [
        {"type": "bar", "orientation": "h", "name": name, "y": bar_labels, "x": values.to_list()}
        for name, values in series.items()
    ]
    return render_chart(
        f"{label}: the largest groups",
        traces,
        x_label=label,
        y_label="Group",
        height=400,
        legend={"traceorder": "reversed"},
    )
