"""An HTTP load generator that uses far less CPU time than the servers that it measures."""

import socket
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import orjson
import psutil


@dataclass
class Timings:
    """The latencies of a series of requests, and the server's CPU time, in seconds."""

    latencies: list[float] = field(default_factory=list)
    error_count: int = 0
    cpu_time: float = 0

    def get_percentile_ms(self, percentile: int) -> float:
        return 1000 * float(np.percentile(self.latencies, percentile))

    @property
    def requests_per_second(self) -> float:
        return len(self.latencies) / sum(self.latencies)


def build_request(path: str, token: str, body: Any = None) -> bytes:
    """Return the bytes of a request to /api/v1/`path`: a POST if there is a `body`, else a GET."""
    content = b"" if body is None else orjson.dumps(body)
    headers = (
        f"{'GET' if body is None else 'POST'} /api/v1/{path} HTTP/1.1\r\nHost: 127.0.0.1\r\n"
        f"Authorization: Bearer {token}\r\nContent-Type: application/json\r\n"
        f"Content-Length: {len(content)}\r\n\r\n"
    )
    return headers.encode() + content


class Connection:
    """A keep-alive connection that sends one request at a time."""

    def __init__(self, port: int) -> None:
        self._socket = socket.create_connection(("127.0.0.1", port))
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._reader = self._socket.makefile("rb")

    def __enter__(self) -> Connection:
        return self

    def __exit__(self, *_: object) -> None:
        self._reader.close()
        self._socket.close()

    def send_request(self, request: bytes) -> tuple[int, bytes]:
        self._socket.sendall(request)
        status, length = int(self._reader.readline().split()[1]), 0
        while (line := self._reader.readline()) != b"\r\n":
            if line[:15].lower() == b"content-length:":
                length = int(line[15:])
        return status, self._reader.read(length)

    def fetch_json(self, request: bytes) -> Any:
        status, content = self.send_request(request)
        assert status < 300, content
        return orjson.loads(content)

    def time_request(self, request: bytes, timings: Timings) -> None:
        start = time.perf_counter()
        status, content = self.send_request(request)
        timings.latencies.append(time.perf_counter() - start)
        timings.error_count += status != 200 or b'"status":"error"' in content


def time_server(
    port: int,
    processes: Sequence[psutil.Process],
    requests: Iterator[bytes],
    seconds: float,
    timings: Timings,
) -> None:
    """Send `requests` for `seconds`. Add their latencies and `processes`' CPU time to `timings`."""

    def get_cpu_time() -> float:
        return sum(sum(process.cpu_times()[:2]) for process in processes)

    with Connection(port) as connection:
        initial_cpu_time, deadline = get_cpu_time(), time.monotonic() + seconds
        while time.monotonic() < deadline:
            connection.time_request(next(requests), timings)
        timings.cpu_time += get_cpu_time() - initial_cpu_time


def time_round_robin(
    port: int, requests_by_name: dict[str, Iterator[bytes]], should_continue: Callable[[], bool]
) -> dict[str, Timings]:
    """Send one request of each kind in turn, 2 ms apart, while `should_continue()`."""
    timings = {name: Timings() for name in requests_by_name}
    with Connection(port) as connection:
        while should_continue():
            for name, requests in requests_by_name.items():
                connection.time_request(next(requests), timings[name])
                time.sleep(0.002)
    return timings
