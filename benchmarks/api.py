"""The API behind `finbins up`: against a peer, at first use, by endpoint, and under worker load.

The peer is FastAPI serving fastText. Both servers have one process, pinned to the same core, and
are measured alternately. They are trained on the same texts, and are sent held-out ones. The client
runs on another core.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import count, cycle, islice
from pathlib import Path
from typing import Any

import orjson
import polars as pl
import psutil

from benchmarks import api_peer
from benchmarks.api_client import Connection, Timings, build_request, time_round_robin, time_server
from benchmarks.measuring import print_table
from finbins_web.demo.synthetic import generate_register

FINBINS = str(Path(sys.executable).with_name("finbins"))
QUESTION_COUNT = 40
STORED_FIRM_ID = "49900000000"  # The first firm of a synthetic register.
DELETE_SUGGESTIONS = (
    "from finbins_web.scoring.models import Suggestion; Suggestion.objects.all().delete()"
)
LONG_SEARCH = {"configurations": ["rrff"], "levels": [5], "exhaustive": True}

Rows = Iterator[tuple[object, ...]]


def load_texts(data: Path | None, quick: bool) -> tuple[str, pl.DataFrame, list[str]]:
    """Return the data set's name, its training rows, and held-out texts to send."""
    path = data and data / "data/text/ons_index.csv.gz"
    if not path or not path.exists():
        rows = generate_register(
            firm_count=6000, seed=2, question_count=20, first_index=10**7
        ).to_wide_table()
        rows = (
            rows.select("firm_id", "description", "code")
            .drop_nulls()
            .unique("firm_id", maintain_order=True)
        )
        return "synthetic descriptions", rows[:3000], rows["description"][3000:].to_list()
    rows = pl.read_csv(path, infer_schema=False).filter(pl.col("code") != "43990")
    training_rows = rows.filter(split="train").select(firm_id="id", description="text", code="code")
    test_texts = rows.filter(split="test")["text"].to_list()
    return "the ONS index", training_rows[:3000] if quick else training_rows, test_texts


def run_finbins(*arguments: object) -> str:
    process = subprocess.run([FINBINS, *map(str, arguments)], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return process.stdout.strip()


@contextmanager
def run_process(command: list[str], port: int | None = None) -> Iterator[subprocess.Popen[bytes]]:
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(command, stdout=log, stderr=log) as process,
    ):
        try:
            while port:
                assert process.poll() is None, os.pread(log.fileno(), 10_000, 0).decode()
                with suppress(OSError), Connection(port):
                    break
                time.sleep(0.1)
            yield process
        finally:
            process.terminate()


@contextmanager
def set_cpu_affinity(processes: list[psutil.Process], cores: set[int]) -> Iterator[None]:
    def set_thread_affinities(affinity: set[int]) -> None:
        for thread in (thread for process in processes for thread in process.threads()):
            with suppress(ProcessLookupError):
                os.sched_setaffinity(thread.id, affinity)

    initial = os.sched_getaffinity(processes[0].pid)
    set_thread_affinities(cores)
    yield
    set_thread_affinities(initial)


def compare_with_peer(
    servers: dict[int, list[psutil.Process]], token: str, test_texts: list[str], seconds: float
) -> Rows:
    firms = [{"firm_id": f"N{index}", "description": text} for index, text in enumerate(test_texts)]
    first, *others = sorted(os.sched_getaffinity(0))
    with (
        set_cpu_affinity([process for item in servers.values() for process in item], {first}),
        set_cpu_affinity([psutil.Process()], set(others or [first])),
    ):
        for size, target in ((1000, 2), (1, 1)):
            batches = [
                firms[start : start + size] for start in range(0, len(firms) - size + 1, size)
            ]
            bodies = [build_request("suggestions", token, {"firms": batch}) for batch in batches]
            requests = {port: cycle(bodies) for port in servers}
            timings = {port: Timings() for port in servers}
            for port, processes in servers.items():
                for _ in range(2):
                    time_server(port, processes, requests[port], 0.2, Timings())
            for _ in range(10):
                for port, processes in servers.items():
                    time_server(port, processes, requests[port], seconds / 10, timings[port])
            finbins, peer = timings.values()
            assert not finbins.error_count and not peer.error_count
            name = "1,000 texts" if size > 1 else "One text"
            rates = [item.requests_per_second * size for item in (finbins, peer)]
            ratio = f"{rates[0] / rates[1]:.2f}"
            yield name, "Texts a second", *(f"{rate:,.0f}" for rate in rates), ratio, target
            costs: dict[str, Callable[[Timings], float]] = {
                "p50, ms": lambda item: item.get_percentile_ms(50),
                "p99, ms": lambda item: item.get_percentile_ms(99),
                "Server CPU, ms": lambda item: 1000 * item.cpu_time / len(item.latencies),
            }
            for measure, get_cost in costs.items():
                ratio = f"{get_cost(peer) / get_cost(finbins):.2f}"
                yield "", measure, f"{get_cost(finbins):.3f}", f"{get_cost(peer):.3f}", ratio, ""


