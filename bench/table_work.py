"""The training step that every contender of the case "tables" runs, and how it is timed.

26 tables of width 32 have one id each in a batch of 2,048, from a Zipf law over a million. Their
rows go through a tower of one hidden layer. All is trained with Adagrad.
"""

import json
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np

TABLES, ROWS, WIDTH, BATCH, HIDDEN, RATE = 26, 1_000_000, 32, 2048, 64, 0.01
EXPONENT = 1.05
WARM_STEPS, STEPS = 30, 100


def batches(seed: int = 0, rows: int = ROWS) -> tuple[Any, Any]:
    """By step: the ids of each table, and the labels, which follow from the first table's ids."""
    draw = np.random.default_rng(seed)
    below = np.cumsum(np.arange(1.0, rows + 1) ** -EXPONENT)
    ranks = np.searchsorted(below, draw.random((WARM_STEPS + STEPS, TABLES, BATCH)) * below[-1])
    return ranks * 1_000_003 % rows, (ranks[:, 0] % 2).astype("float32")


def time_steps(step: Callable[[int], float], prints: bool = True) -> None:
    """`step` gives its loss, which must fall."""
    losses, times = [], []
    for number in range(WARM_STEPS + STEPS):
        began = time.perf_counter()
        losses.append(step(number))
        times.append(time.perf_counter() - began)
    if not np.mean(losses[-10:]) < 0.8 * losses[0]:
        raise SystemExit(f"it has not learnt: the loss went from {losses[0]} to {losses[-1]}")
    if prints:
        print(json.dumps({"median_us": 1e6 * statistics.median(times[WARM_STEPS:])}), flush=True)
