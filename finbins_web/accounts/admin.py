"""The admin pages for users. Groups have none: `groups.py` defines their permissions."""

from typing import Any

from django.contrib import admin
from django.contrib.auth import admin as auth_admin
from django.contrib.auth.models import Group, User
from django.forms import CheckboxSelectMultiple, ModelMultipleChoiceField
from django.http import HttpRequest
from unfold import forms
from unfold.admin import ModelAdmin

_GROUPS_HELP_TEXT = (
    "A coder decides cases and answers audits. A supervisor also takes referrals, runs audits and "
    "imports files. An analyst works with models, statistics and files. Read-only changes nothing."
)

admin.site.unregister([User, Group])


@admin.register(User)
class StaffUserAdmin(auth_admin.UserAdmin, ModelAdmin):
    form = forms.UserChangeForm
    add_form = forms.UserCreationForm
    change_password_form = forms.AdminPasswordChangeForm
    list_display = ("username", "format_groups", "email", "is_active", "last_login")
    list_filter = ("groups", "is_active")
    filter_horizontal = ()
    add_fieldsets = [(None, {"fields": ["username", "password1", "password2", "email", "groups"]})]
    fieldsets = [
        (None, {"fields": ["username", "password", "email", "groups", "is_active", "is_superuser"]})
    ]

    def get_form(
        self, request: HttpRequest, obj: Any = None, change: bool = False, **kwargs: Any
    ) -> Any:
        form = super().get_form(request, obj, change=change, **kwargs)
        if "groups" in form.base_fields:
            form.base_fields["groups"] = ModelMultipleChoiceField(
                Group.objects.order_by("pk"),
                # A user in no group would have no permissions.
                required=not (obj and obj.is_superuser),
                widget=CheckboxSelectMultiple,
                help_text=_GROUPS_HELP_TEXT,
            )
        return form

    @admin.display(description="groups")
    def format_groups(self, user: User) -> str:
        return ", ".join(group.name for group in user.groups.all())

    def save_model(self, request: HttpRequest, obj: Any, form: Any, change: bool) -> None:
        """Make a new user staff, because every page is in the admin site."""
        obj.is_staff |= not change
        super().save_model(request, obj, form, change)

    def has_delete_permission(self, request: HttpRequest, obj: User | None = None) -> bool:
        """History refers to users, so they are deactivated and never deleted."""
        return False
