"""An installation's directories, and the addresses of its servers."""

import hashlib
import os
import re
import secrets
import tempfile
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import dj_database_url

from classifier.cache import get_cache_directory
from finbins_web.core.disk_space import explain_full_disk
from finbins_web.core.exceptions import FinBinsError, InvalidInputError
from finbins_web.local.locks import acquire_file_lock
from finbins_web.local.machine import get_default_home

DATABASE_NAME = "finbins"
# A socket's path has at most 103 bytes on macOS, and Redis's must also be valid in a URL.
_SOCKET_DIRECTORY_PATTERN = re.compile(r"[\w/.-]{1,78}", re.ASCII)


@dataclass(frozen=True)
class Installation:
    """A data directory with embedded servers, or with the `external` database and broker URLs."""

    home: Path
    demo: bool = False
    ephemeral: bool = False  # The directory is deleted when its servers stop.
    external: tuple[str, str] | None = None

    @classmethod
    def from_environment(cls, *, demo: bool = False) -> Self:
        """Return the installation that the FINBINS_* variables name, or its `demo`."""
        home = Path(os.environ.get("FINBINS_HOME") or get_default_home()).expanduser().resolve()
        if demo or os.environ.get("FINBINS_DEMO") == "1":
            return cls(home, demo=True)
        database_url = os.environ.get("FINBINS_DATABASE_URL", "")
        broker_url = os.environ.get("FINBINS_BROKER_URL", "")
        if not database_url and not broker_url:
            return cls(home)
        if not database_url.startswith(("postgres://", "postgresql://")):
            raise InvalidInputError(
                "To use your own servers, set FINBINS_DATABASE_URL to a postgresql:// URL."
            )
        if not broker_url.startswith(("redis://", "rediss://", "redis+socket://")):
            raise InvalidInputError(
                "To use your own servers, set FINBINS_BROKER_URL to a redis:// URL."
            )
        return cls(home, external=(database_url, broker_url))

    @classmethod
    def create_ephemeral(cls) -> Self:
        return cls(Path(tempfile.mkdtemp(prefix="finbins-")).resolve(), ephemeral=True)

    @property
    def directory(self) -> Path:
        return self.home / "demo" if self.demo else self.home

    @property
    def run_directory(self) -> Path:
        return self.directory / "run"

    @property
    def log_directory(self) -> Path:
        return self.directory / "logs"

    @property
    def tag(self) -> str:
        """A short hash of `directory`, which tells installations on one machine apart."""
        return hashlib.sha256(os.fsencode(self.directory)).hexdigest()[:12]

    @property
    def socket_directory(self) -> Path:
        """`directory`, or a symbolic link to it if its path is not valid for a socket."""
        if _SOCKET_DIRECTORY_PATTERN.fullmatch(str(self.directory)):
            return self.directory
        return Path(f"/tmp/finbins-{os.geteuid()}") / self.tag

    @property
    def broker_url(self) -> str:
        if self.external:
            return self.external[1]
        return f"redis+socket://{self.socket_directory}/redis/redis.sock"

    def get_environment(self) -> dict[str, str]:
        """Return the variables with which another process uses this installation."""
        database_url, broker_url = self.external or ("", "")
        return {
            "FINBINS_DATABASE_URL": database_url,
            "FINBINS_BROKER_URL": broker_url,
            "FINBINS_HOME": str(self.home),
            "FINBINS_DEMO": "1" if self.demo else "",
        }

    def get_database_settings(self) -> dict[str, Any]:
        """Return the entry of Django's `DATABASES`."""
        embedded = {"NAME": DATABASE_NAME, "USER": "finbins", "PASSWORD": "", "PORT": "5432"}
        embedded["HOST"] = str(self.socket_directory / "postgres")
        try:
            database: dict[str, Any] = {
                **(dj_database_url.parse(self.external[0]) if self.external else embedded)
            }
        except ValueError as error:
            raise InvalidInputError(
                "FINBINS_DATABASE_URL is not a valid URL. Percent-encode its password."
            ) from error
        return database | {
            "ENGINE": "django.db.backends.postgresql",
            "CONN_MAX_AGE": None,
            "CONN_HEALTH_CHECKS": True,
            "OPTIONS": {"connect_timeout": 10} | database.get("OPTIONS", {}),
        }

    def create_directories(self) -> None:
        """Create what is missing. An existing `home` keeps its mode: its content is private."""
        try:
            for directory in (self.home, self.directory):
                directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            _create_private_directory(self.run_directory)
            _create_private_directory(self.log_directory)
        except OSError as error:
            raise FinBinsError(
                f"FinBins cannot store its data in {self.directory}: {error.strerror}. "
                "Name another directory in FINBINS_HOME."
            ) from error
        if self.socket_directory != self.directory:
            _create_private_directory(self.socket_directory.parent)
            with suppress(FileExistsError):
                self.socket_directory.symlink_to(self.directory)

    def explain_full_disk(self) -> AbstractContextManager[None]:
        """Return a context that attributes a full disk to this installation's directories."""
        directories = {
            "TMPDIR": Path(os.environ.get("TMPDIR") or "/tmp"),
            "FINBINS_CACHE": get_cache_directory(),
        }
        if not self.ephemeral:
            directories["FINBINS_HOME"] = self.directory
        return explain_full_disk(directories, remote_database=bool(self.external))

    def get_secret_key(self) -> str:
        """Return this installation's random key, which is generated on first use."""
        path = self.run_directory / "secret-key"
        if not path.exists():
            self.create_directories()
            with acquire_file_lock(self.run_directory / "secret-key.lock"):
                if not path.exists():
                    temporary_path = path.with_suffix(".new")
                    temporary_path.touch(mode=0o600)
                    temporary_path.write_text(secrets.token_urlsafe(48))
                    temporary_path.replace(path)
        return path.read_text()


def _create_private_directory(path: Path) -> None:
    path.mkdir(mode=0o700, exist_ok=True)
    if path.lstat().st_uid != os.geteuid():
        raise FinBinsError(
            f"{path} belongs to another user. Run FinBins as them, or set FINBINS_HOME."
        )
    path.chmod(0o700)
