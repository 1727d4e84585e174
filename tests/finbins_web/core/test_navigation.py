import pytest
from django.contrib.auth.models import Permission
from django.urls import reverse

from finbins_web.core.navigation import MENU

ITEMS = [item for items in MENU.values() for item in items]


def test_menu_names_only_existing_permissions(db):
    rows = Permission.objects.values_list("content_type__app_label", "codename")
    assert {item.permission for item in ITEMS} <= {".".join(row) for row in rows}


@pytest.mark.parametrize(
    ("group", "expected_link_count"),
    [("coder", 7), ("supervisor", 25), ("analyst", 20), ("read-only", 17)],
)
def test_sidebar_links_to_pages_that_group_may_open(
    create_user, client, group, expected_link_count
):
    client.force_login(create_user(group))
    home_page = client.get(reverse("admin:index")).text
    urls = [url for item in ITEMS if f'href="{(url := reverse(item.url_name))}"' in home_page]
    statuses = [client.get(url, follow=True).status_code for url in urls]
    assert statuses == [200] * expected_link_count
