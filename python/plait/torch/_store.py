"""A store for the groups that are made after a shrink, if the old one has gone with rank 0."""

import contextlib
import os
import socket
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

_PATIENCE = timedelta(seconds=10)
_lost = False  # It outlasts a shrink in which another death spoilt the replacing.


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
    ports = os.getenv("PLAIT_PORTS", "").split("-")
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
