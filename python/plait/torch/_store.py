"""PyTorch's store: opening it at start-up, and replacing it if it has gone or a rank lacks it."""

import contextlib
import os
import socket
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from plait._errors import Error
from plait.torch import _patches
from plait.torch._tcp_store import PATIENCE, opening_stores

_lost = False  # It outlasts a shrink in which another death spoilt the replacing.
_grown = False  # From then on, the ranks may have begun with different kinds of store.
_visited: set[tuple[str, int]] = set()


def initialize(init_process_group: Callable[[], None]) -> None:
    """Runs that with Plait's way to open the store."""
    _patches.apply()
    world: Any = dist.distributed_c10d._world
    count = world.group_count
    returning = False

    def on_open(host_name: str, port: int) -> None:
        nonlocal returning
        returning = (host_name, port) in _visited
        _visited.add((host_name, port))

    def attempt() -> None:
        try:
            with opening_stores(on_open):
                init_process_group()
        except BaseException:
            world.group_count = count  # It names the group, and so its keys in the store.
            raise

    try:
        attempt()
    except Error as error:
        # A rank that is quick to come back finds the store that rank 0 is about to close.
        if not returning or type(error) is not Error or error.ranks != [0]:
            raise
        attempt()


def living_store(store: dist.Store | None, backend: Any, keeper_gone: bool) -> dist.Store:
    """A collective. If it fails, so has the group, whose next shrink tries again."""
    global _lost, _grown
    if store is None:
        store = dist.HashStore()
    base = getattr(store, "_underlying_non_prefix_store", store)
    _grown |= bool(backend.newcomers)
    kept_by_a_rank = (
        isinstance(base, dist.TCPStore) and os.getenv("TORCHELASTIC_USE_AGENT_STORE") != "True"
    )
    if not kept_by_a_rank and not _grown:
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
                host, port, None, True, PATIENCE, False, master_listen_fd=listener.detach()
            )
            text = f"{host}:{port}".encode()
            address[: len(text)] = torch.tensor(list(text))
    backend.broadcast(address, 0).wait()
    if not address.any():
        raise RuntimeError("rank 0 could not open a store")
    if new is None:
        host, digits = bytes(address.tolist()).rstrip(b"\0").decode().rsplit(":", 1)
        try:  # PyTorch would go on trying to reach a rank that has just died.
            socket.create_connection((host, int(digits)), PATIENCE.total_seconds()).close()
        except OSError as error:
            raise RuntimeError("cannot reach the store of rank 0") from error
        new = dist.TCPStore(host, int(digits), None, False, PATIENCE)
    new.set_timeout(old.timeout)
    return new
