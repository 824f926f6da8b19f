"""Loops that need a few megabytes, and read nothing until their end."""

import threading

import numpy as np
import pytest

import plait
from jobs import wait_until
from plait import ops
from workers import W0, W1, becomes_empty, on, plugin

STEPS, LIMIT = 120, 64 << 20
SHAPE = (1000, 500)  # Of 4 MB.


def ones(device):
    with plait.device(device):
        return ops.ones(SHAPE, "float64")


def combine(state, large, late):
    with plait.device(W0):
        return state + ops.mean(large * late)


def made_beside_its_use(state, late):
    return combine(state, ones(W0), late)


def made_on_the_other_worker(state, late):
    return combine(state, ones(W1), late)


def made_on_the_other_device(state, late):
    return combine(state, ones(f"{W0}/device:CPU:1").to(f"{W0}/device:CPU:0"), late)


def uploaded(state, late):
    return combine(state, on(W0, np.ones(SHAPE)), late)


def uploaded_and_used_twice(state, late):
    large = on(W0, np.ones(SHAPE))
    return combine(state + ops.min(large) - 1, large, late)


@plait.function
def waits_inside(late):
    with plait.device(W1):
        late = late + 0
    return made_beside_its_use(0.0, late)


@plait.function
def sends_to_the_late_worker(late):
    large = ones(W0)
    with plait.device(W1):
        return ops.mean(large * late)


def in_a_call_that_waits(state, late):
    return state + waits_inside(late)


def sent_in_a_call(state, late):
    return state + sends_to_the_late_worker(late)


LOOPS = [made_beside_its_use, made_on_the_other_worker, made_on_the_other_device, uploaded]
LOOPS += [uploaded_and_used_twice, in_a_call_that_waits, sent_in_a_call]


def late_number(latch):
    """A call would wait for a shape that is unknown."""
    return latch.gate(on(W1, 1.0)).reshape(1)


def settle(cluster):
    """Until the workers have done all that they will before the latch opens."""
    seen = []

    def steady():
        rows = cluster.stats().values()
        seen.append([(row["live_bytes"], row["queue_depth"]) for row in rows])
        return seen[-20:] == [seen[-1]] * 20

    wait_until(steady)


@pytest.mark.parametrize("held", [0, 40 << 20], ids=["empty", "mostly full"])
@pytest.mark.parametrize("step", LOOPS)
def test_a_loop_waits_instead_of_filling_the_memory(latch, step, held):
    with plait.local_cluster(
        worker=2, devices=2, memory_limit=LIMIT, plugins=[plugin()]
    ) as cluster:
        kept = on(W0, np.ones(held, "uint8"))
        kept.wait()
        late, totals = late_number(latch), [on(W0, 0.0)]

        def issue():
            for _ in range(STEPS):
                totals.append(step(totals.pop(), late))

        thread = threading.Thread(target=issue)
        thread.start()
        settle(cluster)
        latch.open()
        thread.join()
        assert float(totals[0]) == STEPS


def test_a_crowded_worker_goes_on_once_what_waits_is_cancelled(latch):
    with plait.local_cluster(worker=2, memory_limit=LIMIT, plugins=[plugin()]) as cluster:
        late = late_number(latch)
        waiting = [waits_inside(late) for _ in range(30)]
        free = ops.sum(ones(W0))
        late.cancel()
        assert float(free) == 500_000
        del late, waiting, free
        latch.open()
        becomes_empty(cluster, but="live_functions")


def test_what_a_client_keeps_does_not_hold_other_ops_back(latch):
    with plait.local_cluster(worker=1, memory_limit=LIMIT, plugins=[plugin()]):
        kept = [ones(W0) for _ in range(10)]
        views = [x.reshape(-1) for x in kept]
        variable = plait.Variable(ones(W0))
        late = latch.gate(on(W0, 1.0))
        assert float(ops.sum(views[0])) + float(ops.sum(variable)) == 1_000_000
        assert not late.done()
