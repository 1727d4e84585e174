"""Time imports and scoring against baselines, and how each step scales with the register."""

import argparse
import csv
import io
import os
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import BinaryIO

import django
import psutil

from benchmarks.measuring import measure_wall_time, print_row, print_table

LOOP_FIRM_COUNT = 300


@contextmanager
def run_temporary_installation() -> Iterator[None]:
    """Run a durable installation in a temporary directory, with real workers."""
    from finbins_web.local.installation import Installation
    from finbins_web.local.launcher import run_installation
    from finbins_web.local.supervision import create_worker_service

    with tempfile.TemporaryDirectory() as home:
        os.environ["FINBINS_HOME"] = home
        with run_installation(Installation.from_environment(), [create_worker_service()]):
            yield


def time_and_roll_back(function: Callable[[], object]) -> float:
    """Return the seconds that `function` takes, and undo its writes."""
    from django.db import connection, transaction

    with transaction.atomic():
        seconds = measure_wall_time(function)
        transaction.set_rollback(True)
    with connection.cursor() as cursor:
        tables = "register_firm, register_surveyreturn, register_coding, register_codechange"
        cursor.execute(f"VACUUM FULL {tables}")
    return seconds


def import_with_finbins(path: Path) -> None:
    from finbins_web.register.importers import FirmImporter, InputFile
    from finbins_web.register.models import Scheme
    from finbins_web.tables.options import ReadOptions

    FirmImporter().import_file(InputFile(path, path.name, ReadOptions(), Scheme.get_current()))


def copy_raw_file(path: Path) -> None:
    """COPY the file unchanged into one table, with no index, validation or history."""
    from django.db import connection

    with path.open("rb") as file, connection.cursor() as cursor:
        headers = file.readline().decode().strip().split(",")
        columns = ", ".join(f"{h} {'float8' if h[0] == 'q' else 'text'}" for h in headers)
        cursor.execute(f"CREATE TABLE raw_rows ({columns})")
        with cursor.copy("COPY raw_rows FROM STDIN (FORMAT csv)") as copy:
            while block := file.read(1 << 20):
                copy.write(block)


def prepare_stored_rows_copy(path: Path) -> Callable[[Path], None]:
    """Return a function that COPYs the rows that an import stores into the register's tables."""
    from django.db import connection

    rows = {}

    def capture_rows() -> None:
        import_with_finbins(path)
        for table in ("firm", "surveyreturn", "coding", "codechange"):
            with (
                connection.cursor() as cursor,
                cursor.copy(f"COPY register_{table} TO STDOUT") as copy,
            ):
                rows[table] = b"".join(map(bytes, copy))

    def copy_rows(_: Path) -> None:
        for table, text in rows.items():
            with (
                connection.cursor() as cursor,
                cursor.copy(f"COPY register_{table} FROM STDIN") as copy,
            ):
                copy.write(text)

    time_and_roll_back(capture_rows)
    return copy_rows


def import_with_bulk_create(path: Path) -> None:
    """Insert the same firms, returns, codes and history by the ORM, with no validation or merge."""
    from django.utils import timezone

    from finbins_web.register.models import CodeChange, Coding, Firm, Scheme, SurveyReturn
    from finbins_web.register.schemes import get_scheme_index

    scheme, now = Scheme.get_current(), timezone.now()
    codes = get_scheme_index(scheme).ids
    with path.open(newline="") as file:
        rows = list(csv.DictReader(file))
    questions = [name for name in rows[0] if name[0] == "q"]
    # Every field is passed: the ORM is many times slower on those left to the database's default.
    blank = dict.fromkeys(("company_number", "address", "postcode", "client"), "")
    defaults = {"categories": {}, "permissions": [], "ceased": False, "revision": 1, **blank}
    defaults |= {"created_at": now, "changed_at": now}
    firms = [
        Firm(reference=row["firm_id"], name=row["name"], description=row["description"], **defaults)
        for row in rows
    ]
    Firm.objects.bulk_create(firms, 5000)
    returns, codings, history = [], [], []
    for firm, row in zip(firms, rows, strict=True):
        if figures := {
            index: float(row[name]) for index, name in enumerate(questions) if row[name]
        }:
            answers = {"figure_ids": list(figures), "amounts": list(figures.values())}
            returns.append(
                SurveyReturn(firm=firm, period=now.date(), form="", received_at=now, **answers)
            )
        if code := codes.get(row["code"]):
            coded = {"firm": firm, "scheme": scheme, "code_id": code, "source": "source"}
            codings.append(Coding(recorded_id=code, disputed=False, **coded))
            history.append(CodeChange(created_at=now, created_by_name="", reason="", **coded))
    for model, objects in ((SurveyReturn, returns), (Coding, codings), (CodeChange, history)):
        model.objects.bulk_create(objects, 5000)


