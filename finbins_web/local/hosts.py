"""The host names that the web server answers to.

Accepting any `Host` would let a web page reach an intranet installation by DNS rebinding.
"""

import socket
from collections.abc import Callable

import psutil
from django.core.exceptions import DisallowedHost
from django.http import HttpRequest, HttpResponse, HttpResponseBadRequest

type Handler = Callable[[HttpRequest], HttpResponse]

_DISALLOWED_HOST_MESSAGE = (
    "FinBins does not serve this host name. To allow it, set FINBINS_URL to the address that "
    "people use, or add the name to FINBINS_ALLOWED_HOSTS, and restart FinBins.\n"
)


def get_served_hosts(bind_host: str) -> list[str]:
    """Return the `Host` values, without ports, that name a server listening on `bind_host`.

    For a wildcard address these are this machine's names and current IP addresses.
    """
    hosts = [bind_host]
    if bind_host in ("0.0.0.0", "::"):
        host_name = socket.gethostname()
        short_name = host_name.partition(".")[0]
        hosts += [host_name, short_name, f"{short_name}.local", socket.getfqdn()]
        hosts += [
            address.address.partition("%")[0]  # Without an IPv6 zone.
            for addresses in psutil.net_if_addrs().values()
            for address in addresses
            if address.family in (socket.AF_INET, socket.AF_INET6)
        ]
    return [format_url_host(host) for host in dict.fromkeys(hosts)]


def format_url_host(host: str) -> str:
    """Return `host` as in a URL, where an IPv6 address is in brackets."""
    return f"[{host}]" if ":" in host else host


def reject_unknown_hosts(get_response: Handler) -> Handler:
    """Middleware that replaces Django's bare 400 for a disallowed `Host` with the remedy."""

    def handle_request(request: HttpRequest) -> HttpResponse:
        try:
            request.get_host()
        except DisallowedHost:
            return HttpResponseBadRequest(_DISALLOWED_HOST_MESSAGE, content_type="text/plain")
        return get_response(request)

    return handle_request
