"""PyTorch's device "plait", whose indices stand for the devices of workers."""

import contextlib
import ctypes
import functools
import logging
import os
import sys
import threading
from collections.abc import Callable
from typing import Any

import torch

from plait import _core
from plait._cluster import Cluster

NAME = "plait"

# `_opening` sets these two.
compiled: Any = None
places: dict[int, tuple[Cluster, str]] = {}


def native() -> Any:
    """The compiled part, for code that runs only once there is a remote device."""
    assert compiled is not None
    return compiled


def is_remote(tensor: torch.Tensor) -> bool:
    return tensor.device.type == NAME


def is_faking() -> bool:
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def device_of(tensor: torch.Tensor) -> str | None:
    """The full name of the worker's device that a tensor is on, or None for a local one."""
    return native().name_of(tensor) if is_remote(tensor) else None


def is_gpu(device: torch.device) -> bool:
    return "/device:GPU:" in places[device.index][1]


@functools.cache
def _openmp_pause() -> Callable[[int], object]:
    return getattr(ctypes.CDLL(None), "omp_pause_resource_all", int)


def yield_cores(device: torch.device) -> None:
    """This process's threads spin for milliseconds after an op, on cores that its workers need."""
    threads = torch.get_num_threads()
    local = threads > 1 and places[device.index][0]._on_this_host
    if local and 2 * threads > len(os.sched_getaffinity(0)):
        _openmp_pause()(1)  # A soft pause: they start again when they are needed.


def count() -> int:
    return max(places, default=-1) + 1


def open_clusters() -> set[Cluster]:
    return {cluster for cluster, _ in list(places.values()) if not cluster.closed}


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
