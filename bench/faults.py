"""One rank of the timing of faults. The first survivor prints the slowest rank's milliseconds.

Rank 0 gets Ctrl-C in a wait. Amid all-reduces of 1 MiB it then aborts the group, and then dies. The
next rank 0 dies too, in a call for which the last rank is late.
"""

import contextlib
import json
import os
import signal
import threading
import time
from collections.abc import Callable

import numpy as np

import plait


def suffer(
    world: plait.Group, fault: Callable[[], object], late: bool = False
) -> tuple[plait.Group, list[float]]:
    """Returns the shrunk group, and the times from the fault to the error and from then to it."""
    x = np.zeros(1 << 18, "float32")
    moment = float(world.broadcast(np.array(time.monotonic() + 0.5)))
    if world.rank == 0:
        threading.Timer(moment - time.monotonic(), fault).start()
    if late and world.rank == world.size - 1:
        time.sleep(1)
        noticed = moment
    else:
        with contextlib.suppress(plait.Error):
            while True:
                world.all_reduce(x)
        noticed = time.monotonic()
    world = world.shrink()
    noticed, shrunk = world.all_reduce(np.array([noticed, time.monotonic()]), "max")
    return world, [1000 * (noticed - moment), 1000 * (shrunk - noticed)]


def interrupt_a_wait(world: plait.Group) -> float:
    """Only rank 0 makes the call, so that nothing but the signal can end it."""
    # Just after one of the looks for signals, which are 50 ms apart.
    moment = float(world.broadcast(np.array(time.monotonic() + 0.515)))
    late = np.zeros(())
    if world.rank == 0:
        threading.Timer(moment - time.monotonic(), os.kill, (os.getpid(), signal.SIGINT)).start()
        try:
            world.barrier(key="alone")
        except KeyboardInterrupt:
            late += time.monotonic() - moment
    return 1000 * float(world.broadcast(late))


def die() -> None:
    os.kill(os.getpid(), signal.SIGKILL)


def main() -> None:
    signal.signal(signal.SIGINT, signal.default_int_handler)
    world = plait.init()
    interrupted = interrupt_a_wait(world)
    world, (aborted, _) = suffer(world, world.abort)
    world, (killed, shrunk) = suffer(world, die)
    world, (killed_waiting, _) = suffer(world, die, late=True)
    if world.rank == 0:
        print(json.dumps([interrupted, aborted, killed, shrunk, killed_waiting]))


if __name__ == "__main__":
    main()
