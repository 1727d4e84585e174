"""Celery signal handlers: worker start-up, priority, connections and heartbeats."""

import os
import threading
import time
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

from celery import signals
from django.db import close_old_connections, connections
from django.db.backends.signals import connection_created

from finbins_web.jobs import broker
from finbins_web.jobs.worker import enable_keepalives
from workers.app import app

_NICENESS = 10

# Root is the owner of root's installation, and messages are JSON.
warnings.filterwarnings("ignore", "You're running the worker with superuser privileges")


@signals.setup_logging.connect
def keep_django_logging(**_: Any) -> None:
    """Celery leaves logging alone if this signal has a receiver."""


@signals.worker_init.connect
def close_connections_before_fork(**_: Any) -> None:
    connections.close_all()


@signals.worker_process_init.connect
def configure_worker_process(**_: Any) -> None:
    connection_created.connect(lambda **_: enable_keepalives(), weak=False)
    if "quick" not in app.amqp.queues.consume_from:
        _lower_priority()


def _lower_priority() -> None:
    """Schedule this process behind the web server and the quick queue."""
    os.nice(_NICENESS)
    # With autogroups, Linux applies only the niceness of a session: see sched(7).
    if os.getsid(0) == os.getppid():  # The session holds this worker alone.
        with suppress(OSError):
            Path("/proc/self/autogroup").write_text(str(_NICENESS))


@signals.task_prerun.connect
def close_broken_connections(**_: Any) -> None:
    close_old_connections()


@signals.worker_ready.connect
def start_heartbeat(**_: Any) -> None:
    """Tell commands that they need no fallback worker. A fallback worker sends no heartbeat."""
    if not os.environ.get("FINBINS_FALLBACK_WORKER"):
        threading.Thread(target=_send_heartbeats, daemon=True).start()


def _send_heartbeats() -> None:
    while True:
        broker.send_heartbeat(app.amqp.queues.consume_from)
        time.sleep(broker.HEARTBEAT_TTL / 5)
