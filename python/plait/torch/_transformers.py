"""What Transformers and Accelerate need to know of modules on workers."""

import functools
import sys
from collections.abc import Callable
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


def _patch(owner: Any, name: str, around: Callable[..., Any]) -> None:
    """`around` gets the original, and then the arguments."""
    original = getattr(owner, name, None)
    if original is not None and not hasattr(original, "_plait_patched"):
        patched: Any = functools.wraps(original)(lambda *a, **k: around(original, *a, **k))
        patched._plait_patched = True
        setattr(owner, name, patched)


def _as_cpu(original: Any, *arguments: Any, **options: Any) -> Any:
    """On train() and eval() it picks kernels by a model's device, and refuses a new kind."""
    return original(*arguments, **options).replace(_device.NAME, "cpu")


def _with_local_loss(original: Any, *arguments: Any, **options: Any) -> Any:
    """Trainer adds up the losses on its own device."""
    loss = original(*arguments, **options)
    return loss.cpu() if _device.is_remote(loss) else loss


def _without_moving(original: Any, trainer: Any, *arguments: Any, **options: Any) -> Any:
    """To evaluate in a half type, Trainer casts a model and moves it in one call."""
    model, casts = trainer.model, trainer.args.fp16_full_eval or trainer.args.bf16_full_eval
    if not casts or not any(map(_device.is_remote, model.parameters())):
        return original(trainer, *arguments, **options)
    vars(model)["to"] = lambda *, dtype, device: type(model).to(model, dtype=dtype)
    try:
        return original(trainer, *arguments, **options)
    finally:
        del vars(model)["to"]


def _without_absent_map(original: Any, module: nn.Module) -> list[str]:
    """`torch.compile` reads every attribute that a module lists."""
    return [it for it in original(module) if it != "hf_device_map" or hasattr(module, it)]


def adapt() -> None:
    _patch(sys.modules.get("transformers.integrations.hub_kernels"), "get_device_type", _as_cpu)
    trainer = getattr(sys.modules.get("transformers.trainer"), "Trainer", None)
    _patch(trainer, "training_step", _with_local_loss)
    _patch(trainer, "evaluation_loop", _without_moving)


def register() -> None:
    nn.Module.hf_device_map = _DeviceMap()  # type: ignore[attr-defined]
    _patch(nn.Module, "__dir__", _without_absent_map)
