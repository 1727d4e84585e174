"""Admin pages for features and the regulator's entries."""

from typing import Any

from django.contrib import admin
from django.http import HttpRequest
from django.urls import reverse
from django.utils.html import format_html
from unfold.admin import ModelAdmin

from finbins_web.register.models import Feature, RegulatorEntry


class _ImportedModelAdmin(ModelAdmin):
    """For rows that only imports create, and that are never deleted."""

    def has_add_permission(self, request: HttpRequest) -> bool:
        return False

    def has_delete_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False


@admin.register(Feature)
class FeatureAdmin(_ImportedModelAdmin):
    list_display = ("name", "label", "kind", "exclusion_reason", "is_used")
    list_filter = ("kind", "always_use")
    search_fields = ("name", "label")
    fields = ("name", "kind", "label", "exclusion_reason", "always_use")
    readonly_fields = ("name", "kind", "exclusion_reason")

    @admin.display(description="Used by models", boolean=True)
    def is_used(self, feature: Feature) -> bool:
        return feature.is_used


@admin.register(RegulatorEntry)
class RegulatorEntryAdmin(_ImportedModelAdmin):
    list_display = ("regulator_id", "name", "postcode", "format_firm_link")
    list_display_links = None
    list_select_related = ("firm",)
    list_filter = (("firm", admin.EmptyFieldListFilter),)
    search_fields = ("=regulator_id", "name")
    ordering = ("pk",)

    def has_change_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    @admin.display(description="Firm")
    def format_firm_link(self, entry: RegulatorEntry) -> str:
        label = entry.firm or ("Doubtful" if entry.candidates else "None found")
        return format_html('<a href="{}">{}</a>', reverse("link", args=[entry.pk]), label)