def time_orm_loop() -> float:
    """Return the seconds per firm to read it by the ORM, predict, and save the suggestion."""
    import numpy as np

    from classifier.data import FirmBatch
    from finbins_web.register.models import Feature, Firm, Scheme
    from finbins_web.register.schemes import get_scheme_index
    from finbins_web.scoring.models import ModelVersion
    from finbins_web.scoring.storage import load_model

    scheme = Scheme.get_current()
    model, ids = load_model(ModelVersion.get_live(scheme)), get_scheme_index(scheme).ids
    names = dict(Feature.objects.values_list("pk", "name"))

    def score_firm(firm: Firm) -> None:
        figures = {"size": firm.size or np.nan}
        for survey_return in firm.returns.filter(superseded_at=None).order_by("period"):
            figures |= dict(
                zip(map(names.get, survey_return.figure_ids), survey_return.amounts, strict=True)
            )
        batch = FirmBatch.from_columns(
            [firm.reference], names=[firm.name], descriptions=[firm.description], figures=figures
        )
        [probabilities] = model.predict_proba(batch)
        best = np.argsort(-probabilities)[:5]
        suggestion = firm.suggestions.get(scheme=scheme)
        suggestion.code_ids = [ids[code] for code in model.classes_[best]]
        suggestion.probabilities = probabilities[best].tolist()
        suggestion.save()

    firms = list(Firm.objects.all()[: 2 * LOOP_FIRM_COUNT])
    for firm in firms[LOOP_FIRM_COUNT:]:  # Loads each fold's model.
        score_firm(firm)
    return (
        measure_wall_time(lambda: [score_firm(firm) for firm in firms[:LOOP_FIRM_COUNT]])
        / LOOP_FIRM_COUNT
    )


def measure_time_and_memory(function: Callable[[], object]) -> tuple[float, float]:
    """Return the seconds that `function` takes, and the largest RSS rise of a process, in MB."""
    current_process, done = psutil.Process(), threading.Event()
    initial_rss: dict[int, int] = {}
    rise = 0

    def sample_memory() -> None:
        nonlocal rise
        while True:
            for process in (current_process, *current_process.children(recursive=True)):
                with suppress(psutil.Error):
                    if "python" in process.exe():
                        rss = process.memory_info().rss
                        rise = max(rise, rss - initial_rss.setdefault(process.pid, rss))
            if done.wait(0.25):
                return

    sampler = threading.Thread(target=sample_memory)
    sampler.start()
    seconds = measure_wall_time(function)
    done.set()
    sampler.join()
    return seconds, rise / 1e6


