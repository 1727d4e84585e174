"""The admin's login view, with a rate limit on failed attempts."""

import hashlib
import unicodedata

from django.conf import settings
from django.contrib import admin
from django.http import HttpRequest, HttpResponse
from django.shortcuts import render

from finbins_web.accounts.models import decrement_counter, increment_counter

WINDOW_SECONDS = 5 * 60
MAX_ATTEMPTS_PER_USERNAME = 10
MAX_ATTEMPTS_PER_ADDRESS = 100


def log_in(request: HttpRequest) -> HttpResponse:
    """Delegate to the admin's login, or respond with 429 after too many failed attempts."""
    if request.method != "POST":
        return admin.site.login(request)
    username = unicodedata.normalize("NFKC", request.POST.get("username", "").strip())
    limits = {
        # Hashed, because users type their password into this field by mistake.
        f"login as {hashlib.sha256(username.encode()).hexdigest()}": MAX_ATTEMPTS_PER_USERNAME,
        f"login from {_get_client_address(request)}": MAX_ATTEMPTS_PER_ADDRESS,
    }
    # Incremented before the password is checked, so that concurrent attempts all count.
    for key, max_attempts in limits.items():
        usage = increment_counter(key, seconds=WINDOW_SECONDS)
        if usage.total > max_attempts:
            context = {"minutes": int(usage.seconds_left // 60) + 1}
            response = render(request, "accounts/too_many_logins.html", context, status=429)
            response["Retry-After"] = usage.retry_after["Retry-After"]
            return response
    response = admin.site.login(request)
    if response.status_code == 302:
        for key in limits:
            decrement_counter(key)
    return response


def _get_client_address(request: HttpRequest) -> str:
    """Behind the proxy, all clients share `REMOTE_ADDR`, and one could lock out the others."""
    forwarded = request.headers.get("X-Forwarded-For") if settings.SECURE_PROXY_SSL_HEADER else None
    # The proxy appends the last address. The client may have forged the others.
    return forwarded.rpartition(",")[2].strip()[:50] if forwarded else request.META["REMOTE_ADDR"]
