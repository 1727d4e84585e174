"""The Celery app: `celery --app=workers.app worker --queues=quick,bulk`."""

import os

import django
from celery import Celery

from finbins_web.jobs.broker import get_broker_url
from finbins_web.local.machine import limit_numeric_threads

os.environ["DJANGO_SETTINGS_MODULE"] = "finbins_web.settings"
limit_numeric_threads()
django.setup()

# Without Celery's Django fix-up, which would reconnect to the database for every task.
app = Celery("finbins", broker=get_broker_url(), fixups=[])
app.conf.update(
    imports=["workers.tasks", "workers.schedule", "workers.signals"],
    timezone="UTC",
    task_default_queue="quick",
    task_ignore_result=True,
    worker_prefetch_multiplier=1,
    worker_enable_remote_control=False,
    worker_proc_alive_timeout=60,
    broker_connection_retry_on_startup=True,
    broker_connection_max_retries=None,
    broker_channel_error_retry=True,
)
