"""One rank of the comparison through torch.distributed. It prints as `plait bench --json` does.

usage: torch_rank.py BACKEND COLLECTIVE[,...] SECONDS BYTES...
"""

import json
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.distributed as dist


@dataclass
class Workload:
    """A call whose inputs are all `pattern + rank`, and what each part of its result adds."""

    call: Callable[[], object]
    source: torch.Tensor
    result: torch.Tensor
    scale: int
    offsets: list[int]


def workload(collective: str, count: int) -> Workload:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    root, everybody = rank == 0, list(range(ranks))
    spreads = collective in ("reduce_scatter", "all_to_all") or (collective == "scatter" and root)
    joins = collective in ("all_gather", "all_to_all") or (collective == "gather" and root)
    x = torch.empty(count * (ranks if spreads else 1))
    y = torch.empty(count * (ranks if joins else 1))
    inputs, outputs = (list(z.view(-1, count)) if root else None for z in (x, y))

    def shift() -> None:
        sent = dist.isend(x, (rank + 1) % ranks)
        dist.recv(y, (rank - 1) % ranks)
        assert sent is not None
        sent.wait()

    total, own = (ranks, [sum(everybody)]), (1, [rank])
    choices: dict[str, Workload] = {
        "all_reduce": Workload(lambda: dist.all_reduce(x), x, x, *total),
        "broadcast": Workload(lambda: dist.broadcast(x, 0), x, x, 1, [0]),
        "all_gather": Workload(lambda: dist.all_gather_single(y, x), x, y, 1, everybody),
        # Gloo leaves partial sums in the other ranks' tensors.
        "reduce": Workload(lambda: dist.reduce(x, 0), x, x, *(total if root else (1, []))),
        "reduce_scatter": Workload(lambda: dist.reduce_scatter_single(y, x), x, y, *total),
        "gather": Workload(lambda: dist.gather(x, outputs), x, y, 1, everybody if root else []),
        "scatter": Workload(lambda: dist.scatter(y, inputs), x, y, 1, [0]),
        "all_to_all": Workload(lambda: dist.all_to_all_single(y, x), x, y, 1, everybody),
        "send_recv": Workload(shift, x, y, 1, [(rank - 1) % ranks]),
        "barrier": Workload(dist.barrier, x, x, *own),
    }
    return choices[collective]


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


def measure(collective: str, pattern: torch.Tensor, seconds: float) -> dict[str, object]:
    count = len(pattern)
    work = workload(collective, count)
    for part in work.source.view(-1, count):
        torch.add(pattern, dist.get_rank(), out=part)
    work.call()
    for part, offset in zip(work.result.view(-1, count), work.offsets, strict=False):
        if part.sub_(pattern, alpha=work.scale).aminmax() != (offset, offset):
            raise SystemExit(f"{collective} of {pattern.nbytes} bytes gave a wrong result")

    work.source.zero_()  # Repeated sums of anything else would overflow.
    times = time_calls(work.call, 1)
    for span, least in ((seconds / 5, 0), (seconds, 3)):
        calls = max(least, int(span * 1e6 / largest(times[len(times) // 2])))
        times = time_calls(work.call, calls) or times
    median, p99 = (largest(times[len(times) * percent // 100]) for percent in (50, 99))
    return {
        "collective": collective,
        "bytes": pattern.nbytes,
        "ranks": dist.get_world_size(),
        "median_us": median,
        "p99_us": p99,
    }


def main() -> None:
    backend, collectives, seconds, *sizes = sys.argv[1:]
    counts = [int(size) // 4 for size in sizes]
    pattern = torch.arange(251.0).repeat(max(counts) // 251 + 1)
    dist.init_process_group(backend)
    for collective in collectives.split(","):
        for count in counts[:1] if collective == "barrier" else counts:
            row = measure(collective, pattern[:count], float(seconds))
            if dist.get_rank() == 0:
                print(json.dumps(row), flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
