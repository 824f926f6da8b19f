"""Carrying on with the ranks of a process group that remain."""

from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d

from plait._errors import ArgumentError
from plait.torch._backend import backend_of, handing_out
from plait.torch._store import living_store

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
    store, device = c10d._get_default_store(), group.bound_device_id
    new = old.carry_on(timeout, world)
    remain = set(new.global_ranks)
    ranks = [rank for rank, first in zip(ranks, old.global_ranks, strict=True) if first in remain]

    c10d._abort_process_group(None if world else group)
    with handing_out(new):
        if world:
            store = dist.PrefixStore("shrunk", living_store(store, new, keeper_gone=0 not in ranks))
            new.use_store(store)
            dist.init_process_group(
                name,
                store=store,
                rank=new.rank(),
                world_size=new.size(),
                timeout=new.options._timeout,
                device_id=device,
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
