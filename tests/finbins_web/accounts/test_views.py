from django.utils import timezone

from finbins_web.accounts import views
from finbins_web.accounts.models import RateLimitCounter


def post_login(client, username, password="wrong", **headers):
    credentials = {"username": username, "password": password}
    return client.post("/admin/login/", credentials, headers=headers)


def test_login_blocks_username_until_window_ends(client, create_user):
    create_user("coder")
    create_user("analyst")
    for _ in range(views.MAX_ATTEMPTS_PER_USERNAME + 1):
        assert post_login(client, "analyst", "analyst").status_code == 302
    client.logout()
    for _ in range(views.MAX_ATTEMPTS_PER_USERNAME):
        assert post_login(client, "coder").status_code == 200
    response = post_login(client, " coder", "coder")
    assert response.status_code == 429
    assert int(response["Retry-After"]) > 200
    assert post_login(client, "analyst", "analyst").status_code == 302
    RateLimitCounter.objects.update(ends_at=timezone.now())
    assert post_login(client, "coder", "coder").status_code == 302


def test_login_blocks_address_across_usernames(db, client, monkeypatch):
    monkeypatch.setattr(views, "MAX_ATTEMPTS_PER_ADDRESS", 2)
    assert [post_login(client, username).status_code for username in "abc"] == [200, 200, 429]


def test_login_trusts_last_forwarded_address_only_behind_proxy(db, client, settings, monkeypatch):
    def get_statuses(*addresses):
        return [
            post_login(client, address, x_forwarded_for=address).status_code
            for address in addresses
        ]

    monkeypatch.setattr(views, "MAX_ATTEMPTS_PER_ADDRESS", 1)
    assert get_statuses("10.0.0.1", "10.0.0.2") == [200, 429]
    settings.SECURE_PROXY_SSL_HEADER = ("HTTP_X_FORWARDED_PROTO", "https")
    assert get_statuses("10.0.0.1", "forged, 10.0.0.1", "10.0.0.2") == [200, 429, 200]
