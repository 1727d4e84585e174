"""The cache of compiled code, with a copy of the package whose kernel calls into another file."""

import os
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

import classifier

CALLER = """
from classifier.callee import get_value
from classifier._numba import jit_kernel

@jit_kernel
def call():
    return get_value()
"""
CALLEE = """
from classifier._numba import jit_helper

@jit_helper
def get_value():
    return {}
"""
PROGRAM = """
import numba
from classifier.caller import call

@numba.njit(cache=True)
def run_user_code():
    return 0

print(call(), len(call.stats.cache_hits), run_user_code.stats.cache_path, flush=True)
input()
"""


@pytest.fixture
def installation(tmp_path, monkeypatch):
    source = Path(classifier.__file__).parent
    shutil.copytree(source, tmp_path / "classifier", ignore=shutil.ignore_patterns("__pycache__"))
    (tmp_path / "classifier/caller.py").write_text(CALLER)
    (tmp_path / "program.py").write_text(PROGRAM)
    monkeypatch.delenv("NUMBA_CACHE_DIR", raising=False)
    monkeypatch.setenv("FINBINS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    return tmp_path


@contextmanager
def start_program(installation, value):
    """Yield the kernel's result, its count of cache hits, and the user's own cache directory."""
    (installation / "classifier/callee.py").write_text(CALLEE.format(value))
    command = [sys.executable, installation / "program.py"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        yield process.stdout.readline().decode().split()
        process.communicate(b"\n")


def run_program(installation, value):
    with start_program(installation, value) as output:
        return output


def test_kernel_is_recompiled_only_when_source_changes(installation):
    user_cache = str(installation / "__pycache__")
    assert run_program(installation, 1) == ["1", "0", user_cache]
    assert run_program(installation, 1) == ["1", "1", user_cache]
    assert run_program(installation, 2) == ["2", "0", user_cache]


def test_only_idle_unlocked_directories_are_deleted(installation):
    root = installation / "cache/finbins-kernels"
    with start_program(installation, 1):
        [running] = root.iterdir()
        for name, idle_days in ((running.name, 15), ("idle", 15), ("recent", 13)):
            (root / name / "module").mkdir(parents=True)
            os.utime(root / name, (time.time() - idle_days * 86_400,) * 2)
        run_program(installation, 2)
        assert [(root / name).exists() for name in ("idle", "recent")] == [False, True]
        assert running.exists()
    run_program(installation, 2)
    assert not running.exists()


def test_kernel_runs_without_writable_cache(installation):
    (installation / "cache").write_text("a file, so no directory can be created in it")
    assert run_program(installation, 3)[:2] == ["3", "0"]
