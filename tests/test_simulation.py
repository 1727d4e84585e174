"""The monitoring and retraining loop, through the report of the simulation benchmark."""

import re
import subprocess
import sys
from pathlib import Path


def test_simulation_detects_drift_retrains_and_holds_back_bad_challenger():
    command = [sys.executable, "-m", "benchmarks.simulation", "--quick"]
    process = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    rows = [line.strip("| ").split(" | ") for line in process.stdout.splitlines()]
    report = {title: cells for title, *cells in rows}

    assert report["No alert before the change"] == ["0 alerts"]
    assert re.fullmatch("in week [12]", *report["An alert within two weeks"])
    [recovery] = report["Recovery: new firms' first suggestion right"]
    before, changed, _, last = map(float, re.findall(r"([\d.]+)%", recovery))
    assert changed < before and changed < last
    assert report["A bad challenger is held back"] == ["waiting"]
    _, corrected, corrected_by_rotation, _ = report["Rotation gets all the coders' time"]
    assert int(corrected) > 3 * int(corrected_by_rotation)
