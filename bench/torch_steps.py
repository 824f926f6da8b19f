"""One rank of the timing of training steps. Rank 0 prints one JSON object for each kind.

usage: torch_steps.py BACKEND [idle]

With `idle`, DDP fills and empties its buckets as ever, but nothing is moved.
"""

import contextlib
import json
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

LAYERS, WIDTH, BATCH, STEPS = 6, 2048, 32, 10


def make_network() -> nn.Sequential:
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)))


def report(
    name: str, model: nn.Module, context: Callable[[], Any] = contextlib.nullcontext
) -> None:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    x = torch.randn(BATCH, WIDTH, generator=torch.Generator().manual_seed(dist.get_rank()))
    times = []
    for _ in range(3 + STEPS):
        start = time.perf_counter()
        with context():
            optimizer.zero_grad()
            loss = model(x).square().mean()
            loss.backward()
            optimizer.step()
        times.append(time.perf_counter() - start)
    dist.barrier()
    if dist.get_rank() == 0:
        median_us = 1e6 * statistics.median(times[-STEPS:])
        print(json.dumps({"step": name, "median_us": median_us, "loss": loss.item()}), flush=True)


def move_nothing(_: None, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    future: torch.futures.Future[torch.Tensor] = torch.futures.Future()
    future.set_result(bucket.buffer())
    return future


def main() -> None:
    backend, *idle = sys.argv[1:]
    dist.init_process_group(backend)
    parallel = nn.parallel.DistributedDataParallel(make_network())
    views = nn.parallel.DistributedDataParallel(make_network(), gradient_as_bucket_view=True)
    for model in (parallel, views) if idle else ():
        model.register_comm_hook(None, move_nothing)
    report("DDP", parallel)
    report("DDP, bucket views", views)
    if idle:
        return dist.destroy_process_group()
    report("DDP, `no_sync`", parallel, parallel.no_sync)
    sharded, mesh = make_network(), dist.init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*sharded, sharded):
        fully_shard(module, mesh=mesh)
    report("FSDP2", sharded)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
