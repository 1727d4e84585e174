"""Admission control: requests that wait for a client or a lock must not block other requests.

A web process has many threads and few slots. A request holds a slot, and with it a database
connection, only while it runs. It is suspended, and holds neither, while it waits.
"""

import random
import time
from collections.abc import Buffer, Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from io import BufferedReader, RawIOBase
from threading import BoundedSemaphore
from wsgiref.types import InputStream

from django.core.exceptions import BadRequest
from django.core.handlers.wsgi import LimitedStream
from django.db import OperationalError, connection, transaction
from django.http import HttpRequest, HttpResponse, HttpResponseBase
from psycopg.errors import DeadlockDetected, LockNotAvailable

from finbins_web.api import limits
from finbins_web.api.problems import ApiError
from finbins_web.core.sql import execute_sql

_ATTEMPT_LOCK_TIMEOUT = "100ms"

_MIN_BACKOFF, _MAX_BACKOFF = 0.05, 2.0  # Seconds.
# A block that arrives within this many seconds is read without suspending the request.
_SUSPEND_DELAY = 0.02
_LOCK_CONFLICT_MESSAGE = "An import or another job has locked these records."

_read_executor = ThreadPoolExecutor(limits.WEB_THREAD_COUNT, "body-reader")
_current_bulkhead: ContextVar[Bulkhead] = ContextVar("current_bulkhead")


class ServerBusyError(ApiError):
    def __init__(self, cause: str) -> None:
        detail = f"{cause} Send the request again shortly."
        super().__init__(503, detail, headers={"Retry-After": "5"})


class Bulkhead:
    """The slots of one class of requests. Exhausting them leaves the other classes unaffected."""

    def __init__(self) -> None:
        self._admitted = BoundedSemaphore(limits.MAX_ADMITTED_REQUESTS)
        self._running = BoundedSemaphore(limits.MAX_RUNNING_REQUESTS)
        self._suspended = BoundedSemaphore(limits.MAX_SUSPENDED_REQUESTS)

    def admit_request(self) -> AbstractContextManager[None]:
        """Count a request for as long as it occupies a thread. Raises `ServerBusyError`."""
        return _hold_permit(self._admitted, 0, "Too many requests are in progress.")

    @contextmanager
    def run_request(self) -> Iterator[None]:
        """Queue for a slot and hold it. Raises `ServerBusyError` after `QUEUE_TIMEOUT`."""
        with (
            _hold_permit(self._running, limits.QUEUE_TIMEOUT, "The server is busy."),
            _current_bulkhead.set(self),
        ):
            yield

    @contextmanager
    def suspend_request(self) -> Iterator[None]:
        """Release the calling request's slot and connection until the block ends."""
        with _hold_permit(self._suspended, 0, "Too many requests wait for an upload or a lock."):
            _release_connection()
            self._running.release()
            try:
                yield
            finally:
                self._running.acquire()


@contextmanager
def _hold_permit(semaphore: BoundedSemaphore, timeout: float, cause: str) -> Iterator[None]:
    if not semaphore.acquire(timeout=timeout):
        raise ServerBusyError(cause)
    try:
        yield
    finally:
        semaphore.release()


def _release_connection() -> None:
    """Return this thread's connection to the pool, unless a transaction is open on it."""
    if not connection.in_atomic_block:
        connection.close()


def _is_lock_conflict(error: Exception) -> bool:
    return isinstance(error.__cause__, LockNotAvailable | DeadlockDetected)


def retry_on_lock_timeout[T](operation: Callable[[], T]) -> T:
    """Run `operation` in a transaction, suspending the request while its rows are locked.

    Raises `ServerBusyError` after `LOCK_RETRY_TIMEOUT` seconds. Deadlocks are retried too: requests
    lock firms in id order, but an import inserts them in file order.
    """
    deadline, backoff = time.monotonic() + limits.LOCK_RETRY_TIMEOUT, _MIN_BACKOFF
    while True:
        try:
            with transaction.atomic():
                execute_sql(f"SET LOCAL lock_timeout = '{_ATTEMPT_LOCK_TIMEOUT}'")
                return operation()
        except OperationalError as error:
            if not _is_lock_conflict(error):
                raise
        if time.monotonic() >= deadline:
            raise ServerBusyError(_LOCK_CONFLICT_MESSAGE)
        with _current_bulkhead.get().suspend_request():
            time.sleep(backoff * random.uniform(0.5, 1))
        backoff = min(2 * backoff, _MAX_BACKOFF)


