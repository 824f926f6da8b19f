"""Every change that Plait makes to PyTorch's Python code, each for the releases that need it."""

import functools
import inspect
import os
import sys
import threading
from collections.abc import Callable
from typing import Any, cast

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

c10d: Any = distributed_c10d

_YES = ("1", "true", "yes", "on")
_NO = ("", "0", "false", "no", "off")


def apply() -> None:
    release = tuple(int(number) for number in torch.__version__.split(".")[:2])
    if release < (2, 13):
        return  # The backend says so when it is asked for.
    if not hasattr(c10d, "_get_default_backend_type_for_backend_config"):
        _after_making_a_group(_give_a_default_backend)
    if release < (2, 16):
        _allow_monitored_barrier()
    names = ["plait"]
    if _as_gloo() not in _NO:
        _replace_gloo()
        _after_making_a_group(_hide_the_stand_in_from_casts)
        names.append("gloo")
    _let_plait_wait_for_the_ranks(names)
    _keep_power_sgd_in_order()
    _map_the_buckets()
    if hasattr(c10d, "_create_shrunk_process_group"):
        _hide_shrunk_groups_from_casts()
    if hasattr(c10d, "_FR_SELF_RECORDING_BACKENDS"):
        _record_flights_only_if_asked(names)


def _as_gloo() -> str:
    return os.environ.get("PLAIT_AS_GLOO", "").strip().lower()


def _is_plait(backend: object) -> bool:
    return type(backend).__module__ == "plait_torch_adapter"


def _after_making_a_group(amend: Callable[[Any], None]) -> None:
    original: Callable[..., Any] = c10d._new_process_group_helper

    @functools.wraps(original)
    def helper(*arguments: Any, **options: Any) -> Any:
        group, store = original(*arguments, **options)
        if isinstance(group, dist.ProcessGroup):
            amend(group)
        return group, store

    c10d._new_process_group_helper = helper


def _give_a_default_backend(group: Any) -> None:
    """Once any plug-in is registered, "cpu:gloo" and "cpu:plait" are left without one."""
    if group._get_backend_name() == "undefined":
        on_cpu = c10d.BackendConfig(dist.get_backend(group)).device_backend_map.get("cpu")
        if on_cpu in ("gloo", "plait"):
            group._set_default_backend(c10d.Backend.backend_type_map[on_cpu])


def _hide_the_stand_in_from_casts(group: Any) -> None:
    """PyTorch's C++ casts a default backend of the type GLOO to Gloo's class, unchecked."""
    if group._get_backend_name() == "gloo":
        custom = dist.ProcessGroup.BackendType.CUSTOM
        for device in group._device_types:
            if _is_plait(backend := group._get_backend(device)):
                group._register_backend(device, custom, backend)
                group._set_default_backend(custom)


def _hide_shrunk_groups_from_casts() -> None:
    """`shrink_group` registers a backend for one device, and with the type GLOO or NCCL."""
    original: Callable[..., Any] = c10d._create_shrunk_process_group

    @functools.wraps(original)
    def create(*arguments: Any, **options: Any) -> Any:
        group = original(*arguments, **options)
        backend = group._get_backend(group._device_types[0])
        if _is_plait(backend):
            custom = dist.ProcessGroup.BackendType.CUSTOM
            for device in ("cpu", "cuda"):
                group._register_backend(torch.device(device), custom, backend)
            group._set_default_backend(custom)
        return group

    c10d._create_shrunk_process_group = create


def _let_plait_wait_for_the_ranks(names: list[str]) -> None:
    """PyTorch's store waits for them itself, deaf to Ctrl-C, and only counts who is missing."""
    original: Callable[..., Any] = c10d.init_process_group
    rendezvous: Any = sys.modules["torch.distributed.rendezvous"]

    def make_store(*arguments: Any, **options: Any) -> Any:
        from plait.torch._store import open_store

        return open_store(*arguments, **options)

    @functools.wraps(original)
    def init_process_group(backend: Any = None, *arguments: Any, **options: Any) -> Any:
        asked = [part.split(":")[-1] for part in str(backend or "gloo").lower().split(",")]
        if not set(asked) & set(names):
            return original(backend, *arguments, **options)
        before, rendezvous.TCPStore = rendezvous.TCPStore, make_store
        try:
            return original(backend, *arguments, **options)
        finally:
            rendezvous.TCPStore = before

    c10d.init_process_group = dist.init_process_group = init_process_group


