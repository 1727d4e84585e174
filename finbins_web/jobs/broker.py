"""Notify workers through Celery, and track their heartbeats in Redis.

A message holds only a queue name. The worker that receives it reads its chunks from PostgreSQL, so
a lost message only delays work, and a duplicate finds nothing to do.
"""

import logging
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING
from urllib.parse import parse_qsl, urlencode, urlsplit

from django.conf import settings

if TYPE_CHECKING:
    from celery import Celery
    from redis import Redis

QUEUES = ("quick", "bulk")
WORK_TASK = "finbins.work"
MAX_QUEUED_MESSAGES = 4  # Per queue. A worker that finds more pending chunks notifies others.
HEARTBEAT_TTL = 10  # Seconds.
_HEARTBEAT_KEY = "finbins:attended:{queue}"
_SOCKET_TIMEOUTS = {"socket_timeout": 1, "socket_connect_timeout": 1}

logger = logging.getLogger(__name__)


def get_broker_url() -> str:
    """Return `FINBINS_BROKER_URL`, with certificate verification on if it uses TLS.

    Celery verifies no certificate unless the URL has `ssl_cert_reqs`. An explicit value is kept,
    in the spelling that both Celery and redis-py accept.
    """
    parts = urlsplit(settings.FINBINS_BROKER_URL)
    if parts.scheme != "rediss":
        return settings.FINBINS_BROKER_URL
    query = dict(parse_qsl(parts.query))
    query["ssl_cert_reqs"] = query.get("ssl_cert_reqs", "required").lower().removeprefix("cert_")
    return parts._replace(query=urlencode(query)).geturl()


def get_redis_client() -> Redis:
    """Return a client of the broker. Its calls raise `redis.RedisError` after a 1 s timeout."""
    return _create_redis_client(get_broker_url())


@cache
def _create_redis_client(url: str) -> Redis:
    from redis import Redis

    url = url.replace("redis+socket://", "unix://").replace("virtual_host=", "db=")
    return Redis.from_url(url, retry=None, **_SOCKET_TIMEOUTS)


@cache
def _create_producer(url: str) -> Celery:
    from celery import Celery

    app = Celery(broker=url, set_as_current=False, fixups=[])
    app.conf.update(
        task_publish_retry=False, broker_transport_options=_SOCKET_TIMEOUTS | {"max_retries": 0}
    )
    return app


def notify_workers(queue: str, message_count: int = 1) -> None:
    """Fill `queue` up to `message_count` messages. If Redis is down, beat retries later."""
    from kombu.exceptions import KombuError
    from redis import RedisError

    try:
        for _ in range(min(message_count, MAX_QUEUED_MESSAGES) - get_redis_client().llen(queue)):
            producer = _create_producer(get_broker_url())
            producer.send_task(WORK_TASK, [queue], queue=queue, ignore_result=True)
    except RedisError, KombuError, OSError:
        logger.info("Redis is unreachable. Jobs stay queued in the database.")


def get_broker_error() -> str | None:
    """Return why Redis is unreachable, such as an untrusted certificate, or None if it responds."""
    from redis import RedisError

    try:
        get_redis_client().ping()
    except RedisError as error:
        return str(error)
    return None


def send_heartbeat(queues: Iterable[str]) -> None:
    """Set a Redis key for each of `queues`, expiring after `HEARTBEAT_TTL` seconds."""
    from redis import RedisError

    with suppress(RedisError):
        for queue in queues:
            get_redis_client().set(_HEARTBEAT_KEY.format(queue=queue), 1, ex=HEARTBEAT_TTL)


def get_queues_without_workers() -> list[str]:
    """Return the queues with no current heartbeat, which is all of them if Redis is down."""
    from redis import RedisError

    with suppress(RedisError):
        client = get_redis_client()
        return [queue for queue in QUEUES if not client.exists(_HEARTBEAT_KEY.format(queue=queue))]
    return list(QUEUES)
