"""Helpers for views that are served inside the admin site."""

from collections.abc import Callable
from functools import wraps
from mimetypes import guess_type
from typing import Any, cast

from django.contrib import admin
from django.contrib.auth.models import User
from django.core.exceptions import PermissionDenied
from django.http import HttpRequest, HttpResponse
from django.template.response import TemplateResponse
from django.utils.http import content_disposition_header


def admin_view(view: Callable[..., Any], permission: str) -> Callable[..., HttpResponse]:
    """Wrap `view` so that it requires the admin's login and `permission`."""

    @wraps(view)
    def call_view(request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponse:
        require_permission(request, permission)
        return view(request, *args, **kwargs)

    return admin.site.admin_view(call_view)


def get_request_user(request: HttpRequest) -> User:
    """Return the user of a request that has passed `admin_view`, and so is authenticated."""
    return cast(User, request.user)


def require_permission(request: HttpRequest, permission: str) -> User:
    """Return the request's user, or raise `PermissionDenied` if they lack `permission`."""
    if not request.user.has_perm(permission):
        raise PermissionDenied
    return get_request_user(request)


def render_page(
    request: HttpRequest, template: str, title: str, status: int = 200, **context: Any
) -> TemplateResponse:
    """Render `template`, which extends "page.html", with the admin site's context."""
    admin_context = admin.site.each_context(request) | {"title": title}
    return TemplateResponse(request, template, admin_context | context, status=status)


def create_download_response(filename: str, content: bytes) -> HttpResponse:
    """Return `content` as an attachment, with the media type that `filename` implies."""
    headers = {"Content-Disposition": content_disposition_header(True, filename)}
    return HttpResponse(content, guess_type(filename)[0], headers=headers)
