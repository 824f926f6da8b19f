"""An optimizer for parameters on several workers."""

import threading
from collections.abc import Callable, Iterable
from typing import Any

import torch

from plait.torch.rpc import autograd
from plait.torch.rpc._futures import wait_for_all
from plait.torch.rpc._rref import RRef
from plait.torch.rpc._state import thread
from plait.torch.rpc.api import rpc_async

__all__ = ["DistributedOptimizer"]

_stepping = threading.Lock()  # The optimizers of several trainers may share parameters.


class _LocalOptimizer:
    def __init__(
        self, make: Callable[..., Any], rrefs: list[RRef[Any]], args: Any, kwargs: Any
    ) -> None:
        self._parameters = [rref.local_value() for rref in rrefs]
        self.optim = make(self._parameters, *args, **kwargs)

    def step(self, context_id: int) -> None:
        gradients = autograd.get_gradients(context_id)
        with _stepping:
            own = [parameter.grad for parameter in self._parameters]
            try:
                for parameter in self._parameters:
                    parameter.grad = gradients.get(parameter)
                self.optim.step()
            finally:
                for parameter, gradient in zip(self._parameters, own, strict=True):
                    parameter.grad = gradient


def _new_local_optimizer(*args: Any) -> RRef[_LocalOptimizer]:
    return RRef(_LocalOptimizer(*args))


class DistributedOptimizer:
    """Makes one `optimizer_class(parameters, *args, **kwargs)` on each owner of a parameter.

    A worker runs one step at a time. It does not keep other trainers' forward and backward passes
    from running meanwhile.
    """

    def __init__(
        self,
        optimizer_class: Callable[..., Any],
        params_rref: Iterable[RRef[Any]],
        *args: Any,
        **kwargs: Any,
    ) -> None:
        if optimizer_class is torch.optim.SGD and not args:
            kwargs.setdefault("lr", 0.01)  # As in PyTorch's class of this name.
        by_owner: dict[Any, list[RRef[Any]]] = {}
        for rref in params_rref:
            if not isinstance(rref, RRef):
                raise TypeError(f"params_rref must hold RRefs, but has a {type(rref).__name__}")
            by_owner.setdefault(rref.owner(), []).append(rref)
        self.remote_optimizers = wait_for_all(
            [
                rpc_async(owner, _new_local_optimizer, (optimizer_class, rrefs, args, kwargs))
                for owner, rrefs in by_owner.items()
            ]
        )

    def step(self, context_id: int) -> None:
        """Applies the gradients of that context, and waits until all workers have."""
        # An owner that the forward pass has not reached learns of the context by this call.
        outer, thread.context = thread.context, autograd._retrieve_context(context_id)
        try:
            steps = [it.rpc_async().step(context_id) for it in self.remote_optimizers]
        finally:
            thread.context = outer
        wait_for_all(steps)
