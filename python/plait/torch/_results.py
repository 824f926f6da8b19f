"""Results of a capture from which it computes others, like logits beside a loss.

To autograd a call is one node, so such a result gets only the gradient that comes from outside. The
gradients of weights and arguments are whole. Code that would see the partial one is refused.
"""

import weakref
from collections import OrderedDict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from plait._errors import TraceError

Edge = tuple[Any, int]  # A node of autograd's, and one of its results.
Feeds = Mapping[int, frozenset[int]]  # For some results, those that are computed from each.


def _edge(x: Any) -> Edge:
    return x.grad_fn if isinstance(x, Tensor) else x.node, x.output_nr


def _behind(edges: Iterable[Edge]) -> set[Edge]:
    """All that their gradients flow through next."""
    pending = [node for node, _ in edges if node is not None]
    seen, found = set(pending), set[Edge]()
    while pending:
        for edge in pending.pop().next_functions:
            found.add(edge)
            if edge[0] is not None and edge[0] not in seen:
                seen.add(edge[0])
                pending.append(edge[0])
    return found


def feeds_of(results: Mapping[int, Tensor]) -> Feeds:
    edges = {n: _edge(x) for n, x in results.items() if x.grad_fn is not None}
    wanted = set(edges.values())
    sources = {n: _behind([edge]) & wanted for n, edge in edges.items()} if len(edges) > 1 else {}
    fed = {n: frozenset(m for m in sources if edge in sources[m]) for n, edge in edges.items()}
    return {n: others for n, others in fed.items() if others}


class Inner:
    """Those results of one call."""

    def __init__(self, name: str, feeds: Feeds, made: Sequence[Tensor]) -> None:
        self._name, self.feeds = name, feeds
        self._tensors = {n: weakref.ref(made[n]) for n in feeds}
        self.hooks: dict[int, Any] = {}  # They outlive their tensor.

    def refuse(self, n: int, use: str, reached: Iterable[int]) -> None:
        """`reached` are the results that get a gradient."""
        if not self.feeds.get(n, frozenset()).isdisjoint(reached):
            raise TraceError(
                f"{use} would miss a part of the gradient of a result of {self._name}, which "
                "computes another result from it inside one partitioned call. Remote tensors give "
                "all of it: call the module that was given to plait.torch.function"
            )

    def check(self, node: object, given: Sequence[Tensor | None]) -> None:
        reached = [n for n, x in enumerate(given) if x is not None]
        for n, reference in self._tensors.items():
            if self.hooks.get(n):
                self.refuse(n, "register_hook", reached)
            if (x := reference()) is not None and x.retains_grad and x.grad_fn is node:
                self.refuse(n, "retain_grad", reached)


def note_hooks(node: Any, x: Tensor) -> None:
    """It stands in for the method of a node that a tensor calls with its first hook."""
    hooks: Any = x._backward_hooks
    if node.inner is not None:
        node.inner.hooks[x.output_nr] = hooks

    def run(gradient: Tensor | None) -> Tensor | None:
        # Autograd also calls the hooks of a node's results that get no gradient.
        for hook in () if gradient is None else list(hooks.values()):
            if (changed := hook(gradient)) is not None:
                gradient = changed
        return gradient

    x._backward_hooks = OrderedDict({0: run})
    try:
        torch._C._FunctionBase._register_hook_dict(node, x)
    finally:
        x._backward_hooks = hooks


def check_inputs(roots: Sequence[Any], inputs: Sequence[Any]) -> None:
    """For a backward pass that is asked for the gradients of `inputs`. It may not run the node."""
    flow = None
    for node, n in map(_edge, inputs):
        inner = getattr(node, "inner", None)
        if isinstance(inner, Inner) and n in inner.feeds:
            if flow is None:
                flow = set(map(_edge, roots))
                flow |= _behind(flow)
            reached = (m for m in inner.feeds[n] if (node, m) in flow)
            inner.refuse(n, "autograd.grad or backward(inputs=)", reached)
