"""PyTorch's device "plait", whose indices stand for the devices of workers."""

import contextlib
import logging
import os
import sys
import threading
from collections.abc import Callable
from typing import Any

import torch

from plait import _core, _scope
from plait._cluster import Cluster, current_cluster
from plait._errors import ArgumentError, Error
from plait._handle import tensor
from plait.torch._adapter import load_remote

NAME = "plait"

_lock = threading.RLock()  # Guards the next two.
_native: Any = None
_places: dict[int, tuple[Cluster, str]] = {}


def native() -> Any:
    """The compiled part. PyTorch learns of the device when this is first called."""
    global _native
    with _lock:
        if _native is None:
            from plait.torch._integration import register

            if (other := torch._C._get_privateuse1_backend_name()) != "privateuseone":
                raise Error(f'PyTorch has room for one device from outside, and "{other}" has it')
            module = load_remote()
            register(module)
            _native = module
        return _native


def _complete(cluster: Cluster, name: object) -> str:
    wanted = _core.within(name, _scope.current.get().device)
    for known in cluster.devices:
        if _core.within(wanted, known) == known:
            return known
    if "/device:GPU" in wanted:
        with _scope.device(wanted):
            tensor(0).wait()  # Its error says why there is none.
    raise ArgumentError(f'there is no device "{wanted}", only {", ".join(cluster.devices)}')


def device(name: str | torch.device) -> torch.device:
    """PyTorch's device for one of the current cluster's, like "/job:worker/task:0".

    It serves wherever a device does, as in `torch.zeros(3, device=...)`.
    """
    if isinstance(name, torch.device):
        if name.type != NAME or name.index not in _places:
            raise ArgumentError(f"{name} is not the device of a worker")
        return name
    cluster = current_cluster()
    place = (cluster, _complete(cluster, name))
    module = native()
    with _lock:
        from plait.torch._integration import adapt_transformers

        adapt_transformers()
        index = next((index for index, known in _places.items() if known == place), None)
        if index is None:
            free = [
                n for n in range(module.most_devices) if n not in _places or _places[n][0].closed
            ]
            if not free:
                raise ArgumentError(
                    f"PyTorch can use at most {module.most_devices} devices at once"
                )
            position = cluster.devices.index(place[1])
            index = position if position in free else free[0]
            module.set_place(index, cluster._native.capsule(), place[1], cluster._in_process)
            _places[index] = place
    return torch.device(NAME, index)


def is_remote(tensor: torch.Tensor) -> bool:
    return tensor.device.type == NAME


def is_faking() -> bool:
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def device_of(tensor: torch.Tensor) -> str | None:
    """The full name of the worker's device that a tensor is on, or None for a local one."""
    return native().name_of(tensor) if is_remote(tensor) else None


def is_gpu(device: torch.device) -> bool:
    return "/device:GPU:" in _places[device.index][1]


def count() -> int:
    return max(_places, default=-1) + 1


def open_clusters() -> set[Cluster]:
    return {cluster for cluster, _ in list(_places.values()) if not cluster.closed}


def own_folders() -> list[str]:
    """Errors name the innermost line that is in neither of these."""
    return [os.path.dirname(file or "") + os.sep for file in (torch.__file__, _core.__file__)]


def user_level() -> int:
    """The `stacklevel` at which the caller's warning names that line."""
    own, frame, level = tuple(own_folders()), sys._getframe(1), 1
    while frame.f_back and frame.f_code.co_filename.startswith(own):
        frame, level = frame.f_back, level + 1
    return level


@contextlib.contextmanager
def quietly() -> Any:
    """Fake tensors log each error that they raise."""
    logger = logging.getLogger("torch._subclasses.fake_tensor")
    me = threading.get_ident()

    def others(record: logging.LogRecord) -> bool:
        return record.thread != me

    logger.addFilter(others)
    try:
        yield
    finally:
        logger.removeFilter(others)


this_thread = threading.local()


def rehearse(op: Callable[[], None]) -> None:
    """Runs an op on fake tensors. If that fails, the worker will say what is wrong, if anything."""
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.utils._python_dispatch import _disable_current_modes

    if not hasattr(this_thread, "mode"):
        this_thread.mode = FakeTensorMode(allow_fallback_kernels=False, allow_non_fake_inputs=True)
        this_thread.mode.cache_enabled = False
    with (
        quietly(),
        _disable_current_modes(),
        torch._C.DisableTorchFunction(),
        this_thread.mode,
        contextlib.suppress(Exception),
    ):
        op()
