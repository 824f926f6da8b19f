"""What Transformers and Accelerate need to know of modules on workers."""

import functools
import sys
from typing import Any

import torch
from torch import nn

from plait.torch import _device


class _DeviceMap:
    """`hf_device_map`, by which they know a model that must stay where it is.

    A module has it for as long as it has weights on workers. Accelerate heeds only a map with
    several entries, so the whole has one too.
    """

    def __get__(self, module: nn.Module | None, kind: object = None) -> dict[str, torch.device]:
        weights = () if module is None else module.named_parameters()
        devices = {name: weight.device for name, weight in weights if _device.is_remote(weight)}
        if not devices:
            raise AttributeError("hf_device_map")
        adapt()  # Whoever asks has been imported by now.
        return {"": next(iter(devices.values())), **devices}


def _patch(owner: Any, name: str, after: Any) -> None:
    original = getattr(owner, name, None)
    if original is not None and not hasattr(original, "_plait_patched"):
        patched: Any = functools.wraps(original)(lambda *a, **k: after(original(*a, **k)))
        patched._plait_patched = True
        setattr(owner, name, patched)


def adapt() -> None:
    # On train() and eval() it picks kernels by a model's device, and refuses a new kind.
    kernels = sys.modules.get("transformers.integrations.hub_kernels")
    _patch(kernels, "get_device_type", lambda kind: kind.replace(_device.NAME, "cpu"))
    # It adds up the losses on its own device.
    trainer = getattr(sys.modules.get("transformers.trainer"), "Trainer", None)
    _patch(trainer, "training_step", lambda loss: loss.cpu() if _device.is_remote(loss) else loss)


def register() -> None:
    nn.Module.hf_device_map = _DeviceMap()  # type: ignore[assignment]
