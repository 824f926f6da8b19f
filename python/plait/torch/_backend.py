"""Makes the backend object of one process group."""

import contextlib
import functools
import signal
import socket
import threading
import time
from collections.abc import Iterator, Sequence
from datetime import timedelta
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist

from plait._exit import on_exit
from plait._torch_build import BACKEND, installed, path_of
from plait.torch import _patches
from plait.torch._adapter import load_adapter
from plait_autoload.process_group import is_plait, unwrapped

_LONGEST_COMPILING = 15 * 60  # Seconds, after which a compiler is taken to hang.
_ready_made: list[Any] = []


@functools.cache
def adapter() -> ModuleType:
    loaded = load_adapter()
    # The library's threads must have ended before the interpreter does.
    on_exit(loaded.close_all)
    return loaded


def prepare_adapter(store: dist.Store) -> None:
    """While it has to be compiled, the ranks that wait in `store` are told, and go on waiting."""
    if adapter.cache_info().currsize or path_of(BACKEND, installed()).exists():
        return
    done = threading.Event()

    def tell() -> None:
        news = f"host {socket.gethostname()} is compiling Plait's adapter for PyTorch"
        end = time.monotonic() + _LONGEST_COMPILING
        with contextlib.suppress(RuntimeError):  # Joining will report the store's failure.
            while not done.wait(0.2) and time.monotonic() < end:
                store.set("plait/preparing", f"{news}\n{time.time_ns()}")

    teller = threading.Thread(target=tell, daemon=True)
    teller.start()
    try:
        adapter()
    finally:
        done.set()
        teller.join()


def backend_of(group: Any) -> Any:
    """The group's backend for the CPU if that is Plait, and else None."""
    cpu = torch.device("cpu")
    if not isinstance(group, dist.ProcessGroup) or cpu not in group._device_types:
        return None
    backend = unwrapped(group._get_backend(cpu))
    return backend if is_plait(backend) else None


@contextlib.contextmanager
def handing_out(backend: Any) -> Iterator[None]:
    """The next process group gets `backend`, and so needs no store."""
    _ready_made.append(backend)
    try:
        yield
    finally:
        _ready_made.clear()


def ready_made() -> Any:
    return _ready_made.pop() if _ready_made else None


def prepare_backend() -> None:
    _patches.apply()
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        adapter().watch_for_interrupts()


def start(
    backend: Any,
    store: dist.Store,
    rank: int,
    size: int,
    timeout: timedelta,
    name: str | None,
    alias: str,
    join: bool,
    ranks: Sequence[int],
) -> None:
    """Initialises a new object of the adapter's class. One that is built by hand has no `name`.

    `ranks` are those of the default group, if the new one is known to be a part of that.
    """
    prepare_backend()
    world = None
    if name is None or not dist.is_initialized():
        name, global_rank = "by hand" if name is None else "world", rank
    elif world := backend_of(dist.group.WORLD):
        global_rank = world.global_rank
    else:
        global_rank = dist.get_rank()
    adapter().Backend.__init__(backend, store, rank, size, timeout, name, alias, global_rank)
    if join and world and world.keeps_its_ranks and len(ranks) == size:
        backend.join_within(world, list(ranks))
    elif join:
        backend.join()


def create_backend(options: Any) -> Any:
    if backend := ready_made():
        return backend
    prepare_adapter(options.store)
    backend = adapter().Backend.__new__(adapter().Backend)
    given = (options.store, options.group_rank, options.group_size, options.timeout)
    join = not getattr(options, "enable_reconfigure", False)
    start(backend, *given, options.group_id, "plait", join, options.global_ranks_in_group)
    return backend
