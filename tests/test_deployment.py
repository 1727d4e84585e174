"""The Makefile's interpreter search, and the compose file."""

import re
import subprocess
import sys
from pathlib import Path

import yaml

ROOT = Path(__file__).parents[1]


def test_create_venv_replaces_environment_of_another_version(tmp_path):
    venv = tmp_path / "venv"
    (venv / "bin").mkdir(parents=True)
    (venv / "pyvenv.cfg").write_text("version = 3.11.7\n")
    (venv / "requirements.installed").touch()
    (venv / "bin" / "python").write_text("#!/bin/sh\nexit 1\n")
    (venv / "bin" / "python").chmod(0o755)
    subprocess.run([sys.executable, ROOT / "scripts" / "create_venv.py", venv], check=True)
    output = subprocess.check_output([venv / "bin" / "python", "-m", "pip", "-V"], text=True)
    assert output.endswith("(python 3.14)\n")
    assert not (venv / "requirements.installed").exists()


def test_python_version_is_the_same_everywhere():
    version = (ROOT / ".python-version").read_text().strip()
    assert f'requires-python = ">={version},' in (ROOT / "pyproject.toml").read_text()
    assert (ROOT / "Dockerfile").read_text().startswith(f"FROM python:{version}-")


def test_compose_passes_documented_variables_and_keeps_cache():
    services = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]
    documented = set(re.findall(r"FINBINS_[A-Z_]*[A-Z]", (ROOT / "docs/operations.md").read_text()))
    # These configure the embedded servers, or compose itself.
    unused = {"HOME", "CACHE", "DEMO", "CONDA_CHANNEL", "SERVER_USER", "SERVER_PASSWORD"}
    expected = documented - {f"FINBINS_{name}" for name in unused}
    for name in ("web", "worker", "beat"):
        assert expected - services[name]["environment"].keys() == set()
        assert services[name]["env_file"][0]["path"] == ".env"
        assert services[name]["volumes"] == ["cache:/home/finbins/.cache"]
