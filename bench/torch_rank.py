"""One rank of the comparison through torch.distributed. It prints as `plait bench --json` does.

usage: torch_rank.py BACKEND COLLECTIVE SECONDS BYTES...
"""

import json
import sys
import time
from collections.abc import Callable

import torch
import torch.distributed as dist


def largest(value: float) -> float:
    tensor = torch.tensor(value, dtype=torch.float64)
    dist.all_reduce(tensor, dist.ReduceOp.MAX)
    return tensor.item()


def time_calls(call: Callable[[], object], count: int) -> list[float]:
    times = []
    dist.barrier()
    for _ in range(count):
        start = time.perf_counter_ns()
        call()
        times.append((time.perf_counter_ns() - start) / 1000)
    return sorted(times)


def measure(collective: str, size: int, seconds: float) -> dict[str, object]:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    x = torch.empty(size // 4)
    pattern = torch.arange(len(x), dtype=torch.int32).remainder_(251).float()

    def call() -> None:
        dist.all_reduce(x)

    def check() -> None:
        torch.add(pattern, rank, out=x)
        call()
        if not torch.equal(x, pattern * ranks + sum(range(ranks))):
            raise SystemExit(f"{collective} of {size} bytes gave a wrong result")

    check()
    x.zero_()  # Repeated sums of anything else would overflow.
    times = time_calls(call, 3)
    for span, least in ((seconds / 5, 2), (seconds, 10)):
        times = time_calls(call, max(least, int(span * 1e6 / largest(times[len(times) // 2]))))
    check()
    median, p99 = (largest(times[len(times) * percent // 100]) for percent in (50, 99))
    return {
        "collective": collective,
        "bytes": size,
        "ranks": ranks,
        "median_us": median,
        "p99_us": p99,
    }


def main() -> None:
    backend, collective, seconds, *sizes = sys.argv[1:]
    dist.init_process_group(backend)
    for size in sizes:
        row = measure(collective, int(size), float(seconds))
        if dist.get_rank() == 0:
            print(json.dumps(row), flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
