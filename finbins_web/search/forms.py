"""The forms that plan a search and train on one of its candidates."""

from typing import Any

from django import forms

from classifier.search.candidates import CONFIGURATIONS
from classifier.search.planner import DEFAULT_BUDGET_SECONDS, get_levels
from finbins_web.register.models import Scheme
from finbins_web.register.schemes import build_code_tree
from finbins_web.search.formatting import format_level
from finbins_web.search.models import SearchOptions
from finbins_web.tables.options import split_names


class SearchForm(forms.Form):
    levels = forms.TypedMultipleChoiceField(
        coerce=int,
        required=False,
        widget=forms.CheckboxSelectMultiple,
        help_text="With none ticked, the scheme's lowest three.",
    )
    configurations = forms.MultipleChoiceField(
        choices={name: f"{name}: {title.lower()}" for name, title in CONFIGURATIONS.items()},
        initial=list(CONFIGURATIONS),
        widget=forms.CheckboxSelectMultiple,
    )
    budget = forms.FloatField(
        label="Budget, in seconds of one core",
        initial=int(DEFAULT_BUDGET_SECONDS),
        help_text="Every candidate is tried while that fits. Past it, beam search takes over.",
    )
    exhaustive = forms.BooleanField(
        label="Try every candidate, whatever the budget", required=False
    )
    figures = forms.CharField(
        label="Only these figures", required=False, help_text="With commas between them."
    )
    seed = forms.IntegerField(initial=0)

    def __init__(self, scheme: Scheme, *args: Any) -> None:
        super().__init__(*args)
        levels = {level: format_level(level) for level in get_levels(build_code_tree(scheme))}
        self.fields["levels"].choices = levels  # type: ignore[attr-defined]

    def clean_figures(self) -> list[str]:
        return split_names(self.cleaned_data["figures"])

    def get_options(self) -> SearchOptions:
        return SearchOptions(**self.cleaned_data)


class CandidateForm(forms.Form):
    level = forms.IntegerField()
    configuration = forms.CharField()
    rank = forms.IntegerField()