class RequestFactory:
    """Builds requests for firms that are new to the register."""

    def __init__(self, token: str, test_texts: list[str]) -> None:
        self.token, self._ids = token, count()
        rows = generate_register(
            firm_count=1000, seed=3, question_count=QUESTION_COUNT, first_index=10**6
        ).to_wide_table()
        figures = pl.struct(pl.col("^q.*$")).alias("figures")
        with_figures = rows.select("name", "description", "code", "period", figures).to_dicts()
        self._firms = {
            "text": cycle([{"description": text} for text in test_texts]),
            "figures": cycle(with_figures),
        }

    def generate_posts(self, path: str, kind: str, size: int) -> Iterator[bytes]:
        while True:
            firms = islice(self._firms[kind], size)
            items = [firm | {"firm_id": f"B{next(self._ids)}"} for firm in firms]
            yield build_request(path, self.token, {"firms": items})

    def generate_gets(self, path: str) -> Iterator[bytes]:
        return cycle([build_request(path, self.token)])

    def get_single_firm_requests(self) -> dict[str, Iterator[bytes]]:
        return {
            f"/{path}, {kind}": self.generate_posts(path, kind, 1)
            for path in ("suggestions", "firms")
            for kind in self._firms
        }


def time_first_requests(port: int, factory: RequestFactory) -> list[str]:
    """Return the latency in milliseconds of one request of each kind, sent back to back."""
    timings = Timings()
    with Connection(port) as connection:
        for requests in factory.get_single_firm_requests().values():
            connection.time_request(next(requests), timings)
    assert not timings.error_count
    return [f"{1000 * seconds:,.0f}" for seconds in timings.latencies]


def time_promotion(port: int, factory: RequestFactory) -> list[str]:
    """Train while a client polls at 10 Hz. The first value is that client's maximum latency."""

    def fetch_model_version() -> int | None:
        start = time.perf_counter()
        status, content = connection.send_request(next(requests))
        latencies.append(time.perf_counter() - start)
        return orjson.loads(content)["results"][0]["model_version"] if status == 200 else None

    requests, latencies = factory.generate_posts("suggestions", "text", 1), []
    with run_process([FINBINS, "train"]) as training, Connection(port) as connection:
        initial = fetch_model_version()
        while fetch_model_version() == initial:
            assert training.poll() is None, "The new model did not go live."
            time.sleep(0.1)
        _, *others = time_first_requests(port, factory)
        assert training.wait() == 0
    return [f"{1000 * max(latencies[1:]):,.0f}", *others]


def time_endpoints(port: int, factory: RequestFactory, seconds: float) -> Rows:
    requests_by_name = {
        (f"POST /{path}, {kind}", size): factory.generate_posts(path, kind, size)
        for path in ("suggestions", "firms")
        for kind in ("text", "figures")
        for size in (1, 1000)
    }
    requests_by_name |= {
        ("GET /firms/{firm_id}", 1): factory.generate_gets(f"firms/{STORED_FIRM_ID}"),
        ("GET /firms", 1000): factory.generate_gets("firms?limit=1000"),
        ("GET /changes", 1): factory.generate_gets("changes?limit=1"),
        ("GET /changes", 1000): factory.generate_gets("changes?limit=1000"),
    }
    for (name, size), requests in requests_by_name.items():
        timings = Timings()
        time_server(port, [], requests, 0.1, Timings())
        time_server(port, [], requests, seconds / 10, timings)
        assert not timings.error_count
        yield (
            name,
            f"{size:,}",
            f"{timings.get_percentile_ms(50):.2f}",
            f"{timings.requests_per_second * size:,.0f}",
        )


def time_under_load(port: int, factory: RequestFactory, seconds: float) -> Rows:
    token = factory.token
    requests_by_name = {
        "Suggest, one text": factory.generate_posts("suggestions", "text", 1),
        "Store and code one firm": factory.generate_posts("firms", "text", 1),
        "Read one firm": factory.generate_gets(f"firms/{STORED_FIRM_ID}"),
    }

    def fetch_json(path: str, body: object = None) -> Any:
        with Connection(port) as connection:
            return connection.fetch_json(build_request(path, token, body))

    def fetch_status(job: Any) -> str:
        current_job = fetch_json(f"jobs/{job['id']}")
        assert current_job["status"] != "failed", current_job["error"]
        return current_job["status"]

    def time_during_job(seconds: float, job: Any) -> dict[str, Timings]:
        """Time requests for `seconds`, or until the status of `job` changes."""
        deadline, initial = time.monotonic() + seconds, fetch_status(job)
        return time_round_robin(
            port,
            requests_by_name,
            lambda: time.monotonic() < deadline and fetch_status(job) == initial,
        )

    [finished_job] = fetch_json("jobs?limit=1")["jobs"]
    time_during_job(0.5, finished_job)
    idle = time_during_job(seconds, finished_job)
    run_finbins("shell", "-c", DELETE_SUGGESTIONS)
    search_path = f"searches/{fetch_json('searches', LONG_SEARCH)['id']}"
    while not (search_status := fetch_json(search_path))["progress"]:
        fetch_status(search_status["job"])
        time.sleep(0.2)
    scoring_job = fetch_json("jobs", {"kind": "score"})
    while fetch_status(scoring_job) == "waiting":
        time.sleep(0.05)
    busy = time_during_job(seconds, scoring_job)
    assert fetch_status(search_status["job"]) == "running"
    for name in requests_by_name:
        idle_timings, busy_timings = idle[name], busy[name]
        times = [
            f"{item.get_percentile_ms(50):.2f}, {item.get_percentile_ms(99):.2f}"
            for item in (idle_timings, busy_timings)
        ]
        ratio = f"{busy_timings.get_percentile_ms(99) / idle_timings.get_percentile_ms(99):.2f}"
        yield (
            name,
            *times,
            f"{len(busy_timings.latencies):,}",
            busy_timings.error_count,
            ratio,
            "at most 3",
        )


