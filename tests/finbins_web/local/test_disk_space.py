"""A full disk gives a clear message and leaves no partial output."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from django.db import OperationalError, connection

from finbins_web.core.disk_space import DiskFullError, explain_full_disk
from finbins_web.core.files import write_output_files
from finbins_web.local.backups import create_backup
from finbins_web.tables.writer import write_table

FIRMS = "firm_id,name,code\n1,Synthetic Bank,64191\n"


@pytest.fixture
def small_disk(tmp_path):
    """A tmpfs of 64 KiB."""
    (path := tmp_path / "small").mkdir()
    command = ["mount", "-t", "tmpfs", "-o", "size=64k", "tmpfs", path]
    if subprocess.run(command, capture_output=True).returncode:
        pytest.skip("This user cannot mount a tmpfs.")
    yield path
    subprocess.run(["umount", "--lazy", path], check=True)


@pytest.mark.filterwarnings(
    "ignore::pytest.PytestUnraisableExceptionWarning"
)  # XlsxWriter's files.
@pytest.mark.parametrize("name", ["out.csv", "out.csv.gz", "out.xlsx", "out.parquet"])
def test_write_table_on_a_full_disk_keeps_the_previous_file(small_disk, name):
    (path := small_disk / name).write_text("previous")
    frame = pl.DataFrame({"amount": np.random.default_rng(0).random(20_000)})
    with pytest.raises(DiskFullError, match=f"{name} cannot be written: No space left on device"):
        write_table([frame], path)
    assert [file.read_text() for file in small_disk.iterdir()] == ["previous"]


def test_write_output_files_replaces_none_unless_all_fit(small_disk):
    (small_disk / "small").write_text("previous")
    contents = {"small": b"new", "large": bytes(100_000)}
    with pytest.raises(DiskFullError, match="large cannot be written"):
        write_output_files(small_disk, list(contents), contents.get)
    assert [file.read_text() for file in small_disk.iterdir()] == ["previous"]


def test_backup_on_a_full_disk_leaves_no_file(db, small_disk):
    with pytest.raises(DiskFullError, match="register.backup cannot be written: No space left"):
        create_backup(small_disk / "register.backup")
    assert not list(small_disk.iterdir())


@pytest.mark.parametrize(
    ("variable", "arguments"),
    [("TMPDIR", ["run", "firms.csv"]), ("FINBINS_HOME", ["export"])],
)
def test_command_names_the_full_directory(finbins, tmp_path, small_disk, variable, arguments):
    (tmp_path / "firms.csv").write_text(FIRMS)
    result = finbins(*arguments, "--out", "out.csv", env={variable: small_disk}, check=False)
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert f"not enough disk space for {small_disk} ({variable}, 0 MB free). " in result.stderr
    assert not (tmp_path / "out.csv").exists()


def test_database_crash_is_attributed_to_a_nearly_full_disk(small_disk, tmp_path):
    directories = {"FINBINS_HOME": tmp_path, "FINBINS_CACHE": small_disk / "not yet created"}
    expected = r"^server closed the connection\n.* for [^,]* \(FINBINS_CACHE, 0 MB free\)\. Free"
    with pytest.raises(DiskFullError, match=expected), explain_full_disk(directories):
        raise OperationalError("server closed the connection")


def test_full_remote_database_is_named(db, tmp_path):
    context = explain_full_disk({"TMPDIR": tmp_path}, remote_database=True)
    expected = pytest.raises(DiskFullError, match="space on the server of FINBINS_DATABASE_URL")
    with expected, context, connection.cursor() as cursor:
        cursor.execute("COPY (SELECT 1) TO '/dev/full'")


def test_other_errors_pass_through_when_there_is_space(tmp_path):
    with pytest.raises(KeyError), explain_full_disk({"TMPDIR": tmp_path}):
        raise KeyError


@pytest.mark.parametrize("python_options", [[], ["-u"]])
def test_command_reports_a_full_standard_output(python_options):
    command = [sys.executable, *python_options, Path(sys.executable).with_name("finbins"), "--help"]
    with Path("/dev/full").open("w") as output:
        result = subprocess.run(command, stdout=output, stderr=subprocess.PIPE, text=True)
    assert result.returncode == 1
    assert result.stderr == "Standard output cannot be written: No space left on device.\n"
