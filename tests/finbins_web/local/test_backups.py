"""Backups and restores on a real PostgreSQL."""

import os
import random

import polars as pl
import pytest
from django.contrib.auth.models import User
from django.contrib.sessions.models import Session
from django.core.management import call_command
from django.db import connection
from django.utils import timezone

from finbins_web.core.exceptions import FinBinsError
from finbins_web.demo.synthetic import generate_register
from finbins_web.local.backups import create_backup, restore_backup
from finbins_web.local.installation import Installation
from finbins_web.local.schema import migrate_if_needed, store_fingerprint
from finbins_web.local.servers import run_servers
from finbins_web.scoring.models import ModelVersion


def compute_table_digests():
    """Return a digest of each table's rows, including the feature store's."""
    digest_query = "SELECT md5(string_agg(md5(t::text), '' ORDER BY md5(t::text))) FROM {} AS t"
    with connection.cursor() as cursor:
        cursor.execute(
            "SELECT format('%I.%I', schemaname, tablename) FROM pg_tables"
            " WHERE schemaname IN ('public', 'features')"
        )
        tables = [name for (name,) in cursor.fetchall()]
        return {name: cursor.execute(digest_query.format(name)).fetchone() for name in tables}


@pytest.fixture
def backup_path(transactional_db, tmp_path):
    User.objects.create(username="in the backup")
    create_backup(tmp_path / "register.backup")
    User.objects.update(username="since the backup")
    return tmp_path / "register.backup"


def test_backup_moves_the_register_and_its_models_to_another_installation(
    transactional_db, run_jobs, finbins, server_urls, tmp_path
):
    firms = generate_register(firm_count=150, seed=0, question_count=20).to_wide_table()
    firms.write_csv(tmp_path / "firms.csv")
    new_firms = firms.head(30).with_columns(firm_id="later " + pl.col("firm_id"), code=None)
    new_firms.write_csv(tmp_path / "later.csv")
    call_command("import", "firms", str(tmp_path / "firms.csv"))
    call_command("train")
    digests = compute_table_digests()
    call_command("backup", str(tmp_path / "register.backup"))
    assert (tmp_path / "register.backup").stat().st_mode & 0o077 == 0

    with run_servers(Installation(finbins.home)):
        finbins("restore", "register.backup")
        finbins("import", "firms", "later.csv")
        finbins("export", "--out", "restored.csv")
    # In a subprocess too: cached and newly compiled kernels can differ in the last digit.
    finbins("import", "firms", "later.csv", env=server_urls)
    call_command("export", out=str(tmp_path / "original.csv"))
    restored = (tmp_path / "restored.csv").read_text()
    assert restored == (tmp_path / "original.csv").read_text()
    assert ",pending," not in restored

    restore_backup(tmp_path / "register.backup", replace=True)
    assert compute_table_digests() == digests
    assert ModelVersion.objects.exists()


def test_restore_discards_data_only_with_replace(backup_path):
    with pytest.raises(FinBinsError, match="--replace"):
        restore_backup(backup_path, replace=False)
    restore_backup(backup_path, replace=True)
    assert User.objects.get().username == "in the backup"


@pytest.mark.parametrize("kept_fraction", [0.01, 0.5, 0.999])
def test_restore_of_a_truncated_backup_changes_nothing(backup_path, kept_fraction):
    os.truncate(backup_path, int(backup_path.stat().st_size * kept_fraction))
    with pytest.raises(FinBinsError, match="corrupt or truncated"):
        restore_backup(backup_path, replace=True)
    assert User.objects.get().username == "since the backup"


def test_restore_rejects_a_backup_with_a_flipped_bit(transactional_db, tmp_path):
    random_text = random.Random(0).randbytes(1_000_000).hex()
    Session.objects.create(
        session_key="large", session_data=random_text, expire_date=timezone.now()
    )
    create_backup(path := tmp_path / "register.backup")
    content = path.read_bytes()
    for offset in range(len(content) // 2, len(content) // 2 + 5):
        path.write_bytes(content[:offset] + bytes([content[offset] ^ 4]) + content[offset + 1 :])
        with pytest.raises(FinBinsError, match="corrupt"):
            restore_backup(path, replace=True)


def test_restore_rejects_a_database_in_use(backup_path):
    other_connection = connection.copy()
    other_connection.ensure_connection()
    with pytest.raises(FinBinsError, match="in use"):
        restore_backup(backup_path, replace=False)
    other_connection.close()


def test_backup_does_not_overwrite_another_kind_of_file(db, tmp_path):
    (tmp_path / "firms.csv").write_text("firm_id\n1\n")
    with pytest.raises(FinBinsError, match="is not a backup"):
        create_backup(tmp_path / "firms.csv")


def test_migrate_if_needed_rejects_a_database_of_a_later_release(db):
    store_fingerprint(None)
    with connection.cursor() as cursor:
        cursor.execute("INSERT INTO django_migrations VALUES (-1, 'jobs', '9999_later', now())")
    with pytest.raises(FinBinsError, match="later FinBins"):
        migrate_if_needed()
