"""Putting tensors and modules on workers."""

from collections.abc import Iterator
from typing import TypeVar

import torch
from torch import Tensor, nn

from plait._errors import ArgumentError
from plait.torch import _device, _names, _opening

_Movable = TypeVar("_Movable", Tensor, nn.Module)
_LARGEST_RECOVERED = 1 << 20  # Each write to a buffer that outlasts failures is a copy.


def own_weights(module: nn.Module) -> Iterator[Tensor]:
    """Its parameters and buffers, without those of its children."""
    for table in (module._parameters, module._buffers):
        yield from (weight for weight in table.values() if weight is not None)


def _moved(tensor: Tensor, device: torch.device) -> Tensor:
    native = _device.native()
    if tensor.is_meta or (_device.is_remote(tensor) and native.is_unloaded(tensor)):
        empty = torch.empty_like(tensor, device=device)
        native.mark_unloaded(empty)
        return empty
    moved: Tensor = native.copy_to(tensor.detach(), device)
    return moved


def move_weight(weight: Tensor, device: torch.device) -> None:
    """It stays the same object, so ties and optimisers hold."""
    native = _device.native()
    if nn.parameter.is_lazy(weight):
        raise ArgumentError("a lazy module has no weights yet: call it once before it is moved")
    if not native.is_at(weight, device):
        weight.data = _moved(weight, device)
        if weight.is_leaf and weight.grad is not None:
            weight.grad.data = _moved(weight.grad, device)
    native.anchor(weight)
    if not isinstance(weight, nn.Parameter) and weight.nbytes <= _LARGEST_RECOVERED:
        native.let_recover(weight)


def to(what: _Movable, device: str | torch.device) -> _Movable:
    """Puts a tensor or a module on a worker's device, like "/job:worker/task:0".

    Like `.to`, it copies a tensor, through which gradients flow back, and changes a module in
    place. The copy of a leaf that requires a gradient keeps its own `.grad` too. `.cpu()` brings
    either back.
    """
    if not isinstance(what, Tensor | nn.Module):
        raise ArgumentError(f"only a tensor or a module can be moved, not {type(what).__name__}")
    target = _opening.device(device)
    if isinstance(what, nn.Module):
        _names.remember(what)
        for module in what.modules():
            for weight in own_weights(module):
                move_weight(weight, target)
        return what
    if what.is_meta:
        return _moved(what, target).requires_grad_(what.requires_grad)
    if what.device == target and not _device.native().is_at(what, target):
        what = what.cpu()  # Its cluster has been closed, which this raises.
    moved = what.to(target)
    if what.is_leaf and moved.requires_grad:
        _device.native().anchor(moved)
        moved.retain_grad()
    return moved
