"""Opening PyTorch's TCPStore.

PyTorch's own way waits for the ranks, deaf to Ctrl-C, and only counts who is missing.
"""

import contextlib
import math
import socket
import struct
import sys
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from plait._errors import DeadlineError

PATIENCE = timedelta(seconds=10)


@contextlib.contextmanager
def opening_stores(on_open: Callable[[str, int], None] | None = None) -> Iterator[None]:
    """Inside it, PyTorch's rendezvous opens a TCPStore in Plait's way."""
    rendezvous: Any = sys.modules["torch.distributed.rendezvous"]

    def open_store(host_name: str, port: int, **options: Any) -> dist.Store:
        if on_open is not None:
            on_open(host_name, port)
        return _open(host_name, port, **options)

    plain, rendezvous.TCPStore = rendezvous.TCPStore, open_store
    try:
        yield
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
            patience = min(max(deadline - time.monotonic(), 0.1), PATIENCE.total_seconds())
            with socket.create_connection((host, port), patience) as probe:
                # On one host, a connection to a free port can come out of that very port.
                if probe.getsockname() != probe.getpeername():
                    return
                probe.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        except OSError:
            if time.monotonic() >= deadline:
                raise
        time.sleep(pause := min(2 * pause, 0.25))
