"""The admin pages for sub-sector rules and overrides."""

from typing import Any

from django import forms
from django.contrib import admin
from django.db.models import QuerySet
from django.http import HttpRequest
from unfold.admin import ModelAdmin
from unfold.widgets import UnfoldAdminTextInputWidget

from finbins_web.register.models import Code, Firm, Scheme
from finbins_web.statistics.models import SectorOverride, SectorRule
from finbins_web.statistics.selectors import create_default_rules


class _FixedSubjectAdmin(ModelAdmin):
    """Makes `subject_field`, a row's code or firm, read-only once the row exists."""

    subject_field: str

    def get_readonly_fields(self, request: HttpRequest, obj: Any = None) -> tuple[str, ...]:
        return (self.subject_field,) if obj else ()


@admin.register(SectorRule)
class SectorRuleAdmin(_FixedSubjectAdmin):
    subject_field = "code"
    list_display = ("code", "sector")
    list_select_related = ("code",)

    def get_queryset(self, request: HttpRequest) -> QuerySet[SectorRule]:
        if scheme := Scheme.get_current():
            create_default_rules(scheme)
        return super().get_queryset(request).filter(code__scheme=scheme)

    def formfield_for_foreignkey(self, db_field: Any, request: HttpRequest, **kwargs: Any) -> Any:
        kwargs["queryset"] = Code.objects.filter(scheme__is_current=True)
        return super().formfield_for_foreignkey(db_field, request, **kwargs)


@admin.register(SectorOverride)
class SectorOverrideAdmin(_FixedSubjectAdmin):
    subject_field = "firm"
    list_display = ("firm", "sector", "reason")
    list_select_related = ("firm",)
    search_fields = ("=firm__reference", "firm__name")

    def formfield_for_dbfield(self, db_field: Any, request: HttpRequest, **kwargs: Any) -> Any:
        if db_field.name != "firm":
            return super().formfield_for_dbfield(db_field, request, **kwargs)
        return forms.ModelChoiceField(
            Firm.objects.all(),
            to_field_name="reference",
            label="The firm's reference",
            widget=UnfoldAdminTextInputWidget,
            error_messages={"invalid_choice": "No firm has this reference."},
        )
