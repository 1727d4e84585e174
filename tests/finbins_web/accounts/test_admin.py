from django.contrib.auth.models import User
from django.urls import reverse


def test_user_form_requires_group_except_for_superuser(admin_client):
    data = {"username": "cy", "password1": "a long secret", "password2": "a long secret"}
    form = admin_client.post(reverse("admin:auth_user_add"), data).context["adminform"].form
    assert list(form.errors) == ["groups"]
    own_page = reverse("admin:auth_user_change", args=[User.objects.get().pk])
    assert not admin_client.get(own_page).context["adminform"].form.fields["groups"].required
