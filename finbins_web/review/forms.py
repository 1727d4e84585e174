"""The forms of the review pages."""

from typing import Any

from django import forms

from finbins_web.core.exceptions import InvalidInputError
from finbins_web.register.models import Code, Scheme
from finbins_web.register.schemes import get_scheme_index
from finbins_web.review.search import parse_code
from finbins_web.review.selectors.cases import MAX_DUPLICATE_CASES, QUEUE_KINDS, QueueFilters
from finbins_web.review.services.audits import MAX_SAMPLE_SIZE

MAX_REASON_LENGTH = 2000
MAX_SEARCH_LENGTH = 200


class StrictForm(forms.Form):
    """A form that reports invalid input with an exception."""

    def get_cleaned_data(self) -> dict[str, Any]:
        """Return `cleaned_data`, or raise `InvalidInputError` naming the first invalid field."""
        for name, errors in self.errors.items():
            raise InvalidInputError(f"{self[name].label}: {errors[0]}")
        return self.cleaned_data


class ListQueryForm(StrictForm):
    """The query string of a list. `after` is the id of the last row of the previous page."""

    q = forms.CharField(label="Name or reference", max_length=MAX_SEARCH_LENGTH, required=False)
    code = forms.CharField(max_length=40, required=False)
    after = forms.IntegerField(min_value=0, max_value=2**63 - 1, required=False)


class QueueFilterForm(StrictForm):
    q = forms.CharField(label="Name or reference", max_length=MAX_SEARCH_LENGTH, required=False)
    kind = forms.ChoiceField(choices=[("", "Any"), *QUEUE_KINDS], required=False)
    division = forms.ChoiceField(required=False)
    size = forms.FloatField(label="Size from", required=False)
    suspicion = forms.FloatField(
        label="Suspicion from (%)", min_value=0, max_value=100, required=False
    )

    def __init__(self, data: Any, scheme: Scheme | None) -> None:
        super().__init__(data)
        choices = [("", "Any")]
        if scheme:
            scheme_index = get_scheme_index(scheme)
            divisions = sorted(set(scheme_index.divisions.values()))
            codes = [code for code in divisions if not code.isalpha()] or divisions
            choices += [(code, f"{code} {scheme_index.titles[code]}"[:60]) for code in codes]
        self.fields["division"].choices = choices  # type: ignore[attr-defined]

    def get_filters(self) -> QueueFilters:
        """Return the validated fields, with the suspicion as a probability."""
        data = self.get_cleaned_data()
        return QueueFilters(
            kind=data["kind"],
            division=data["division"],
            min_size=data["size"],
            min_suspicion=None if data["suspicion"] is None else data["suspicion"] / 100,
            search_text=data["q"],
        )


class DecisionForm(StrictForm):
    """A decision or an audit's answer. Its submit button sets either `action` or `picked_code`."""

    action = forms.CharField(required=False)
    picked_code = forms.CharField(required=False, strip=False)
    code = forms.CharField(max_length=MAX_SEARCH_LENGTH, required=False)
    reason = forms.CharField(max_length=MAX_REASON_LENGTH, required=False)
    version_token = forms.CharField(max_length=100, required=False)
    # Space-separated pairs of the form CASE_ID=VERSION_TOKEN.
    duplicates = forms.RegexField(
        rf"^(\d{{1,18}}=[\d.-]+( |$)){{0,{MAX_DUPLICATE_CASES}}}$", required=False
    )

    def get_code(self, scheme: Scheme) -> Code | None:
        """Return the picked or typed code, or None if the firm was marked uncodable."""
        data = self.get_cleaned_data()
        if data["action"] == "uncodable":
            return None
        return parse_code(scheme, data["picked_code"] or data["code"])

    def get_duplicate_tokens(self) -> dict[int, str]:
        """Return the version token of each duplicate case, by case id."""
        pairs = (pair.split("=", 1) for pair in self.get_cleaned_data()["duplicates"].split())
        return {int(case_id): version_token for case_id, version_token in pairs}


class AuditSampleForm(forms.Form):
    count = forms.IntegerField(label="Firms", min_value=1, max_value=MAX_SAMPLE_SIZE, initial=100)
    two_coders = forms.BooleanField(label="Have each coded by two coders", required=False)
    automatic_only = forms.BooleanField(
        label="Draw among automatic codes only",
        required=False,
        help_text="Measures their error with fewer audits, and says nothing of the other codes.",
    )
