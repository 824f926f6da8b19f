"""Carrying on with the ranks of a process group that remain."""

import os
import socket
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from plait._errors import ArgumentError
from plait.torch._backend import backend_of, handing_out

c10d: Any = distributed_c10d


def shrink(
    group: dist.ProcessGroup | None = None, timeout: timedelta | None = None
) -> dist.ProcessGroup:
    """Destroys `group`, and returns a new one of the ranks that remain, in their old order.

    All of them must call it. It needs no store, but a majority of the ranks not known to have
    exited. For the default group, the new one becomes the default, `dist.get_rank()` counts from 0
    again, and all other groups are destroyed. Wrap models anew afterwards.
    """
    world = group is None or group is dist.group.WORLD
    group = dist.group.WORLD if group is None else group
    old = backend_of(group)
    if old is None:
        raise ArgumentError(f"expected a process group whose backend is Plait, but got {group!r}")
    assert group is not None
    name, ranks = dist.get_backend(group), dist.get_process_group_ranks(group)
    store = c10d._get_default_store()
    new = old.carry_on(timeout, world)
    remain = set(new.global_ranks)
    ranks = [rank for rank, first in zip(ranks, old.global_ranks, strict=True) if first in remain]

    c10d._abort_process_group(None if world else group)
    with handing_out(new):
        if world:
            store = dist.PrefixStore("shrunk", store if 0 in ranks else _rehosted(store, new))
            dist.init_process_group(
                name,
                store=store,
                rank=new.rank(),
                world_size=new.size(),
                timeout=new.options._timeout,
            )
            shrunk = dist.group.WORLD
        else:
            shrunk = _subgroup(ranks, name, new.options._timeout)
    assert shrunk is not None
    return shrunk


def _subgroup(ranks: list[int], name: str, timeout: timedelta) -> Any:
    order: dict[str, Any] = {} if ranks == sorted(ranks) else {"sort_ranks": False}
    count = c10d._world.group_count
    try:
        return dist.new_group(ranks, timeout, name, use_local_synchronization=True, **order)
    finally:
        # Groups are named by this count, which must stay equal to that of the ranks outside.
        c10d._world.group_count = count


def _rehosted(store: dist.Store, backend: Any) -> dist.Store:
    """A store for later groups, in place of one that has gone with rank 0."""
    base: Any = store._underlying_non_prefix_store if isinstance(store, dist.PrefixStore) else store
    if not isinstance(base, dist.TCPStore) or os.getenv("TORCHELASTIC_USE_AGENT_STORE") == "True":
        return store
    patience = timedelta(seconds=10)
    address = torch.zeros(300, dtype=torch.uint8)
    try:
        if backend.rank() == 0:
            local = base.host == "localhost" or base.host.startswith("127.")
            listener = socket.create_server(("127.0.0.1" if local else "", 0))
            host, port = "127.0.0.1" if local else socket.gethostname(), listener.getsockname()[1]
            new = dist.TCPStore(
                host, port, None, True, patience, False, master_listen_fd=listener.detach()
            )
            text = f"{host}:{port}".encode()
            address[: len(text)] = torch.tensor(list(text))
        backend.broadcast(address, 0).wait()
        if backend.rank() != 0:
            host, digits = bytes(address.tolist()).rstrip(b"\0").decode().split(":")
            new = dist.TCPStore(host, int(digits), None, False, patience)
    except RuntimeError:
        return store  # Another rank has gone, which the group's first call will say.
    new.set_timeout(base.timeout)
    return new
