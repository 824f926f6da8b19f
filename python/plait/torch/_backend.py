"""Makes the backend object of one process group."""

import contextlib
import functools
import os
import signal
from collections.abc import Iterator, Sequence
from datetime import timedelta
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist

from plait._exit import on_exit
from plait.torch._adapter import load_adapter

_ready_made: list[Any] = []


@functools.cache
def _adapter() -> ModuleType:
    adapter = load_adapter()
    # The library's threads must have ended before the interpreter does.
    on_exit(adapter.close_all)
    return adapter


def backend_of(group: Any) -> Any:
    """The group's backend for the CPU if that is Plait, and else None."""
    cpu = torch.device("cpu")
    if not isinstance(group, dist.ProcessGroup) or cpu not in group._device_types:
        return None
    backend = group._get_backend(cpu)
    backend = getattr(backend, "wrapped_pg", backend)  # Under TORCH_DISTRIBUTED_DEBUG=DETAIL.
    return backend if isinstance(backend, _adapter().Backend) else None


@contextlib.contextmanager
def handing_out(backend: Any) -> Iterator[None]:
    """The next process group gets `backend`, and so needs no store."""
    _ready_made.append(backend)
    try:
        yield
    finally:
        _ready_made.clear()


def create_backend(
    store: dist.Store,
    rank: int,
    size: int,
    timeout: timedelta,
    name: str,
    alias: str = "plait",
    join: bool = True,
    ranks: Sequence[int] = (),
) -> Any:
    """`ranks` are those of the default group, if the new one is known to be a part of that."""
    adapter = _adapter()  # Before the deadline of joining starts.
    if _ready_made:
        return _ready_made.pop()
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        adapter.watch_for_interrupts()
    world = None
    if not dist.is_initialized():
        name, global_rank = "world", rank
    elif world := backend_of(dist.group.WORLD):
        global_rank = world.global_rank
    else:
        global_rank = dist.get_rank()
    backend = adapter.make(store, rank, size, timeout, name, alias, global_rank)
    if join and world and world.keeps_its_ranks and len(ranks) == size:
        backend.join_within(world, list(ranks))
    elif join:
        # A launcher's store outlives a restart.
        backend.join(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"))
    return backend
