"""The feature search through real Celery workers and the real command, beside its bare kernel."""

import io
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from urllib.parse import quote

import django
import numpy as np
import polars as pl
import psutil

from benchmarks.measuring import print_row, print_table
from classifier.search.candidates import count_candidates, decode_candidates
from classifier.search.forest import ForestScorer
from classifier.search.sampling import SearchSample


@contextmanager
def serve_file(file: Path, scheme: str) -> Iterator[Callable[[str], None]]:
    """Import `file` into an ephemeral installation. Yield a function that adds a worker."""
    os.environ["DJANGO_SETTINGS_MODULE"] = "finbins_web.settings"
    django.setup()
    from finbins_web.jobs.broker import QUEUES
    from finbins_web.jobs.worker import run_next_chunk
    from finbins_web.local.installation import Installation
    from finbins_web.local.launcher import run_installation
    from finbins_web.local.supervision import create_worker_service
    from finbins_web.pipeline.services import start_import
    from finbins_web.tables.options import ReadOptions

    installation = Installation.create_ephemeral()
    with tempfile.TemporaryDirectory() as directory, run_installation(installation) as supervisor:
        database = installation.get_database_settings()
        host = quote(database["HOST"], safe="")

        def add_worker(name: str) -> None:
            environment = {
                "FINBINS_HOME": f"{directory}/{name}",
                "FINBINS_BROKER_URL": installation.broker_url,
                "FINBINS_DATABASE_URL": f"postgres://{database['USER']}@{host}/{database['NAME']}",
            }
            service = create_worker_service(process_count=1)
            supervisor.add(replace(service, name=name, environment=environment))

        with file.open("rb") as content:
            import_options = {"options": ReadOptions(), "scheme": scheme}
            if Path(scheme).is_file():
                import_options["code_list"] = io.BytesIO(Path(scheme).read_bytes())
            start_import(
                kind="firms", file=content, name=file.name, follow_up=None, **import_options
            )
        while any(map(run_next_chunk, QUEUES)):
            pass
        yield add_worker


def create_planned_search(**options):
    from finbins_web.jobs.progress import wait_for_job
    from finbins_web.search.models import SearchOptions, StoredSample
    from finbins_web.search.services import plan_search

    search = plan_search(options=SearchOptions(levels=[2], exhaustive=True, **options))
    wait_for_job(search.job)
    return search, SearchSample.from_bytes(bytes(StoredSample.objects.get(search=search).content))


def measure_kernel_seconds(sample: SearchSample, fraction: float) -> float:
    """Extrapolate the kernel's time for all triples from 100 even runs that total `fraction`."""
    rows, total = sample.get_search_rows(2), count_candidates("fff", len(sample.figure_names))
    length = int(total * fraction / 100)
    starts = (np.arange(100) + 0.5) * total / 100 - length / 2
    indices = np.add.outer(starts.astype(int), np.arange(length)).ravel()
    triples = decode_candidates("fff", len(sample.figure_names), indices)
    scorer = ForestScorer(sample.figures[:, rows], sample.codes[2][rows])
    scorer.score_candidates(triples[:1])
    start = time.process_time()
    scorer.score_candidates(triples)
    return (time.process_time() - start) * total / len(triples)


def measure_two_workers(values, codes) -> None:
    def time_search(**options):
        from finbins_web.jobs.progress import wait_for_job
        from finbins_web.search.selectors import build_candidate_table
        from finbins_web.search.tasks import start_search

        search, sample = create_planned_search(**options)
        job = wait_for_job(start_search(search=search))
        search.refresh_from_db()
        times = [
            (end - job.created_at).total_seconds() for end in (job.eta_baseline_at, job.finished_at)
        ]
        return times, (build_candidate_table(search).rows(), search.findings), sample

    columns = {"firm_id": np.arange(len(codes)), "code": 10 + codes}
    with tempfile.TemporaryDirectory() as directory:
        file = Path(directory) / "synthetic.parquet"
        pl.DataFrame(columns | {f"q{n}": row for n, row in enumerate(values)}).write_parquet(file)
        with serve_file(file, "own") as add_worker:
            runs = []
            for name in ("one", "two"):
                add_worker(name)
                # Warm up, so that every worker has started and loaded its libraries.
                for _ in range(1 + 2 * len(runs)):
                    time_search(configurations=["f", "ff", "r"], figures=["q0", "q1", "q2"])
                runs.append(time_search(configurations=["fff"]))
    (serial_times, serial_result, sample), (parallel_times, parallel_result, _) = runs
    kernel_seconds = measure_kernel_seconds(sample, 0.2)
    title = f"{count_candidates('fff', len(values)):,} triples"
    print_table((title, "One worker", "Two", "Ratio (target 1.8x)"), [])
    names = ("Scoring", "With the finalists")
    for name, serial, parallel in zip(names, serial_times, parallel_times, strict=True):
        print_row(name, f"{serial:.1f} s", f"{parallel:.1f} s", f"{serial / parallel:.2f}x")
    print(f"\nThe results are {'identical' if serial_result == parallel_result else 'DIFFERENT'}.")
    ratio = serial_times[0] / kernel_seconds
    print(f"One worker's scoring takes {ratio:.2f}x the bare kernel's {kernel_seconds:.1f} s.")


def measure_all_triples(directory: Path) -> None:
    file, scheme = directory / "sec_xbrl_2010.csv.gz", str(directory / "us_sic_1987.csv")
    with serve_file(file, scheme) as add_worker:
        add_worker("one")
        _, sample = create_planned_search(configurations=["fff"])
    command = [Path(sys.executable).with_name("finbins"), "search", file, "--scheme", scheme]
    command += ["--level=2", "--configuration=fff", "--exhaustive"]
    first_estimate, cpu_seconds_by_pid = measure_kernel_seconds(sample, 0.04), {}
    with tempfile.TemporaryDirectory() as output_directory:
        start = time.perf_counter()
        process = psutil.Popen([*command, "--out", output_directory], stdout=subprocess.DEVNULL)
        while process.poll() is None:
            with suppress(psutil.Error):
                for child in (process, *process.children(recursive=True)):
                    cpu_seconds_by_pid[child.pid] = sum(child.cpu_times()[:2])
            time.sleep(0.5)
        wall_seconds = time.perf_counter() - start
        [result] = json.loads(Path(output_directory, "summary.json").read_text())["searches"]
    kernel_seconds = (first_estimate + measure_kernel_seconds(sample, 0.04)) / 2
    title = f"All {result['candidates_scored']:,} triples (target 1.15x)"
    print_table((title, "Seconds", "Ratio"), [])
    for name, seconds in (
        ("Bare kernel, CPU, from a sample of 8%", kernel_seconds),
        ("Scoring on the workers, CPU", result["seconds"]),
        ("The command and its workers, start to report, CPU", sum(cpu_seconds_by_pid.values())),
        (f"The same, elapsed, on {len(os.sched_getaffinity(0))} cores", wall_seconds),
    ):
        print_row(name, f"{seconds:.1f}", f"{seconds / kernel_seconds:.2f}x")