def measure_main_job(path: Path) -> dict[str, tuple[float, float]]:
    """Return each step's seconds and memory rise in MB, through the real jobs and workers."""
    from finbins_web.jobs.models import Job
    from finbins_web.jobs.progress import wait_for_job
    from finbins_web.lifecycle.services import start_scoring, start_training
    from finbins_web.pipeline.exporters import write_export
    from finbins_web.pipeline.services import start_import
    from finbins_web.pipeline.tasks import FollowUp
    from finbins_web.tables.options import ReadOptions

    def wait_until(condition: Callable[[], bool]) -> None:
        while not condition():
            assert not Job.objects.filter(status="failed").exists()
            time.sleep(0.05)

    imports = Job.objects.filter(kind="import")

    def enqueue_import(file: BinaryIO, follow_up: FollowUp) -> Job:
        return start_import(
            kind="firms", file=file, name="firms", options=ReadOptions(), follow_up=follow_up
        )

    with path.open("rb") as file:
        merged = imports.filter(stage__gt=0)
        results = {
            "Import": measure_time_and_memory(
                lambda: (enqueue_import(file, None), wait_until(merged.exists))
            )
        }
        file.seek(0)
        # The same firms under other names.
        renamed_firms = io.BytesIO(b"".join(islice(file, 101)).replace(b" Ltd,", b" Limited,"))
    results["Features"] = measure_time_and_memory(
        lambda: wait_until(imports.filter(status="done").exists)
    )
    trained = Job.objects.filter(kind="train", status="done")
    results["Training"] = measure_time_and_memory(
        lambda: (start_training(), wait_until(trained.exists))
    )
    results["Scoring"] = measure_time_and_memory(
        lambda: wait_until(lambda: not Job.objects.active().exists())
    )
    results["Scoring, nothing changed"] = measure_time_and_memory(
        lambda: wait_for_job(start_scoring())
    )
    results["Export"] = measure_time_and_memory(lambda: write_export(path.with_name("out.csv")))
    results["100 rows more, imported and scored"] = measure_time_and_memory(
        lambda: wait_for_job(enqueue_import(renamed_firms, "score"))
    )
    return results


def compare_imports(files: dict[str, Path]) -> None:
    from finbins_web.register.schemes import select_scheme

    select_scheme(name=None)
    copies = ("COPY of the stored rows", "COPY of the file, no index")
    print_table(("File", "Ours, s", "bulk_create", *copies), [])
    for title, path in files.items():
        # bulk_create takes so long that one run is precise enough.
        run_counts = {
            import_with_finbins: 3,
            import_with_bulk_create: 1,
            prepare_stored_rows_copy(path): 3,
            copy_raw_file: 3,
        }
        finbins_seconds, *peers = (
            min(time_and_roll_back(partial(importer, path)) for _ in range(run_count))
            for importer, run_count in run_counts.items()
        )
        ratios = (
            f"{seconds:.2f} s (ours takes {finbins_seconds / seconds:.2f}x)" for seconds in peers
        )
        print_row(title, f"{finbins_seconds:.2f}", *ratios)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="not needed: the registers are synthetic")
    parser.add_argument("--quick", action="store_true", help="leave out the tenfold register")
    parser.add_argument("--firms", type=int, default=100_000)
    parser.add_argument("--imports", action="store_true", help="only compare imports")
    options = parser.parse_args()
    os.environ["DJANGO_SETTINGS_MODULE"] = "finbins_web.settings"
    django.setup()
    from finbins_web.demo.synthetic import generate_register

    with tempfile.TemporaryDirectory() as directory:
        wide, narrow = Path(directory, "wide.csv"), Path(directory, "narrow.csv")
        register = generate_register(options.firms, period_count=1)
        register.write_wide_table(wide)
        register.to_wide_table().select("firm_id", "name", "description", "code").write_csv(narrow)
        with run_temporary_installation():
            compare_imports({"Names and descriptions": narrow, "With 250 figures": wide})
            if options.imports:
                return
            small = measure_main_job(wide)
            loop_seconds = time_orm_loop() * options.firms
        seconds, unchanged_seconds = small["Scoring"][0], small["Scoring, nothing changed"][0]
        print(
            f"\nScoring {options.firms:,} firms: {seconds:.1f} s, against {loop_seconds:.0f} s for "
            f"the loop\n({loop_seconds / seconds:.0f}x). With nothing changed: "
            f"{unchanged_seconds:.2f} s, {unchanged_seconds / seconds:.1%}.\n"
        )
        large = small
        if not options.quick:
            generate_register(10 * options.firms, period_count=1).write_wide_table(wide)
            with run_temporary_installation():
                large = measure_main_job(wide)
    print_table(
        ("Step", "Seconds", "Tenfold, seconds", "Ratio", "Memory rise, MB", "Tenfold, MB"), []
    )
    for step, (seconds, memory) in small.items():
        large_seconds, large_memory = large[step]
        times = f"{seconds:.2f}", f"{large_seconds:.2f}", f"{large_seconds / seconds:.1f}x"
        print_row(step, *times, f"{memory:.0f}", f"{large_memory:.0f}")


if __name__ == "__main__":
    main()
