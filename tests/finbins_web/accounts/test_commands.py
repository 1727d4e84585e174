import pytest
from django.contrib.auth.models import User
from django.core.management import call_command

from finbins_web.core.exceptions import InvalidInputError


def test_user_command_prints_password_once_and_replaces_groups(db, capsys):
    call_command("user", "new-coder", "--group", "coder")
    password = capsys.readouterr().out.partition("Password: ")[2].strip()
    call_command("user", "new-coder", "--group", "analyst", "--group", "read-only")
    assert capsys.readouterr().out == "new-coder is in: analyst, read-only\n"
    user = User.objects.get()
    assert user.is_staff
    assert user.check_password(password)
    assert sorted(user.groups.values_list("name", flat=True)) == ["analyst", "read-only"]


def test_user_command_rejects_invalid_email(db):
    with pytest.raises(InvalidInputError, match="valid email"):
        call_command("user", "new-coder", "--group", "coder", "--email", "no address")
    assert not User.objects.exists()
