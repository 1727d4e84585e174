"""Run every benchmark, one after another: python -m benchmarks --data DIRECTORY [--quick]."""

import subprocess
import sys
import time

BENCHMARKS = (
    "interfaces",
    "api",
    "workbench",
    "register",
    "text",
    "figures",
    "linking",
    "search",
    "banks",
    "simulation",
)
SLOW_BENCHMARKS = ("text --rows 1000000", "text --scale 10000000")

failed = []
for command in BENCHMARKS if "--quick" in sys.argv else BENCHMARKS + SLOW_BENCHMARKS:
    name, *options = command.split()
    print(f"\n## {command}\n", flush=True)
    start = time.monotonic()
    if subprocess.call([sys.executable, "-m", f"benchmarks.{name}", *options, *sys.argv[1:]]):
        failed.append(command)
    print(f"\nThat took {(time.monotonic() - start) / 60:.1f} minutes.", flush=True)
sys.exit(f"These failed: {', '.join(failed)}" if failed else 0)
