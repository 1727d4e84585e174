"""The web server answers only to its own and the configured host names."""

import os
import socket
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest

from finbins_web.local.supervision import create_web_service


def get_allowed_hosts(bind_host):
    return set(
        create_web_service(bind_host, 8000).environment["FINBINS_ALLOWED_HOSTS"].split(",")
    ) - {""}


@pytest.mark.parametrize(("bind_host", "url_host"), [("0.0.0.0", "0.0.0.0"), ("::", "[::]")])
def test_wildcard_address_allows_only_this_machine(bind_host, url_host, monkeypatch):
    addresses = [
        SimpleNamespace(family=socket.AF_INET, address="192.0.2.7"),
        SimpleNamespace(family=socket.AF_INET6, address="fe80::7%eth0"),
        SimpleNamespace(family=psutil.AF_LINK, address="02:00:00:00:00:07"),
    ]
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: {"eth0": addresses})
    monkeypatch.setattr(socket, "gethostname", lambda: "register")
    monkeypatch.setattr(socket, "getfqdn", lambda: "register.example.org")
    machine_hosts = {"register", "register.local", "register.example.org", "192.0.2.7", "[fe80::7]"}
    assert get_allowed_hosts(bind_host) == {url_host, *machine_hosts}
    monkeypatch.setenv("FINBINS_ALLOWED_HOSTS", "alias.example.org")
    assert get_allowed_hosts(bind_host) == {url_host, "alias.example.org", *machine_hosts}


def test_specific_address_allows_only_itself():
    assert get_allowed_hosts("192.0.2.7") == {"192.0.2.7"}


@pytest.mark.parametrize("path", ["/admin/login/", "/api/v1/firms", "/static/finbins/icon.svg"])
def test_unknown_host_is_rejected_with_the_variables_to_set(client, path):
    response = client.get(path, headers={"Host": "unknown.example"})
    assert (response.status_code, response["Content-Type"]) == (400, "text/plain")
    assert b"FINBINS_URL" in response.content and b"FINBINS_ALLOWED_HOSTS" in response.content


def test_hsts_covers_neither_subdomains_nor_preload_lists():
    script = (
        "import django, django.test; django.setup(); "
        "print(django.test.Client().get('/', secure=True, headers={'Host': 'finbins.example'})"
        "['Strict-Transport-Security'])"
    )
    environment = os.environ | {"FINBINS_URL": "https://finbins.example"}
    output = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert output == "max-age=31536000\n"
