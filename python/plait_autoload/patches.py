"""The changes to PyTorch's Python code that cannot wait until a program asks for Plait.

The others are in plait/torch/_patches.py.
"""

import functools
import inspect
import os
from collections.abc import Callable
from typing import Any, cast

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from plait_autoload import process_group, setting

c10d: Any = distributed_c10d


def apply() -> None:
    if setting.as_gloo():
        _replace_gloo()
    release = tuple(int(number) for number in torch.__version__.split(".")[:2])
    if release < (2, 9):
        return  # The backend says so when it is asked for.
    if not hasattr(c10d, "_get_default_backend_type_for_backend_config"):
        _give_groups_a_default_backend()
    if release < (2, 16):
        _allow_monitored_barrier()
    _let_plait_open_the_store()


def _give_groups_a_default_backend() -> None:
    """Once any plug-in is registered, "cpu:gloo" and "cpu:plait" are left without one."""
    original: Callable[..., Any] = c10d._new_process_group_helper

    @functools.wraps(original)
    def helper(*arguments: Any, **options: Any) -> Any:
        group, store = original(*arguments, **options)
        if isinstance(group, dist.ProcessGroup) and group.name() == "undefined":
            on_cpu = c10d.BackendConfig(dist.get_backend(group)).device_backend_map.get("cpu")
            if on_cpu in ("gloo", "plait"):
                group._set_default_backend(c10d.Backend.backend_type_map[on_cpu])
        return group, store

    c10d._new_process_group_helper = helper


def _let_plait_open_the_store() -> None:
    """That comes before the backend is made, and so before Plait would hear of it."""
    original: Callable[..., Any] = c10d.init_process_group

    @functools.wraps(original)
    def init_process_group(backend: Any = None, *arguments: Any, **options: Any) -> Any:
        asked = {part.split(":")[-1] for part in str(backend or "gloo").lower().split(",")}
        if setting.as_gloo():  # The program may have set it after its imports.
            _replace_gloo()
        if "plait" not in asked and not ("gloo" in asked and process_group.replaces_gloo()):
            return original(backend, *arguments, **options)
        from plait.torch._members import rejoin
        from plait.torch._store import initialize

        if os.getenv("PLAIT_JOIN") and not dist.is_initialized():
            given = inspect.signature(original).bind(backend, *arguments, **options).arguments
            timeout = given.get("timeout") or dist.constants.default_pg_timeout
            alias = "plait" if "plait" in asked else "gloo"
            if rejoin(backend or "gloo", alias, timeout, given.get("device_id")):
                return None
        return initialize(lambda: original(backend, *arguments, **options))

    c10d.init_process_group = dist.init_process_group = init_process_group


def _allow_monitored_barrier() -> None:
    """It is refused to every backend but the one named "gloo"."""
    original: Callable[..., Any] = c10d.monitored_barrier

    @functools.wraps(original)
    def monitored_barrier(
        group: Any = None, timeout: Any = None, wait_all_ranks: bool = False
    ) -> Any:
        used = group or dist.group.WORLD
        if not isinstance(used, dist.ProcessGroup) or "plait" not in dist.get_backend(used):
            return original(group, timeout, wait_all_ranks)
        if isinstance(timeout, float):
            timeout = c10d.timedelta(seconds=timeout)
        limit = c10d._get_default_timeout("plait") if timeout is None else timeout
        return cast(Any, used).monitored_barrier(limit, wait_all_ranks=wait_all_ranks)

    c10d.monitored_barrier = dist.monitored_barrier = monitored_barrier


@functools.cache
def _replace_gloo() -> None:
    """Registering the name "gloo" is ignored in some releases, but all call this class."""
    original: Callable[..., Any] = c10d._new_process_group_helper
    signature = inspect.signature(original)

    @functools.wraps(original)
    def helper(*arguments: Any, **options: Any) -> Any:
        given = signature.bind(*arguments, **options).arguments
        process_group.making.group = (given["group_name"], given["global_ranks_in_group"])
        try:
            return original(*arguments, **options)
        finally:
            del process_group.making.group

    c10d._new_process_group_helper = helper
    modules: list[Any] = [c10d, dist, torch._C._distributed_c10d]
    for module in modules:
        module.ProcessGroupGloo = process_group.ProcessGroupGloo
