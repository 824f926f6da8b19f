"""One launch of one contender on remote ops and functions: each has a remote_NAME.py.

Each has a client and its workers in separate processes on this host, checks its results, and prints
one JSON object for each piece of work. A peer's own module is imported only in its own launch.
"""

import importlib
import json
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

CHAIN = 10_000
LARGE = 16 << 20  # Elements of float32: 64 MiB.
TENSORS = 500
ITERATIONS = 1_000
SIDE = 1024

# A name, a callable, what that must give, and how many units of work it does.
Work = tuple[str, Callable[[], Any], float, int]
Works = Iterator[Work]


def measure(name: str, run: Callable[[], Any], expected: float, units: int) -> None:
    """After two runs to warm up: at least five, and as many as fit in half a second."""
    times: list[float] = []
    while len(times) < 7 or sum(times[2:]) < 0.5:
        began = time.perf_counter()
        result = run()
        times.append(time.perf_counter() - began)
        if float(result) != expected:
            raise SystemExit(f"{name} gave {result}, not {expected}")
    print(
        json.dumps({"work": name, "median_us": statistics.median(times[2:]) / units * 1e6}),
        flush=True,
    )


if __name__ == "__main__":
    contender, group = sys.argv[1:]
    for work in getattr(importlib.import_module(f"remote_{contender}"), group)():
        measure(*work)
