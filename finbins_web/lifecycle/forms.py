"""The form of training options."""

from typing import Any

from django import forms

from classifier.data import SIZE_FIGURE
from finbins_web.features.leakage import get_usable_features
from finbins_web.lifecycle.training import OptionChanges, get_levels, resolve_options
from finbins_web.register.models import Feature, Scheme


class TrainingForm(forms.Form):
    """Its initial values are the options that a training of `scheme` would inherit."""

    target_error = forms.FloatField(
        label="Target error, %",
        min_value=0.01,
        max_value=99,
        help_text="The share of automatic codes that may be wrong.",
    )
    level = forms.TypedChoiceField(coerce=int, empty_value=None, required=False)
    figures = forms.MultipleChoiceField(
        label="Only these figures",
        widget=forms.CheckboxSelectMultiple,
        required=False,
        help_text="Tick none to use them all. Text, categories and permissions are always used.",
    )
    ratios = forms.CharField(
        label="And these ratios", required=False, help_text="Such as q1010/q1000, q1020/q1000"
    )

    def __init__(self, scheme: Scheme, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        features = Feature.objects.filter(pk__in=get_usable_features().figures)
        self.figure_labels = {
            feature.name: f"{feature.name} {feature.label}" for feature in features
        }
        self.figure_labels[SIZE_FIGURE] = SIZE_FIGURE
        options, _ = resolve_options(scheme, {})
        terms = options.figures or []
        self.initial = {
            "target_error": f"{options.target_error * 100:g}",
            "level": options.level,
            "figures": terms,
            "ratios": ", ".join(term for term in terms if term not in self.figure_labels),
        }
        fields: Any = self.fields
        fields["figures"].choices = self.figure_labels
        fields["level"].choices = {"": "As fine as the register's codes"} | {
            level: f"{level} digits" if level else "Sections" for level in get_levels(scheme)
        }

    def clean_ratios(self) -> list[str]:
        from classifier.figures.preprocessing import split_term

        terms = [term.strip() for term in self.cleaned_data["ratios"].split(",") if term.strip()]
        try:
            for term in terms:
                split_term(term, list(self.figure_labels))
        except ValueError as error:
            raise forms.ValidationError(str(error)) from error
        return terms

    def get_option_changes(self) -> OptionChanges:
        """Return the form's options. An empty field restores the default; totals are inherited."""
        data = self.cleaned_data
        return {
            "target_error": round(data["target_error"] / 100, 6),
            "level": data["level"],
            "figures": [*data["figures"], *data["ratios"]] or None,
        }
