"""The changes to PyTorch's Python code that wait until a program asks for Plait."""

import functools
import os
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d
from torch.distributed._shard.sharded_tensor.api import ShardedTensor

from plait.torch._buckets import mapping_buckets
from plait_autoload.process_group import is_plait, replaces_gloo

c10d: Any = distributed_c10d


def apply() -> None:
    _wrap()
    if hasattr(c10d, "_FR_SELF_RECORDING_BACKENDS"):
        _record_flights_only_if_asked(["plait", "gloo"] if replaces_gloo() else ["plait"])


@functools.cache
def _wrap() -> None:
    _give_each_backend_its_own_type()
    _pass_for_a_backend_of_cpus()
    _gather_shards_where_there_is_a_device()
    _number_the_calls()
    _keep_power_sgd_in_order()
    _map_the_buckets()
    if hasattr(c10d, "_create_shrunk_process_group"):
        _serve_both_devices_after_shrinking()


def _backends(group: Any) -> list[Any]:
    return [group._get_backend(device) for device in group._device_types]


def _only_plait(group: Any) -> bool:
    return bool(backends := _backends(group)) and all(map(is_plait, backends))


def _give_each_backend_its_own_type() -> None:
    """A group keeps one backend for each type, and casts those of GLOO and NCCL, unchecked."""
    group_class: Any = dist.ProcessGroup
    types = group_class.BackendType
    register, set_default = group_class._register_backend, group_class._set_default_backend
    name_of = group_class._get_backend_name

    def _register_backend(self: Any, device: Any, backend_type: Any, backend: Any = None) -> None:
        if is_plait(backend):
            if name_of(self) == backend_type.name.lower():
                set_default(self, types.CUSTOM)
            backend_type = types.CUSTOM
        register(self, device, backend_type, backend)
        if backend is None or not any(map(is_plait, [backend, *_backends(self)])):
            return
        # Nothing in PyTorch goes by these two.
        for spare in (types.MPI, types.UCC):
            if self._get_backend(device) is not backend:
                register(self, device, spare, backend)

    def _set_default_backend(self: Any, backend_type: Any) -> None:
        cast = backend_type in (types.GLOO, types.NCCL) and _only_plait(self)
        set_default(self, types.CUSTOM if cast else backend_type)

    group_class._register_backend = _register_backend
    group_class._set_default_backend = _set_default_backend


def _pass_for_a_backend_of_cpus() -> None:
    """By this name alone, a ShardedTensor without a shard here is on the CPU and not on a GPU."""
    group_class: Any = dist.ProcessGroup
    original = group_class._get_backend_name

    def _get_backend_name(self: Any) -> str:
        return "gloo" if _only_plait(self) else str(original(self))

    group_class._get_backend_name = _get_backend_name


def _number_the_calls() -> None:
    """The groups of older releases ask only the backends that they know."""

    def passed_on(name: str) -> Callable[[Any], Any]:
        original = getattr(dist.ProcessGroup, name)
        return lambda self: (
            getattr(_backends(self)[0], name)() if _only_plait(self) else original(self)
        )

    if torch.__version__ < "2.14":
        for name in ("_get_sequence_number_for_group", "_set_sequence_number_for_group"):
            setattr(dist.ProcessGroup, name, passed_on(name))


def _gather_shards_where_there_is_a_device() -> None:
    """ShardedTensor takes the GPU if the backend can serve one, be there one or not."""
    tensor_class: Any = ShardedTensor
    original = tensor_class._get_preferred_device

    def _get_preferred_device(self: Any) -> Any:
        if _only_plait(self._process_group or dist.group.WORLD) and not torch.cuda.is_available():
            return torch.device("cpu")
        return original(self)

    tensor_class._get_preferred_device = _get_preferred_device


def _serve_both_devices_after_shrinking() -> None:
    """`shrink_group` registers the new backend for only one."""
    original: Callable[..., Any] = c10d._create_shrunk_process_group

    @functools.wraps(original)
    def create(*arguments: Any, **options: Any) -> Any:
        group = original(*arguments, **options)
        if _only_plait(group):
            backend, custom = _backends(group)[0], dist.ProcessGroup.BackendType.CUSTOM
            for device in ("cpu", "cuda"):
                group._register_backend(torch.device(device), custom, backend)
            group._set_default_backend(custom)
        return group

    c10d._create_shrunk_process_group = create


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
        if not any(map(is_plait, _backends(group))):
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
        if not _only_plait(self.process_group):
            return original(self, *arguments, **options)
        with mapping_buckets(self):
            return original(self, *arguments, **options)

    model_class._ddp_init_helper = make_reducer


def _record_flights_only_if_asked(names: list[str]) -> None:
    """The flight recorder doubles the time of a small call, to find what Plait's errors say."""
    if not any(name.startswith(("TORCH_FR_", "TORCH_NCCL_TRACE_")) for name in os.environ):
        c10d._FR_SELF_RECORDING_BACKENDS.update(names)
