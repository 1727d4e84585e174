"""The WSGI application. Each web process imports this module after it has started."""

import gc
import os

from django.conf import settings
from django.core.wsgi import get_wsgi_application

from finbins_web.api import limits
from finbins_web.local.machine import limit_numeric_threads

os.environ["DJANGO_SETTINGS_MODULE"] = "finbins_web.settings"
limit_numeric_threads()
# More than the object count of a batch's response. At the default, each batch triggers a dozen
# collections, and every tenth batch a full one, which takes longer than the batch.
gc.set_threshold(30_000)

# Only web processes use a connection pool. A worker's advisory locks belong to its one connection,
# and a pool's threads would not survive its fork.
_database: dict = settings.DATABASES["default"]
_database["CONN_MAX_AGE"] = 0
_options = _database["OPTIONS"]
_options["pool"] = {"min_size": 1, "max_size": limits.CONNECTION_POOL_SIZE, "timeout": 5}
_options["options"] = f"-c lock_timeout={limits.LOCK_TIMEOUT}s {_options.get('options', '')}"

application = get_wsgi_application()

from finbins_web.api.suggestions import start_warmup_thread  # noqa: E402 (It needs Django set up.)

start_warmup_thread()
