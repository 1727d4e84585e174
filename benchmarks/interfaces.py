"""What a user waits for: first use, and each feature by command, page, API and library."""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import httpx2
import polars as pl
from playwright.sync_api import sync_playwright

from benchmarks.measuring import measure_wall_time, print_table
from finbins_web.banks.synthetic import generate_bank_filings
from finbins_web.demo.synthetic import generate_register

SEED = 2718  # No other benchmark or test draws with it.
API_BATCH_SIZE = 5000
Steps = dict[str, Callable[[], object]]

DJANGO_IMPORT_SCRIPT = "import django.core.management, django.db.models, psycopg"
LIBRARY_SCRIPT_PATH = str(Path(__file__).with_name("interfaces_library.py"))


@dataclass
class Workspace:
    """A directory with a register's files, and an installation in it."""

    directory: Path
    environment: dict[str, str]

    def start_program(self, *arguments: str) -> subprocess.Popen[str]:
        """Start a program of the current virtual environment."""
        return subprocess.Popen(
            [Path(sys.executable).with_name(arguments[0]), *arguments[1:]],
            cwd=self.directory,
            env=os.environ | {"FINBINS_HOME": str(self.directory / "home")} | self.environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def run_program(self, *arguments: str) -> str:
        process = self.start_program(*arguments)
        output, _ = process.communicate()
        if process.returncode:
            raise RuntimeError(output)
        return output

    def bind_command(self, line: str) -> Callable[[], str]:
        return partial(self.run_program, "finbins", *line.split())

    @contextmanager
    def run_server(self, *options: str) -> Iterator[str]:
        """Run `finbins up` during the block, and yield its startup output."""
        with self.start_program("finbins", "up", "--port=0", *options) as launcher:
            output = ""
            while "Ctrl-C" not in output:
                if not (line := launcher.stdout.readline()):
                    raise RuntimeError(output)
                output += line
            try:
                yield output
            finally:
                launcher.terminate()

    def start_and_stop_server(self, *options: str) -> None:
        with self.run_server(*options):
            pass


@contextmanager
def create_workspace(firm_count: int, bank_count: int, **environment: str) -> Iterator[Workspace]:
    with tempfile.TemporaryDirectory() as directory:
        generate_register(firm_count, SEED, question_count=30, period_count=1).write_wide_table(
            Path(directory, "firms.csv")
        )
        filings = generate_bank_filings(bank_count, range(2022, 2025), SEED).drop("drawn_from")
        filings.write_csv(Path(directory, "banks.csv"))
        yield Workspace(Path(directory), environment)


def measure_first_use() -> None:
    """Time each step with an empty numba cache, and then again. Downloads are not included."""
    with create_workspace(300, 100) as workspace:
        bind, run_python = workspace.bind_command, partial(workspace.run_program, "python", "-c")
        steps: Steps = {
            "Python alone": partial(run_python, ""),
            "Importing Django and psycopg": partial(run_python, DJANGO_IMPORT_SCRIPT),
            "`finbins --help`": bind("--help"),
            "`finbins run --help`": bind("run --help"),
            "`finbins up` with no data, and its stop": workspace.start_and_stop_server,
            "`finbins token`, starting the servers": bind("token benchmark"),
            "`finbins run` on 300 firms": bind("run firms.csv --out result.csv"),
            "`finbins search` on them, pairs": bind("search firms.csv --configuration ff --out s"),
            "`finbins cluster` on 100 banks": bind("cluster banks.csv --out study"),
            "`finbins up --demo`, and its stop": partial(workspace.start_and_stop_server, "--demo"),
        }
        rows = [
            (name, f"{measure_wall_time(step):.2f}", f"{measure_wall_time(step):.2f}")
            for name, step in steps.items()
        ]
    print_table(("Seconds", "First time", "Again"), rows)


def create_api_client(workspace: Workspace, startup_output: str) -> httpx2.Client:
    token = workspace.run_program("finbins", "token", "benchmark", "--scope=jobs,read,write")
    return httpx2.Client(
        base_url=re.search(r"http://\S+", startup_output)[0],
        headers={"Authorization": f"Bearer {token.strip()}"},
        event_hooks={"response": [httpx2.Response.raise_for_status]},
        timeout=600,
        trust_env=False,
    )


def wait_until_idle(client: httpx2.Client) -> None:
    while True:
        statuses = {job["status"] for job in client.get("/api/v1/jobs").json()["jobs"]}
        if "failed" in statuses:
            raise RuntimeError("A job failed.")
        if statuses == {"done"}:
            return
        time.sleep(0.1)


@contextmanager
def define_command_steps(workspace: Workspace, startup_output: str) -> Iterator[Steps]:
    yield {
        "Import firms": workspace.bind_command("import firms firms.csv"),
        "Train and score": workspace.bind_command("train"),
        "Export": workspace.bind_command("export --out result.csv"),
        "Totals": workspace.bind_command("statistics --out totals.csv"),
        "Search pairs": workspace.bind_command("search --configuration ff --out search"),
        "Import banks": workspace.bind_command("import banks banks.csv"),
        "Study banks": workspace.bind_command("cluster --out study"),
        "Back up": workspace.bind_command("backup register.backup"),
        "Change the scheme": workspace.bind_command("recode --to nace-2.1 --yes"),
    }


@contextmanager
def define_page_steps(workspace: Workspace, startup_output: str) -> Iterator[Steps]:
    with sync_playwright() as playwright, create_api_client(workspace, startup_output) as client:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(base_url=f"{client.base_url}admin/")
        page.set_default_timeout(600_000)
        page.goto("login/")
        page.fill("[name=username]", "admin")
        page.fill("[name=password]", re.search(r"Password: (\S+)", startup_output)[1])
        with page.expect_navigation():
            page.keyboard.press("Enter")

        def click_buttons(*buttons: str) -> None:
            for name in buttons:
                with page.expect_navigation():
                    page.get_by_role("button", name=name, exact=True).click()
            wait_until_idle(client)

        def upload_file(kind: str) -> None:
            page.goto("import/")
            page.select_option("[name=kind]", kind)
            page.set_input_files("[name=file]", workspace.directory / f"{kind}.csv")
            click_buttons("Import")

        def export_register() -> None:
            page.goto("export/")
            with page.expect_download() as download:
                page.get_by_role("button", name="Download").click()
            download.value.path()

        def run_search() -> None:
            page.goto("searches/")
            for checkbox in page.locator("[name=configurations]").all():
                checkbox.set_checked(checkbox.get_attribute("value") == "ff")
            click_buttons("Estimate the time", "Start the search")
            page.reload()

        def change_scheme() -> None:
            page.goto("scheme/")
            page.select_option("[name=scheme]", "nace-2.1")
            click_buttons("Preview", "Move the register to NACE Rev. 2.1")

        yield {
            "Import, train and score": partial(upload_file, "firms"),  # A first upload trains.
            "Export": export_register,
            "Totals": partial(page.goto, "totals/"),
            "Search pairs": run_search,
            "Import banks": partial(upload_file, "banks"),
            "Study banks": lambda: (page.goto("banks/studies/"), click_buttons("Run the study")),
            "Change the scheme": change_scheme,
        }


def build_request_bodies(name: str, rows: pl.DataFrame) -> list[str]:
    return [f'{{"{name}": {part.write_json()}}}' for part in rows.iter_slices(API_BATCH_SIZE)]


@contextmanager
def define_api_steps(workspace: Workspace, startup_output: str) -> Iterator[Steps]:
    rows = pl.read_csv(workspace.directory / "firms.csv", infer_schema=False)
    figures = pl.struct(pl.col("^q.*$").cast(float))
    rows = rows.select(pl.exclude("^q.*$"), figures=figures).cast({"size": float})
    firms = build_request_bodies("firms", rows)
    filings = build_request_bodies("filings", pl.read_csv(workspace.directory / "banks.csv"))

    with create_api_client(workspace, startup_output) as client:

        def post_bodies(path: str, bodies: list[str]) -> None:
            for body in bodies:
                client.post(
                    f"/api/v1/{path}", content=body, headers={"Content-Type": "application/json"}
                )

        def read_all_firms() -> None:
            query = {"limit": 1000}
            while firms := client.get("/api/v1/firms", params=query).json()["firms"]:
                query["after"] = firms[-1]["firm_id"]

        def run_job(path: str, **body: object) -> None:
            client.post(f"/api/v1/{path}", json=body)
            wait_until_idle(client)

        yield {
            "Import firms": partial(post_bodies, "firms", firms),
            "Train and score": partial(run_job, "jobs", kind="train"),
            "Export": read_all_firms,
            "Search pairs": partial(run_job, "searches", configurations=["ff"]),
            "Import banks": partial(post_bodies, "banks", filings),
            "Study banks": partial(run_job, "bank-studies"),
        }


def measure_features(firm_count: int, bank_count: int) -> None:
    """Time every feature through each interface, on a separate running installation."""
    timings: dict[str, dict[str, float]] = {}
    for name, interface in (
        ("Command", define_command_steps),
        ("Page", define_page_steps),
        ("API", define_api_steps),
    ):
        with (
            create_workspace(firm_count, bank_count) as workspace,
            workspace.run_server() as startup_output,
            interface(workspace, startup_output) as steps,
        ):
            timings[name] = {feature: measure_wall_time(step) for feature, step in steps.items()}
    with create_workspace(
        firm_count, bank_count, OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1"
    ) as workspace:
        library_seconds = measure_wall_time(
            partial(workspace.run_program, "python", "-P", LIBRARY_SCRIPT_PATH)
        )
        timings["Library, one core"] = {"Import, train and score": library_seconds}
    for interface_timings in (timings["Command"], timings["API"]):
        interface_timings["Import, train and score"] = (
            interface_timings["Import firms"] + interface_timings["Train and score"]
        )
    print_table(
        (f"{firm_count:,} firms and {bank_count:,} banks, seconds", *timings),
        [
            (
                feature,
                *(
                    f"{column[feature]:.1f}" if feature in column else ""
                    for column in timings.values()
                ),
            )
            for feature in timings["Command"]
        ],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="not needed: the registers are synthetic")
    parser.add_argument("--quick", action="store_true", help="only the small register")
    quick = parser.parse_args().quick
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    with tempfile.TemporaryDirectory() as numba_cache:
        os.environ["NUMBA_CACHE_DIR"] = numba_cache
        measure_first_use()
        measure_features(500, 100)
        if not quick:
            measure_features(20_000, 5000)


if __name__ == "__main__":
    main()
