"""One rank that times `grow()` with nobody waiting, by turns with a small all-reduce."""

import json
import statistics
import timeit

import numpy as np

import plait

CALLS = 1000

with plait.init() as world:
    assert world.address  # It listens for newcomers.
    x = np.zeros(2, "float32")
    calls = (world.grow, lambda: world.all_reduce(x))
    rounds = [[timeit.timeit(call, number=CALLS) for call in calls] for _ in range(21)]
    if world.rank == 0:
        for times in zip(*rounds, strict=True):
            print(json.dumps({"median_us": 1e6 * statistics.median(times) / CALLS}))