def _keep_power_sgd_in_order() -> None:
    """Its hook makes calls from callbacks, which would race with those of the next bucket."""
    model_class: Any = torch.nn.parallel.DistributedDataParallel
    original: Callable[..., None] = model_class.register_comm_hook

    @functools.wraps(original)
    def register_comm_hook(self: Any, state: Any, hook: Callable[..., Any]) -> None:
        power = sys.modules.get("torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook")
        if power is None or not isinstance(state, power.PowerSGDState) or not callable(hook):
            return original(self, state, hook)
        group: Any = state.process_group or dist.group.WORLD
        if not any(_is_plait(group._get_backend(device)) for device in group._device_types):
            return original(self, state, hook)

        @functools.wraps(hook)
        def to_the_end(*arguments: Any) -> Any:
            future = hook(*arguments)
            future.wait()
            return future

        return original(self, state, to_the_end)

    model_class.register_comm_hook = register_comm_hook


def _map_the_buckets() -> None:
    """DDP asks its backend for memory only under a variable that would change NCCL's too."""
    model_class: Any = torch.nn.parallel.DistributedDataParallel
    original: Callable[..., None] = model_class._ddp_init_helper

    @functools.wraps(original)
    def make_reducer(self: Any, *arguments: Any, **options: Any) -> None:
        group = self.process_group
        backends = [group._get_backend(device) for device in group._device_types]
        if not backends or not all(map(_is_plait, backends)):
            return original(self, *arguments, **options)
        from plait.torch._buckets import mapping_buckets

        with mapping_buckets(self):
            return original(self, *arguments, **options)

    model_class._ddp_init_helper = make_reducer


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


def _record_flights_only_if_asked(names: list[str]) -> None:
    """The flight recorder doubles the time of a small call, to find what Plait's errors say."""
    if not any(name.startswith(("TORCH_FR_", "TORCH_NCCL_TRACE_")) for name in os.environ):
        c10d._FR_SELF_RECORDING_BACKENDS.update(names)


def _replace_gloo() -> None:
    """Registering the name "gloo" is ignored in some releases, but all call this class."""
    gloo = c10d.ProcessGroupGloo
    original: Callable[..., Any] = c10d._new_process_group_helper
    signature = inspect.signature(original)
    # The class is told neither the group's name nor its ranks.
    making = threading.local()

    @functools.wraps(original)
    def helper(*arguments: Any, **options: Any) -> Any:
        given = signature.bind(*arguments, **options).arguments
        making.group = (given["group_name"], given["global_ranks_in_group"])
        try:
            return original(*arguments, **options)
        finally:
            del making.group

    class StandIn(type):
        announced = False

        def __instancecheck__(cls, backend: object) -> bool:
            return _is_plait(backend) or isinstance(backend, gloo)

        def __getattr__(cls, name: str) -> Any:
            return getattr(gloo, name)

        def __call__(cls, store: Any, rank: int, size: int, timeout: Any, **options: Any) -> Any:
            from plait import ArgumentError
            from plait.torch._backend import create_backend

            if _as_gloo() not in _YES + _NO:
                value = os.environ["PLAIT_AS_GLOO"]
                raise ArgumentError(f'PLAIT_AS_GLOO is "{value}", but must be one of: 0, 1')
            if not StandIn.announced and rank == 0 and not dist.is_initialized():
                print('plait: the backend "gloo" is Plait, since PLAIT_AS_GLOO=1', file=sys.stderr)
            StandIn.announced = True
            join = not options.get("enable_reconfigure", False)
            name, ranks = getattr(making, "group", ("subgroup", ()))
            return create_backend(store, rank, size, timeout, name, "gloo", join, ranks)

    c10d._new_process_group_helper = helper
    c10d.ProcessGroupGloo = StandIn("ProcessGroupGloo", (), {})
