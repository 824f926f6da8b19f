"""torch.distributed.rpc's side of remote_work.py.

Where the release still has TorchScript, the remote functions use it, and so run without the GIL.
TensorPipe picks its quickest transport.
"""

import multiprocessing
import os
import socket
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed import rpc

from remote_work import CHAIN, LARGE, Works

warnings.simplefilter("ignore")
script: Callable[[Callable[..., Any]], Any] = getattr(torch.jit, "script", lambda plain: plain)


@script
def increment(x: rpc.RRef[torch.Tensor]) -> torch.Tensor:
    return x.local_value() + 1.0  # type: ignore[no-any-return]


@script
def last_of(x: torch.Tensor) -> torch.Tensor:
    return x[-1].clone()


@script
def last_of_copy(x: rpc.RRef[torch.Tensor]) -> torch.Tensor:
    return x.to_here()[-1].clone()


@script
def same(x: torch.Tensor) -> torch.Tensor:
    return x


def join(rank: int, port: int) -> None:
    torch.set_num_threads(1)
    options = rpc.TensorPipeRpcBackendOptions(
        num_worker_threads=4,
        init_method=f"tcp://127.0.0.1:{port}",
    )
    rpc.init_rpc(str(rank), rank=rank, world_size=3, rpc_backend_options=options)


def serve(rank: int, port: int) -> None:
    join(rank, port)
    rpc.shutdown()


def chain(x: Any) -> Any:
    for _ in range(CHAIN):
        x = rpc.remote("1", increment, (x,))
    return x.to_here()


def torch_chain() -> Works:
    return eager(large=False)


def eager(large: bool = True) -> Works:
    os.environ["TP_SOCKET_IFNAME"] = os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    for rank in (1, 2):
        multiprocessing.get_context("spawn").Process(
            target=serve, args=(rank, port), daemon=True
        ).start()
    join(0, port)
    zero = rpc.remote("1", same, (torch.zeros(()),))
    yield "an op and its value", lambda: rpc.rpc_sync("1", increment, (zero,)), 1, 1
    yield "an op of a chain", lambda: chain(zero), CHAIN, CHAIN
    if large:
        array = torch.ones(LARGE)
        there = rpc.remote("1", same, (array,))
        yield "upload", lambda: rpc.rpc_sync("1", last_of, (array,)), 1, 1
        yield "fetch", lambda: there.to_here()[-1], 1, 1
        yield "copy", lambda: rpc.rpc_sync("2", last_of_copy, (there,)), 1, 1
    rpc.shutdown()
