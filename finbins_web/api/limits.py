"""Limits on requests and on concurrency. It imports nothing, so that the launcher can read it."""

MAX_BODY_BYTES = 32 * 2**20
MAX_CONTAINER_COUNT = 1_000_000  # JSON objects and arrays in a body.
MAX_BATCH_SIZE = 1000  # Firms that are scored within their request.
MAX_LOAD_SIZE = 100_000  # Firms or returns that one request may store.
MAX_FILING_COUNT = 5000
MAX_CELL_COUNT = 20_000_000  # Firms times columns.
MAX_IDEMPOTENCY_KEY_LENGTH = 255

# For each bulkhead of a web process. Only a running request may hold a database connection.
MAX_RUNNING_REQUESTS = 4
MAX_SUSPENDED_REQUESTS = 64
MAX_ADMITTED_REQUESTS = 256  # Running, suspended or queued. Each occupies a thread.
BULKHEAD_COUNT = 3
# The extra threads and connections serve /healthz, static files, rejections and the model loader.
WEB_THREAD_COUNT = BULKHEAD_COUNT * MAX_ADMITTED_REQUESTS + 32
CONNECTION_POOL_SIZE = BULKHEAD_COUNT * MAX_RUNNING_REQUESTS + 2

# In seconds.
CACHE_TTL = 1.0  # Of a token, and of which model is live, in each web process.
QUEUE_TIMEOUT = 30
UPLOAD_TIMEOUT = 30  # For each `UPLOAD_BLOCK_BYTES` of a body.
LOCK_TIMEOUT = 10  # For any statement of a web process.
LOCK_RETRY_TIMEOUT = 30  # For all attempts of `retry_on_lock_timeout`.

UPLOAD_BLOCK_BYTES = 64 * 2**10
