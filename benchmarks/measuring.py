"""Timers, and Markdown tables of results."""

import time
from collections.abc import Callable, Iterable, Sequence


def measure_wall_time(function: Callable[[], object]) -> float:
    """Return the wall time of one call of `function`, in seconds."""
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def measure_cpu_time(function: Callable[[], object], *, best_of: int = 1) -> float:
    """Return the lowest CPU time of `best_of` calls of `function`, in seconds."""
    durations = []
    for _ in range(best_of):
        start = time.process_time()
        function()
        durations.append(time.process_time() - start)
    return min(durations)


def print_table(header: Sequence[object], rows: Iterable[Sequence[object]]) -> None:
    """Print a Markdown table, each row as soon as `rows` yields it."""
    print()
    print_row(*header)
    print_row("---", *["--:"] * (len(header) - 1))
    for row in rows:
        print_row(*row)


def print_row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)
