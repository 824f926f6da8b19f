"""Keeps an optimizer from stepping on gradients that have failed, which would spoil the weights."""

from typing import Any

from torch import Tensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from plait.torch import _device


def _check(optimizer: Optimizer) -> None:
    found: list[Tensor] = []
    for group in optimizer.param_groups:
        for weight in group["params"]:
            if _device.is_remote(weight) and (gradient := weight.grad) is not None:
                found.append(gradient._values() if gradient.is_sparse else gradient)
    if found:
        _device.native().check(found)


def _before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
    if not callable(closure):
        return _check(optimizer)

    def checked(*given: Any, **options: Any) -> Any:
        loss = closure(*given, **options)
        _check(optimizer)
        return loss

    if "closure" in kwargs:
        return args, {**kwargs, "closure": checked}
    return (args[0], checked, *args[2:]), kwargs


def register() -> None:
    register_optimizer_step_pre_hook(_before_step)
