"""Forms for imports, exports and changes of scheme."""

from typing import Any, Self

from django import forms

from finbins_web.register.importers import get_importers
from finbins_web.register.models import Scheme
from finbins_web.register.schemes import BUILT_IN_SCHEMES, OWN_SCHEME_KEY

_DATE_INPUT = forms.DateInput({"type": "date"})


def _get_scheme_choices() -> dict[str, str]:
    """Return scheme names by key: the current one first, then stored and built-in ones."""
    stored = Scheme.objects.order_by("-is_current").values_list("key", "name")
    return dict(stored) | {key: scheme.name for key, scheme in BUILT_IN_SCHEMES.items()}


def _get_kind_choices() -> dict[str, str]:
    return {kind: importer.title for kind, importer in get_importers().items()}


def _create_text_field(label: str, help_text: str) -> forms.CharField:
    return forms.CharField(label=label, required=False, help_text=help_text)


class ImportForm(forms.Form):
    kind = forms.ChoiceField(
        label="What the file holds", choices=_get_kind_choices, initial="firms"
    )
    file = forms.FileField(help_text="CSV or TSV (also gzipped), Excel or Parquet.")
    scheme = forms.ChoiceField(
        choices=lambda: _get_scheme_choices() | {OWN_SCHEME_KEY: "The file's own codes"},
        required=False,
    )
    code_list = forms.FileField(label="Or a scheme's code list", required=False)
    # Error messages name the command's options, so these labels include them.
    skip_bad_rows = forms.BooleanField(
        label="Import the good rows even if some are bad (--skip-bad-rows)", required=False
    )
    column = _create_text_field("Columns by role (--column)", "Such as code=SIC07, firm_id=Unit")
    categories = _create_text_field(
        "Categories (--categories)", "Columns whose numbers are only labels."
    )
    ignore = _create_text_field(
        "Ignore (--ignore)", "Columns to leave out, with commas between them."
    )
    use = _create_text_field(
        "Use (--use)", "Columns to learn from even if they look like copies of the code."
    )
    sheet = _create_text_field("Excel sheet (--sheet)", "Needed only if several hold such a table.")
    decimal = forms.ChoiceField(
        label="Decimal mark (--decimal)",
        choices={"": "As the file shows", "point": "Point", "comma": "Comma"},
        required=False,
    )
    dates = forms.ChoiceField(
        label="Dates (--dates)",
        choices={"": "As the file shows", "day-first": "Day first", "month-first": "Month first"},
        required=False,
    )

    @classmethod
    def from_job_arguments(cls, arguments: dict[str, Any]) -> Self:
        """Return a form prefilled from an import job's `arguments`, for a retry."""
        initial = arguments | arguments["options"]
        name_lists = {name: ", ".join(initial[name]) for name in ("categories", "ignore", "use")}
        column = ", ".join(f"{role}={header}" for role, header in initial["columns"].items())
        return cls(initial=initial | name_lists | {"column": column, "code_list": None})


class ExportForm(forms.Form):
    format = forms.ChoiceField(choices={"xlsx": "Excel", "csv": "CSV", "parquet": "Parquet"})
    scheme = forms.ChoiceField(
        choices=lambda: {"": "The one in use"} | _get_scheme_choices(), required=False
    )
    as_of = forms.CharField(
        label="As it stood at the end of",
        required=False,
        widget=_DATE_INPUT,
        help_text="Empty for now.",
    )
    since = forms.CharField(
        label="Or only the firms recoded since", required=False, widget=_DATE_INPUT
    )


class RecodeForm(forms.Form):
    scheme = forms.ChoiceField(label="Move to", choices=_get_scheme_choices, initial="nace-2.1")
    code_list = forms.FileField(label="Or to the scheme in this code list", required=False)
    table = forms.FileField(
        label="Correspondence table",
        required=False,
        help_text="With the columns old and new. Not needed between the built-in schemes.",
    )
