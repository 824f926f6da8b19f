"""One rank of the measurement of memory and of idle time. Rank 0 prints the figures."""

import json
import time
from pathlib import Path

import numpy as np

import plait

IDLE_SECONDS = 5


def mebibytes(field: str) -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024


def main() -> None:
    x = np.ones(128 << 20, "float32")  # 512 MiB.
    before = mebibytes("VmRSS")
    with plait.init() as world:
        for algorithm in ("auto", "ring"):
            for count in (2, 1 << 10, 1 << 14, 1 << 18, 1 << 22, len(x)):
                for _ in range(3):
                    world.all_reduce(x[:count], "mean", algorithm=algorithm)
            world.all_reduce(x[::2], "mean", algorithm=algorithm)
        grown = mebibytes("VmHWM") - before

        # Half the ranks do nothing, and the others wait for them in a call.
        start = time.process_time()
        if world.rank % 2 == 0:
            time.sleep(IDLE_SECONDS)
        world.barrier()
        idle = 100 * (time.process_time() - start) / IDLE_SECONDS

        figures = world.all_gather(np.array([[grown, idle]]))
        if world.rank == 0:
            print(json.dumps({"mebibytes": figures[:, 0].max(), "percent": figures[:, 1].sum()}))


if __name__ == "__main__":
    main()
