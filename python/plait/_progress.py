"""Showing how far a long save or restore has come."""

import sys
import time
from collections.abc import Callable

Progress = Callable[[int, int], object]

_SECONDS_BETWEEN_LINES = 2.0


def reporter(progress: bool | Progress, doing: str) -> Progress:
    """True prints a line every few seconds, and so nothing for work that is quick."""
    if callable(progress):
        return progress
    due = time.monotonic() + _SECONDS_BETWEEN_LINES

    def report(done: int, total: int) -> None:
        nonlocal due
        if progress and time.monotonic() >= due:
            due = time.monotonic() + _SECONDS_BETWEEN_LINES
            line = f"plait: {doing}: {done / 1e6:,.0f} of {total / 1e6:,.0f} MB"
            print(line, file=sys.stderr, flush=True)

    return report
