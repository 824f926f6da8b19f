"""calls_work.py through torch.distributed.rpc, which is Plait's under PLAIT_AS_RPC=1.

The arguments are the size of the pool, and optionally TensorPipe's transport and channel.
"""

import functools
import os
import sys
import warnings
from typing import Any

import torch
from torch.distributed import autograd, rpc

from calls_work import BATCH, BURST, GRADIENT, NAMES, WIDTH
from remote_work import LARGE, measure


def add(a: int, b: int) -> int:
    return a + b


def last_of(tensor: torch.Tensor) -> float:
    return float(tensor[-1])


@functools.cache
def layer() -> Any:
    made = torch.nn.Linear(WIDTH, WIDTH)
    torch.nn.init.ones_(made.weight)
    return made


def forward(x: torch.Tensor) -> Any:
    return layer()(x)


def burst() -> Any:
    futures = [rpc.rpc_async("1", add, (number, 1)) for number in range(BURST)]
    return sum(torch.futures.wait_all(futures))


def step(x: torch.Tensor) -> Any:
    with autograd.context() as context:
        loss = rpc.rpc_sync("1", forward, (forward(x),)).sum()
        autograd.backward(context, [loss])
        return autograd.get_gradients(context)[layer().weight].sum()


def main() -> None:
    warnings.simplefilter("ignore", FutureWarning)
    threads, *route = sys.argv[1:]
    options = rpc.TensorPipeRpcBackendOptions(
        num_worker_threads=int(threads), _transports=route[:1] or None, _channels=route[1:] or None
    )
    rank = int(os.environ["RANK"])
    rpc.init_rpc(str(rank), rank=rank, world_size=2, rpc_backend_options=options)
    if rank == 0:
        large, x = torch.ones(LARGE), torch.ones(BATCH, WIDTH)
        measure(NAMES[0], lambda: rpc.rpc_sync("1", add, (1, 2)), 3, 1)
        measure(NAMES[1], burst, BURST * (BURST + 1) // 2, BURST)
        measure(NAMES[2], lambda: rpc.rpc_sync("1", last_of, (large,)), 1, 1)
        measure(NAMES[3], lambda: step(x), GRADIENT, 1)
    rpc.shutdown()


if __name__ == "__main__":
    main()
