"""Changing the members of a process group: going on without some, and admitting others."""

import importlib
from datetime import timedelta
from typing import Any, cast

import torch.distributed as dist
from torch.distributed import distributed_c10d

from plait._errors import ArgumentError
from plait.torch._backend import adapter, backend_of, handing_out, prepare_backend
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
    old = plait_backend(group)
    assert group is not None
    name, ranks = dist.get_backend(group), dist.get_process_group_ranks(group)
    new = old.carry_on(timeout, world)
    if world:
        return _replace_world(old, new)
    remain = set(new.global_ranks)
    ranks = [rank for rank, first in zip(ranks, old.global_ranks, strict=True) if first in remain]
    c10d._abort_process_group(group)
    with handing_out(new):
        return _subgroup(ranks, name, new.options._timeout)


def grow(timeout: timedelta | None = None) -> dist.ProcessGroup:
    """Admits whoever waits to join the default group, and returns that group.

    All ranks must call it, between steps. If nobody waits, the group is the same object as before.
    Otherwise this is `shrink`, and the newcomers come after the old ranks.
    """
    world = dist.group.WORLD
    new = (old := plait_backend(world)).grow(timeout)
    assert world is not None
    return world if new is None else _replace_world(old, new)


def newcomers() -> list[int]:
    """The ranks that the latest `grow` admitted. A newcomer begins with itself among them."""
    return list(plait_backend(dist.group.WORLD).newcomers)


def address() -> str:
    """Where this rank lets newcomers wait, for `join`."""
    return str(plait_backend(dist.group.WORLD).address())


def join(
    address: str | None = None, timeout: timedelta = dist.constants.default_pg_timeout
) -> dist.ProcessGroup:
    """Takes the place of `init_process_group`: waits until a running job admits this process.

    `address` is a member's, or several with commas between. The default is PLAIT_JOIN.
    """
    if dist.is_initialized():
        raise ArgumentError("there is a default process group already: destroy it before joining")
    return _become_world(_wait_at(address or "", "plait", timeout), "plait", None, None, True)


def rejoin(name: str, alias: str, timeout: timedelta, device: Any) -> bool:
    """Makes the default group by joining the job of PLAIT_JOIN, if that is under way."""
    if backend := _wait_at(None, alias, timeout):
        _become_world(backend, name, None, device, True)
    return backend is not None


def plait_backend(group: Any) -> Any:
    backend = backend_of(group)
    if backend is None:
        raise ArgumentError(f"expected a process group whose backend is Plait, but got {group!r}")
    return backend


def _wait_at(address: str | None, alias: str, timeout: timedelta) -> Any:
    # Optimizers and DDP import this, for a second or two, and by then the job would be waiting.
    importlib.import_module("torch._dynamo")
    prepare_backend()
    return adapter().join_job(address, alias, timeout)


def _replace_world(old: Any, new: Any) -> dist.ProcessGroup:
    world: Any = dist.group.WORLD
    name, store, device = dist.get_backend(), c10d._get_default_store(), world.bound_device_id
    c10d._abort_process_group(None)
    return _become_world(new, name, store, device, old.global_ranks[0] not in new.global_ranks)


def _become_world(
    backend: Any, name: str, store: dist.Store | None, device: Any, keeper_gone: bool
) -> dist.ProcessGroup:
    store = dist.PrefixStore("shrunk", living_store(store, backend, keeper_gone))
    backend.use_store(store)
    with handing_out(backend):
        dist.init_process_group(
            name,
            store=store,
            rank=backend.rank(),
            world_size=backend.size(),
            timeout=backend.options._timeout,
            device_id=device,
        )
    assert dist.group.WORLD is not None
    return dist.group.WORLD


def _subgroup(ranks: list[int], name: str, timeout: timedelta) -> dist.ProcessGroup:
    order: dict[str, Any] = {} if ranks == sorted(ranks) else {"sort_ranks": False}
    count = c10d._world.group_count
    try:
        new: Any = dist.new_group(ranks, timeout, name, use_local_synchronization=True, **order)
        return cast(dist.ProcessGroup, new)
    finally:
        # Groups are named by this count, which must stay equal to that of the ranks outside.
        c10d._world.group_count = count