class AdmissionMiddleware:
    """Reads, API writes and page writes each have a bulkhead. /healthz needs no slot."""

    def __init__(self, get_response: Callable[[HttpRequest], HttpResponseBase]) -> None:
        self._get_response = get_response
        self._reads, self._api_writes, self._page_writes = (
            Bulkhead() for _ in range(limits.BULKHEAD_COUNT)
        )

    def __call__(self, request: HttpRequest) -> HttpResponseBase:
        if request.path_info == "/healthz":
            return self._get_response(request)
        bulkhead = self._select_bulkhead(request)
        reader = BodyReader(_get_body_stream(request), bulkhead)
        request._stream = BufferedReader(reader, limits.UPLOAD_BLOCK_BYTES)
        with ExitStack() as admission:
            try:
                admission.enter_context(bulkhead.admit_request())
                with bulkhead.run_request():
                    response = self._get_response(request)
            except ServerBusyError as error:
                return _render_error(request, error)
            if reader.error:
                admission.callback(reader.wait_for_pending_read)
                error_response = _render_error(request, reader.error)
                return AbortedUploadResponse(error_response, admission.pop_all().close)
        if response.streaming:
            _release_connection()  # Django would hold it until the download ends.
        return response

    def process_exception(self, request: HttpRequest, error: Exception) -> HttpResponse | None:
        if not _is_lock_conflict(error):
            return None
        return _render_error(request, ServerBusyError(_LOCK_CONFLICT_MESSAGE))

    def _select_bulkhead(self, request: HttpRequest) -> Bulkhead:
        if request.method in ("GET", "HEAD") or request.path_info == "/api/v1/suggestions":
            return self._reads
        return self._api_writes if _is_api_request(request) else self._page_writes


class BodyReader(RawIOBase):
    """A request body that is read on demand, with a timeout for each block.

    Granian's own stream has no timeout, so another thread does the blocking read.
    """

    def __init__(self, stream: InputStream, bulkhead: Bulkhead) -> None:
        self._stream, self._bulkhead = stream, bulkhead
        self._pending_reads: list[Future[bytes]] = []
        self.error: ApiError | None = None

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Buffer) -> int:
        view = memoryview(buffer)
        if not self.error:
            try:
                block = self._read_block(min(len(view), limits.UPLOAD_BLOCK_BYTES))
            except ApiError as error:
                self.error = error
            else:
                view[: len(block)] = block
                return len(block)
        # Django ends the request on this exception, even within the CSRF middleware.
        raise BadRequest(self.error.detail)

    def wait_for_pending_read(self) -> None:
        wait(self._pending_reads)

    def _read_block(self, size: int) -> bytes:
        future = _read_executor.submit(self._stream.read, size)
        self._pending_reads = [future]
        if wait([future], _SUSPEND_DELAY).not_done:
            with self._bulkhead.suspend_request():
                wait([future], limits.UPLOAD_TIMEOUT)
        if not future.done():
            raise ApiError(
                408,
                f"Less than {limits.UPLOAD_BLOCK_BYTES >> 10} KB of the body arrived in "
                f"{limits.UPLOAD_TIMEOUT} seconds. Nothing was stored. Send the request again.",
            )
        return future.result()


class AbortedUploadResponse(HttpResponse):
    """A copy of `response` that asks the client to disconnect, and calls `on_close` once sent.

    `on_close` must wait for the pending read. Granian cannot cancel that read, and if the
    application returns first, Granian waits for it with the GIL held, which freezes the process.
    """

    def __init__(self, response: HttpResponse, on_close: Callable[[], None]) -> None:
        headers = {**response.headers, "Content-Length": str(len(response.content))}
        super().__init__(response.content, status=response.status_code, headers=headers)
        self["Connection"] = "close"
        self._on_close = on_close

    def close(self) -> None:
        try:
            super().close()
        finally:
            self._on_close()


def _get_body_stream(request: HttpRequest) -> InputStream:
    """Django reads a chunked body, which has no Content-Length, as an empty one."""
    environ = request.META
    is_chunked = environ.get("wsgi.input_terminated") and not environ.get("CONTENT_LENGTH")
    if is_chunked and _is_api_request(request):
        return LimitedStream(environ["wsgi.input"], limits.MAX_BODY_BYTES + 1)
    return request._stream


def _is_api_request(request: HttpRequest) -> bool:
    return request.path_info.startswith("/api/")


def _render_error(request: HttpRequest, error: ApiError) -> HttpResponse:
    if _is_api_request(request):
        return error.to_response()
    return HttpResponse(error.detail, "text/plain", error.status, headers=error.headers)