def import_firms(rows: pl.DataFrame, directory: Path) -> None:
    rows.write_csv(directory / "firms.csv")
    run_finbins("import", "firms", directory / "firms.csv")


@contextmanager
def serve_finbins(port: int) -> Iterator[list[psutil.Process]]:
    """Run `finbins up`, wait for /healthz, and yield the web server's processes."""
    with run_process([FINBINS, "up", "--port", str(port)], port) as launcher:
        with Connection(port) as connection:
            connection.fetch_json(b"GET /healthz HTTP/1.1\r\nHost: 127.0.0.1\r\n\r\n")
        [server] = (p for p in psutil.Process(launcher.pid).children() if "granian" in p.cmdline())
        yield [server, *server.children()]


@contextmanager
def serve_peer(
    port: int, training_rows: pl.DataFrame, titles: dict[str, str], directory: Path
) -> Iterator[list[psutil.Process]]:
    api_peer.train_model(
        training_rows["description"].to_list(), training_rows["code"].to_list(), titles, directory
    )
    uvicorn = [sys.executable, "-m", "uvicorn", "--factory", "--no-access-log", f"--port={port}"]
    with run_process([*uvicorn, "benchmarks.api_peer:create_app"], port) as peer:
        yield [psutil.Process(peer.pid)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="the data directory (default: synthetic texts)")
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--port", type=int, default=8109, help="this and the next are used")
    options = parser.parse_args()
    port, seconds = options.port, 3 if options.quick else 10
    name, training_rows, test_texts = load_texts(options.data, options.quick)
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        directory.chmod(0o711)  # Under root, the servers run as another user.
        for variable in ("FINBINS_DATABASE_URL", "FINBINS_BROKER_URL", "FINBINS_DEMO"):
            os.environ.pop(variable, None)
        os.environ.update(
            FINBINS_HOME=str(directory / "home"),
            FINBINS_WEB_WORKERS="1",
            PEER_DIRECTORY=str(directory),
        )
        print(f"Training on {training_rows.height:,} texts of {name}.")
        with serve_finbins(port):
            factory = RequestFactory(
                run_finbins("token", "benchmark", "--scope=suggest,write,read,jobs"), test_texts
            )
            import_firms(
                generate_register(firm_count=600, question_count=QUESTION_COUNT).to_wide_table(),
                directory,
            )
            first = {"After the first model goes live": time_promotion(port, factory)}
            import_firms(training_rows, directory)
            first["After a promotion"] = time_promotion(port, factory)
        web = stack.enter_context(serve_finbins(port))
        first["After a start"] = time_first_requests(port, factory)
        header = ["First request, ms", *factory.get_single_firm_requests()]
        print_table(header, [(when, *latencies) for when, latencies in first.items()])

        with Connection(port) as connection:
            codes = connection.fetch_json(build_request("codes", factory.token))["codes"]
        titles = {item["code"]: item["title"] for item in codes}
        with serve_peer(port + 1, training_rows, titles, directory) as peer:
            print_table(
                ["Request", "Measure", "FinBins", "FastAPI + fastText", "Times better", "Target"],
                compare_with_peer({port: web, port + 1: peer}, factory.token, test_texts, seconds),
            )
        header = ["Request", "Firms or changes", "p50, ms", "A second"]
        print_table(header, time_endpoints(port, factory, seconds))

        uncoded_count = 20_000 if options.quick else 100_000
        uncoded_rows = generate_register(
            firm_count=uncoded_count, seed=1, question_count=QUESTION_COUNT, first_index=1000
        ).to_wide_table()
        import_firms(uncoded_rows.drop("code"), directory)
        busy_header = "During a search and a rescoring"
        header = [
            "Request",
            "Idle p50, p99 ms",
            busy_header,
            "Requests",
            "Errors",
            "p99 ratio",
            "Target",
        ]
        print_table(header, time_under_load(port, factory, seconds))


if __name__ == "__main__":
    main()
