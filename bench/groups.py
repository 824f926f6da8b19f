"""One rank of the measurement of many process groups. Rank 0 prints the figures."""

import json
import resource
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

GROUPS = {"plait": 1000, "gloo": 50}  # Gloo runs out of descriptors.
LARGE = 32 << 20  # Elements of float32: 128 MiB.


def in_use() -> list[int]:
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    counts = [len(list(Path("/proc/self", name).iterdir())) for name in ("fd", "task")]
    return [*counts, pages * resource.getpagesize() >> 10]


def small_call(group: Any = None) -> float:
    x = torch.ones(2)
    began = time.perf_counter()
    dist.all_reduce(x, group=group)
    seconds = time.perf_counter() - began
    if x[0] != dist.get_world_size():
        raise SystemExit("a wrong sum")
    return seconds


def beside_a_large_call() -> list[float]:
    """The time of a small call that begins a millisecond after a large one, and of that one."""
    x = torch.zeros(LARGE)
    other: Any = dist.new_group()
    times = []
    for _ in range(21):
        dist.barrier()
        began = time.perf_counter()
        large: Any = dist.all_reduce(x, group=other, async_op=True)
        time.sleep(0.001)
        small = small_call()
        large.wait()
        times.append((small, time.perf_counter() - began))
    return [1e6 * statistics.median(column) for column in zip(*times, strict=True)]


def main() -> None:
    dist.init_process_group(backend := sys.argv[1])
    beside = beside_a_large_call()
    count = GROUPS[backend]
    before, began = in_use(), time.perf_counter()
    for _ in range(count):
        small_call(dist.new_group())
    making = 1e6 * (time.perf_counter() - began) / count
    each = [(now - then) / count for now, then in zip(in_use(), before, strict=True)]
    if dist.get_rank() == 0:
        print(json.dumps({"figures": [*each, making, *beside]}))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
