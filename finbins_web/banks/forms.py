"""Forms of the banks' pages. `options` and `services` hold the validation rules."""

from typing import Any

from django import forms

from classifier.banks.config import (
    DEFAULT_OUTLIER_SHARE,
    METHOD_LABELS,
    NEAR_DUPLICATE_CORRELATION,
    StudyConfig,
)
from finbins_web.banks.models import Bank

_MAX_LISTED_MATCHES = 8


class StudyForm(forms.Form):
    years = forms.CharField(required=False, help_text="Such as 2016-2018. Empty: the latest three.")
    countries = forms.CharField(required=False, help_text="Such as FR, DE. Empty: all.")
    method = forms.ChoiceField(
        choices=list(METHOD_LABELS.items()),
        help_text="DIANA is the published method. Consolidated, it depends less on the sample.",
    )
    k = forms.IntegerField(label="Clusters", required=False, help_text="Empty: by the vote.")
    components = forms.IntegerField(required=False, initial=StudyConfig.component_count)
    outlier_share = forms.FloatField(
        label="Share of banks left out as outliers", required=False, initial=DEFAULT_OUTLIER_SHARE
    )
    drop_correlated = forms.FloatField(
        label="Drop a variable whose correlation with another is above",
        required=False,
        help_text=f"Such as {NEAR_DUPLICATE_CORRELATION}. Empty: keep all.",
    )


class BankField(forms.CharField):
    """Resolves a bank's id, its name, or a part of its name that matches only one bank."""

    def clean(self, value: Any) -> Bank:
        text = super().clean(value)
        for lookup in ("reference", "name__iexact", "name__icontains"):
            banks = Bank.objects.filter(**{lookup: text}).order_by("name")
            matches = list(banks[: _MAX_LISTED_MATCHES + 1])
            if len(matches) == 1:
                return matches[0]
            if matches:
                labels = [f"{bank} ({bank.reference})" for bank in matches[:_MAX_LISTED_MATCHES]]
                labels += ["and others"] if len(matches) > _MAX_LISTED_MATCHES else []
                raise forms.ValidationError(
                    f"Several banks match. Give one's id: {'; '.join(labels)}."
                )
        raise forms.ValidationError("No bank has this id or name.")


class MergerForm(forms.Form):
    first = BankField(label="First bank")
    second = BankField(label="Second bank")


class MoveRulingForm(forms.Form):
    move = forms.IntegerField()
    to_cluster = forms.IntegerField()  # As the page showed it, to detect a concurrent change.
    cluster = forms.IntegerField()
    reason = forms.CharField(required=False, max_length=2000)


class BankFilterForm(forms.Form):
    study = forms.IntegerField(required=False)
    q = forms.CharField(required=False, max_length=200)
    status = forms.CharField(required=False, max_length=20)
    cluster = forms.IntegerField(required=False)
    country = forms.CharField(required=False, max_length=100)
    year = forms.IntegerField(required=False)

    def get_filters(self) -> dict[str, Any]:
        """Return each field's value, or None if it is empty or invalid."""
        self.is_valid()
        return {name: self.cleaned_data.get(name) or None for name in self.fields}
