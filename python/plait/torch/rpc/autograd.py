"""Autograd across calls, with the names of torch.distributed.autograd."""

import numbers
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from plait._errors import ArgumentError
from plait.torch.rpc import _backward
from plait.torch.rpc._state import current_agent, thread

__all__ = ["backward", "context", "get_gradients", "is_available"]


def is_available() -> bool:
    return True


class context:
    """`with context() as id:` records this thread's calls, and keeps the gradients to its end."""

    def __enter__(self) -> int:
        if thread.context is not None and not thread.context.released:
            raise ArgumentError("Already have an autograd context id for this thread")
        self.autograd_context = thread.context = current_agent().contexts.create()
        return int(self.autograd_context.id)

    def __exit__(self, *_: object) -> None:
        thread.context = None
        self.autograd_context.agent.contexts.release(self.autograd_context.id)
        del self.autograd_context


def backward(context_id: int, roots: Sequence[Tensor], retain_graph: bool = False) -> None:
    """Adds the gradients of the scalars in `roots` to the context, on all workers.

    It leaves `.grad` alone.
    """
    if not isinstance(context_id, numbers.Integral) or not isinstance(roots, list | tuple):
        raise TypeError(
            "incompatible function arguments: backward takes a context's id and a list of tensors"
        )
    found = _retrieve_context(context_id)
    if not roots:
        raise ArgumentError("No tensors provided for gradient computation")
    for root in roots:
        if not isinstance(root, Tensor):
            raise TypeError(f"incompatible function arguments: a root is a {type(root).__name__}")
        if not root.requires_grad:
            raise ArgumentError("requires_grad not set on a root")
        if root.numel() != 1:
            raise ArgumentError(
                f"a root of shape {[*root.shape]} is not a scalar, all roots need to be scalar"
            )
        if root.grad_fn is None:
            raise ArgumentError("a root is a leaf, and so does not have a valid gradient function")
    if not torch.autograd._profiler_enabled():
        return _backward.backward(found, roots, retain_graph)
    with torch.profiler.record_function("torch::distributed::autograd::backward"):
        return _backward.backward(found, roots, retain_graph)


def get_gradients(context_id: int) -> dict[Tensor, Tensor]:
    """The gradient of each leaf on this worker that has one in the context."""
    return dict(_retrieve_context(context_id).gradients)


def _retrieve_context(context_id: int) -> Any:
    return current_agent().contexts[context_id]


def _current_context() -> Any:
    if thread.context is None:
        raise ArgumentError("this thread is in no autograd context")
    return thread.context


def _get_debug_info() -> dict[str, int]:
    contexts = current_agent().contexts
    return {
        "num_current_backward_passes": contexts.passes(),
        "num_autograd_contexts": len(contexts),
    }
