"""One rank of the measurement of how work grows. Rank 0 prints rank 1's CPU seconds."""

import contextlib
import json
import time
from collections.abc import Callable

import numpy as np

import plait

COUNTS = (4_000, 40_000)


def receive_in_reverse(world: plait.Group, count: int) -> None:
    tags = range(count)
    if world.rank == 0:
        calls = [world.send(np.ones(2), 1, tag, wait=False) for tag in tags]
    else:
        calls = [world.recv(np.ones(2), 0, tag, wait=False) for tag in reversed(tags)]
    for call in calls:
        call.wait()


def receive_late_in_reverse(world: plait.Group, count: int) -> None:
    for tag in range(count * (world.rank == 0)):
        world.send(np.ones(2), 1, tag, wait=False)
    world.barrier()
    for tag in reversed(range(count * world.rank)):
        world.recv(np.ones(2), None, tag)


def cancel_receives(world: plait.Group, count: int) -> None:
    for call in [world.recv(np.ones(2), 0, tag, wait=False) for tag in range(count * world.rank)]:
        call.cancel()


def cancel_collectives(world: plait.Group, count: int) -> None:
    group = world.split(0)
    assert group is not None
    calls = [group.barrier(wait=False) for _ in range(count * world.rank)]
    for call in calls[count // 2 :: count] + calls[:1]:
        call.cancel()
    for call in calls:
        with contextlib.suppress(plait.CancelledError):
            call.wait()
    world.barrier()  # Rank 0 must not leave the group sooner.


def keys_in_reverse(world: plait.Group, count: int) -> None:
    keys = range(count) if world.rank == 0 else reversed(range(count))
    for call in [world.barrier(key=str(key), wait=False) for key in keys]:
        call.wait()


def allocate_among_holes(world: plait.Group, count: int) -> None:
    arrays = [plait.empty(1000, "float32") for _ in range(count * world.rank)]
    del arrays[::2]
    arrays += [plait.empty(3000, "float32") for _ in range(len(arrays))]


KINDS: dict[str, Callable[[plait.Group, int], None]] = {
    "receives in reverse tag order": receive_in_reverse,
    "the same, after the sends and from any rank": receive_late_in_reverse,
    "cancelling receives": cancel_receives,
    "cancelling queued collectives": cancel_collectives,
    "keys in reverse order": keys_in_reverse,
    "`plait.empty` among holes": allocate_among_holes,
}


def main() -> None:
    with plait.init() as world:
        seconds = []
        for work in KINDS.values():
            for count in COUNTS:
                world.barrier()
                start = time.process_time()
                work(world, count)
                seconds.append(time.process_time() - start)
        figures = world.broadcast(np.array(seconds), 1)
        if world.rank == 0:
            print(json.dumps({"seconds": figures.tolist()}))


if __name__ == "__main__":
    main()
