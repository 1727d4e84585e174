"""A restore never grants access that the installation has withdrawn."""

import random

import pytest
from django.contrib.auth.models import Group, Permission, User
from django.contrib.sessions.models import Session
from django.core.management import call_command
from django.db import connection
from django.utils import timezone

from finbins_web.api.models import Token
from finbins_web.core.exceptions import FinBinsError
from finbins_web.local import backups
from finbins_web.local.backups import create_backup, restore_backup

pytestmark = pytest.mark.django_db(transaction=True)


def create_token(name):
    return Token.objects.create(name=name, digest=name, suffix="0000", scopes=["read"])


def get_live_token_names():
    return set(Token.objects.filter(revoked_at=None).values_list("name", flat=True))


def get_active_passwords():
    return dict(User.objects.filter(is_active=True).values_list("username", "password"))


@pytest.fixture
def backup_path(tmp_path):
    return tmp_path / "register.backup"


def test_restore_keeps_revoked_and_deleted_tokens_revoked(backup_path, capsys):
    for name in ("live", "revoked", "deleted"):
        create_token(name)
    create_backup(backup_path)
    revoked_at = timezone.now()
    Token.objects.filter(name="revoked").update(revoked_at=revoked_at)
    Token.objects.filter(name="deleted").delete()
    call_command("restore", str(backup_path), replace=True)
    assert get_live_token_names() == {"live"}
    assert Token.objects.get(name="revoked").revoked_at == revoked_at
    assert "Tokens that stay revoked: deleted, revoked.\n" in capsys.readouterr().out


def test_restore_keeps_users_withdrawn_access_and_ends_sessions(backup_path, client):
    names = ("unchanged", "deactivated", "deleted", "rotated", "demoted")
    users = {name: User.objects.create_superuser(name, password="old") for name in names}
    group = Group.objects.create(name="synthetic group")
    for user in users.values():
        user.groups.add(group)
        user.user_permissions.add(Permission.objects.get(codename="add_token"))
    client.force_login(users["unchanged"])
    create_backup(backup_path)

    Session.objects.all().delete()
    User.objects.filter(username="deactivated").update(is_active=False)
    User.objects.filter(username="demoted").update(is_superuser=False)
    users["demoted"].groups.clear()
    users["demoted"].user_permissions.clear()
    users["deleted"].delete()
    users["rotated"].set_password("new")
    users["rotated"].save()
    assert restore_backup(backup_path, replace=True) == {
        "Users who stay deactivated": ["deactivated", "deleted"],
        "Users who keep a changed password": ["rotated"],
        "Users whose permissions stay reduced": ["demoted"],
    }

    assert client.get("/admin/").status_code == 302
    assert {name for name in names if client.login(username=name, password="old")} == {
        "unchanged",
        "demoted",
    }
    assert client.login(username="rotated", password="new")
    assert User.objects.get(username="demoted").get_all_permissions() == set()
    unchanged = User.objects.get(username="unchanged")
    assert unchanged.is_superuser
    assert (unchanged.groups.count(), unchanged.user_permissions.count()) == (1, 1)


def test_restore_of_a_later_backup_brings_its_new_tokens_users_and_passwords(backup_path):
    User.objects.create(username="rotated", password="old")
    User.objects.update(password="new")
    User.objects.create(username="added", password="first")
    token = create_token("added")
    create_backup(backup_path)

    # A copy of the installation as it was before those changes.
    added_user_id = User.objects.get(username="added").pk
    User.objects.filter(username="added").delete()
    User.objects.update(password="old")
    Token.objects.all().delete()
    with connection.cursor() as cursor:
        for table, next_id in (("auth_user", added_user_id), ("api_token", token.pk)):
            cursor.execute(f"ALTER TABLE {table} ALTER id RESTART {next_id}")
    assert restore_backup(backup_path, replace=True) == {}
    assert get_active_passwords() == {"rotated": "new", "added": "first"}
    assert get_live_token_names() == {"added"}


def test_restore_over_an_unrelated_installation_revokes_nothing(backup_path):
    User.objects.create(username="admin", password="of the backup")
    User.objects.create(username="coder", password="of the backup")
    create_token("client")
    create_backup(backup_path)
    User.objects.filter(username="coder").delete()
    User.objects.update(password="of the new installation")
    Token.objects.all().delete()
    with connection.cursor() as cursor:
        cursor.execute("UPDATE django_migrations SET applied = now()")
    assert restore_backup(backup_path, replace=True) == {}
    assert get_active_passwords() == {"admin": "of the backup", "coder": "of the backup"}
    assert get_live_token_names() == {"client"}


def test_crash_right_after_the_restore_commits_loses_no_revocation(backup_path, monkeypatch):
    def raise_interrupt():
        raise KeyboardInterrupt

    create_token("revoked")
    User.objects.create(username="in the backup")
    create_backup(backup_path)
    Token.objects.update(revoked_at=timezone.now())
    User.objects.update(username="since the backup")
    monkeypatch.setattr(backups, "migrate_if_needed", raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        restore_backup(backup_path, replace=True)
    assert User.objects.get().username == "in the backup"
    assert get_live_token_names() == set()


def test_restore_that_cannot_apply_revocations_changes_nothing(backup_path):
    with connection.cursor() as cursor:
        cursor.execute("ALTER TABLE django_session RENAME TO renamed_session")
        create_backup(backup_path)
        cursor.execute("ALTER TABLE renamed_session RENAME TO django_session")
    User.objects.create(username="since the backup")
    with pytest.raises(FinBinsError, match="Nothing was changed"):
        restore_backup(backup_path, replace=True)
    assert User.objects.get().username == "since the backup"


def test_no_sequence_of_restores_revives_a_token_or_password(tmp_path):
    rng = random.Random(0)
    backup_paths, withdrawn_tokens = [], set()
    User.objects.create(username="coder", password="initial")
    for step in range(4):
        create_token(f"token {step}")
        User.objects.update(password=f"before backup {step}")
        backup_paths.append(tmp_path / f"{step}.backup")
        create_backup(backup_paths[-1])
        name = rng.choice(sorted(get_live_token_names()))
        withdrawn_tokens.add(name)
        tokens = Token.objects.filter(name=name)
        tokens.delete() if rng.random() < 0.5 else tokens.update(revoked_at=timezone.now())
        User.objects.update(password=f"after backup {step}")
        restore_backup(rng.choice(backup_paths), replace=True)
        assert not get_live_token_names() & withdrawn_tokens
        assert get_active_passwords() == {"coder": f"after backup {step}"}
