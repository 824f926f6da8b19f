"""PyTorch's store: opening it at start-up, and replacing it if it has gone with rank 0."""

import contextlib
import math
import os
import socket
import struct
import sys
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from plait._errors import DeadlineError, Error
from plait.torch import _patches

_PATIENCE = timedelta(seconds=10)
_lost = False  # It outlasts a shrink in which another death spoilt the replacing.
_visited: set[tuple[str, int]] = set()


def initialize(init_process_group: Callable[[], None]) -> None:
    """Runs that with Plait's way to open the store.

    PyTorch's own waits for the ranks, deaf to Ctrl-C, and only counts who is missing.
    """
    _patches.apply()
    rendezvous: Any = sys.modules["torch.distributed.rendezvous"]
    world: Any = dist.distributed_c10d._world
    plain, count = rendezvous.TCPStore, world.group_count
    returning = False

    def open_store(host_name: str, port: int, **options: Any) -> dist.Store:
        nonlocal returning
        returning = (host_name, port) in _visited
        _visited.add((host_name, port))
        return _open(host_name, port, **options)

    def attempt() -> None:
        try:
            init_process_group()
        except BaseException:
            world.group_count = count  # It names the group, and so its keys in the store.
            raise

    rendezvous.TCPStore = open_store
    try:
        attempt()
    except Error as error:
        # A rank that is quick to come back finds the store that rank 0 is about to close.
        if not returning or type(error) is not Error or error.ranks != [0]:
            raise
        attempt()
    finally:
        rendezvous.TCPStore = plain


def _open(
    host_name: str, port: int, *, is_master: bool, timeout: timedelta, **options: Any
) -> dist.Store:
    """A TCPStore that does not wait for the other ranks, and heeds Ctrl-C until it is served."""
    options |= {"is_master": is_master, "timeout": timeout, "wait_for_workers": False}
    if is_master:
        return dist.TCPStore(host_name, port, **options)
    try:
        _await_listener(host_name, port, timeout.total_seconds() or math.inf)
        return dist.TCPStore(host_name, port, **options)
    except (OSError, dist.DistNetworkError) as error:
        what = "rank 0, or the launcher, did not open the store"
        raise DeadlineError(
            f"{what} at {host_name}:{port} before the deadline: {error}", [0]
        ) from None


def _await_listener(host: str, port: int, seconds: float) -> None:
    deadline = time.monotonic() + seconds
    pause = 0.005
    while True:
        try:
            patience = min(max(deadline - time.monotonic(), 0.1), _PATIENCE.total_seconds())
            with socket.create_connection((host, port), patience) as probe:
                # On one host, a connection to a free port can come out of that very port.
                if probe.getsockname() != probe.getpeername():
                    return
                probe.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        except OSError:
            if time.monotonic() >= deadline:
                raise
        time.sleep(pause := min(2 * pause, 0.25))


def living_store(store: dist.Store, backend: Any, keeper_gone: bool) -> dist.Store:
    """A collective. If it fails, so has the group, whose next shrink tries again."""
    global _lost
    base = getattr(store, "_underlying_non_prefix_store", store)
    if not isinstance(base, dist.TCPStore) or os.getenv("TORCHELASTIC_USE_AGENT_STORE") == "True":
        return store
    _lost |= keeper_gone
    with contextlib.suppress(RuntimeError):
        backend.allreduce(lost_anywhere := torch.tensor(_lost)).wait()
        if lost_anywhere:
            _lost = True
            store = _replace(base, backend)
            _lost = False
    return store


def _listen(host: str) -> socket.socket:
    ports = os.getenv("PLAIT_PORTS", "").strip().split("-")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    for port in range(int(ports[0] or 0), int(ports[-1] or 0) + 1):
        with contextlib.suppress(OSError):
            return socket.create_server((host, port), family=family)
    raise OSError("no port is free")


def _replace(old: Any, backend: Any) -> dist.Store:
    new = None
    address = torch.zeros(300, dtype=torch.uint8)
    if backend.rank() == 0:
        with contextlib.suppress(OSError, RuntimeError):
            listener = _listen(host := backend.host)
            port = listener.getsockname()[1]
            new = dist.TCPStore(
                host, port, None, True, _PATIENCE, False, master_listen_fd=listener.detach()
            )
            text = f"{host}:{port}".encode()
            address[: len(text)] = torch.tensor(list(text))
    backend.broadcast(address, 0).wait()
    if not address.any():
        raise RuntimeError("rank 0 could not open a store")
    if new is None:
        host, digits = bytes(address.tolist()).rstrip(b"\0").decode().rsplit(":", 1)
        new = dist.TCPStore(host, int(digits), None, False, _PATIENCE)
    new.set_timeout(old.timeout)
    return new
