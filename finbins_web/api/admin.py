"""The admin pages that list, create and revoke tokens."""

from typing import Any
from uuid import uuid4

from django import forms
from django.contrib import admin
from django.core.exceptions import PermissionDenied
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse
from django.template.defaultfilters import pluralize
from unfold.admin import ModelAdmin

from finbins_web.api.auth import DEFAULT_SCOPES, SCOPES, issue_token, revoke_tokens
from finbins_web.api.models import Token
from finbins_web.core.exceptions import FinBinsError
from finbins_web.core.views import render_page


class TokenForm(forms.ModelForm):
    scopes = forms.MultipleChoiceField(
        choices=[(scope, scope) for scope in SCOPES],
        initial=DEFAULT_SCOPES,
        widget=forms.CheckboxSelectMultiple,
    )
    form_id = forms.UUIDField(initial=uuid4, widget=forms.HiddenInput)

    class Meta:
        model = Token
        fields = ["name", "scopes", "rate"]


@admin.register(Token)
class TokenAdmin(ModelAdmin):
    list_display = [
        "__str__",
        "format_scopes",
        "format_rate",
        "created_at",
        "last_used_at",
        "revoked_at",
    ]
    list_display_links = None
    ordering = ["-revoked_at", "name"]
    search_fields = ["name"]
    actions = ["revoke_selected"]

    @admin.display(description="scopes")
    def format_scopes(self, token: Token) -> str:
        return ", ".join(token.scopes)

    @admin.display(description="requests a minute", ordering="rate")
    def format_rate(self, token: Token) -> str:
        return f"{token.rate:,}"

    @admin.action(description="Revoke the selected tokens", permissions=["revoke"])
    def revoke_selected(self, request: HttpRequest, tokens: QuerySet[Token]) -> None:
        revoked_count = revoke_tokens(tokens=tokens)
        self.message_user(request, f"Revoked {revoked_count} token{pluralize(revoked_count)}.")

    def add_view(self, request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponse:
        """Show the secret in this response: a message would put it in a cookie."""
        if not self.has_add_permission(request):
            raise PermissionDenied
        form, secret = TokenForm(request.POST or None), None
        if form.is_valid():
            try:
                secret = issue_token(**form.cleaned_data)
            except FinBinsError as error:
                form.add_error(None, str(error))
        return render_page(request, "api/new_token.html", "New API token", form=form, secret=secret)

    def has_revoke_permission(self, request: HttpRequest) -> bool:
        return request.user.has_perm("api.change_token")

    def has_change_permission(self, request: HttpRequest, obj: Token | None = None) -> bool:
        return False

    def has_delete_permission(self, request: HttpRequest, obj: Token | None = None) -> bool:
        return False
