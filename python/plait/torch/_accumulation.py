"""Adding a micro-batch's gradients straight into `.grad`.

Autograd would make each gradient, as large as its weight, and then add it. For a small micro-batch
that takes a tenth of the step. So the op that would make it is left out of the backward pass, and
is issued later in a form that adds. That changes the last bits, so only `pipelined_backward`
asks for it: its sums differ from a whole batch's anyway.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from plait.torch import _device
from plait.torch._encoding import Slots
from plait.torch._recorder import Step, View

_aten = torch.ops.aten


Deferred = list[Callable[[], object]]


def backward(loss: Tensor) -> Deferred:
    """`loss.backward()`, but for the additions that it returns."""
    before = getattr(_device.this_thread, "deferred", None)
    deferred: Deferred = []
    _device.this_thread.deferred = deferred  # The pass runs on this thread.
    try:
        loss.backward()
    finally:
        _device.this_thread.deferred = before
    return deferred


def defer(add: Callable[..., object], *arguments: Tensor) -> None:
    _device.this_thread.deferred.append(functools.partial(torch.no_grad()(add), *arguments))


def totals(weights: Sequence[Tensor]) -> dict[int, Tensor]:
    """Each `.grad` to which the running backward pass would add, with no hook to see it."""
    # The second is false under `autograd.grad`, and under `backward(inputs=...)`.
    asked = getattr(_device.this_thread, "deferred", None) is not None
    if not (asked and torch.autograd._is_checkpoint_valid()):
        return {}
    return {
        n: weight.grad
        for n, weight in enumerate(weights)
        if weight.is_leaf
        and weight.requires_grad
        and weight.grad is not None
        and (weight.grad.layout, weight.grad.dtype) == (torch.strided, weight.dtype)
        and not (weight._backward_hooks or weight._post_accumulate_grad_hooks)
    }


class Addition(NamedTuple):
    add: Callable[[Tensor, Tensor, Tensor], object]  # Takes the total and the operands.
    operands: list[View]


def _add_product(total: Tensor, a: Tensor, b: Tensor) -> None:
    total.addmm_(a, b)


def _add_transposed_product(total: Tensor, a: Tensor, b: Tensor) -> None:
    total.addmm_(b.T, a.T)


def _add_rows(total: Tensor, rows: Tensor, ids: Tensor) -> None:
    total.index_add_(0, ids.reshape(-1), rows.reshape(ids.numel(), total.shape[1]))


def _now(size: Any) -> int:
    return size if isinstance(size, int) else int(size.node.hint)


def addition(step: Step, gradient: View, slots: Slots) -> Addition | None:
    """How to add the gradient that this step makes without making it, if that saves memory."""
    if step.op not in (_aten.mm.default, _aten.embedding_dense_backward.default):
        return None
    operands, made = step.arguments[:2], step.returns[0].layout
    held = sum(_now(it.value.nbytes) for it in operands)
    if held > _now(gradient.value.nbytes):
        return None
    wanted = slots.layout(gradient.layout)
    if step.op is _aten.mm.default:
        transposed = made._replace(sizes=made.sizes[::-1], strides=made.strides[::-1])
        for layout, add in ((made, _add_product), (transposed, _add_transposed_product)):
            if slots.layout(layout) == wanted:
                return Addition(add, operands)
        return None
    padding, scaled = step.arguments[3:]
    # On a GPU, `index_add_` would add in another order in each run.
    if padding != -1 or scaled or _device.is_gpu(step.device) or slots.layout(made) != wanted:
        return None
    return Addition(_add_rows, operands)
