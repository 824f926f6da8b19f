"""Contexts of distributed autograd, and what the forward pass records in them.

A tensor that needs a gradient leaves a SendRpc node behind, and arrives behind a RecvRpc node. It
carries its ancestry: all the sends, on any worker, from which it was computed. So the worker that
starts a backward pass knows exactly which sends will get a gradient, without asking anybody.
"""

import functools
import itertools
import threading
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from plait._errors import ArgumentError
from plait.torch.rpc._agent import Agent
from plait.torch.rpc._pickling import attached_tensor
from plait.torch.rpc._state import current_agent, thread

# For each peer, a bit for each of its sends in the context.
Ancestry = dict[int, int]

_NO_ANCESTRY: Ancestry = {}
_hooking = threading.RLock()  # Contexts share their leaves.
_ANCHOR = torch.empty(0, requires_grad=True)  # So that a RecvRpc needs a gradient.
# Of the nodes that are ready, the engine runs the one with the highest number. A send has its own
# small number and all others are raised above this, so a send waits only when nothing else can run.
_ABOVE_SENDS = 1 << 48
_AccumulateGrad: Any = torch._C._functions.AccumulateGrad


def _running_pass() -> Any:
    if thread.backward is None:
        raise ArgumentError(
            "this graph has a tensor that came from another worker: use the backward of "
            "distributed autograd, with the id of the context in which it came"
        )
    return thread.backward


class SendRpc(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return torch.empty((), device="cpu")

    @staticmethod
    def backward(ctx: Any, *_: Any) -> Any:
        return _running_pass().await_gradient(ctx.number)


class RecvRpc(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Tensor, boxed: list[Tensor]) -> Tensor:
        ctx.set_materialize_grads(False)
        return boxed.pop()  # As an argument, it would come back as a view.

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        _running_pass().send_gradient(ctx.origin, gradients[0])
        return None, None


# Function.apply spends most of its time on what only functorch needs.
_send: Any = super(torch.autograd.Function, SendRpc).apply
_receive: Any = super(torch.autograd.Function, RecvRpc).apply
_RecvNode: Any = RecvRpc._backward_cls


def _capture(leaf: Tensor, gradients: tuple[Any]) -> Any:
    backward = thread.backward
    return None if backward is None else backward.capture(leaf, gradients)


class Context:
    """This worker's part of one."""

    def __init__(self, agent: Agent, number: int) -> None:
        self.agent = agent
        self.id = number
        self.inbox = f".context {number}"
        self.released = False
        self.peers: set[int] = set()  # To which it has gone from here, or that have subscribed.
        self.sends: list[Tensor] = []
        self.devices: list[torch.device] = []  # Of the tensors that were sent.
        self.gradients: dict[Tensor, Tensor] = {}
        self.early: dict[Any, Any] = {}  # Gradients that a send has yet to take.
        self.in_backward = threading.Lock()
        self._has_inbox = False
        self._unhooked: list[Any] = []
        self._lock = threading.RLock()
        self._ancestries: dict[Any, Ancestry] = {}

    def _context_id(self) -> int:
        return self.id

    def _known_worker_ids(self) -> set[int]:
        return {self.agent.workers[peer].info.id for peer in self.peers}

    def include(self, peer: int) -> "Context | None":
        self.peers.add(peer)
        return None if self.released else self

    def open_inbox(self) -> None:
        with self._lock:
            if not self._has_inbox and not self.released:
                self._has_inbox = True
                self.agent.native.open_inbox(self.inbox)

    def end(self) -> None:
        with self._lock:
            self.released = True
            if self._has_inbox:
                self.agent.native.close_inbox(self.inbox)

    def record_send(self, tensor: Tensor, data: Tensor | int) -> tuple[Any, ...]:
        """Gives the tensor's form for pickle. `data` is its values, or their index."""
        own = self.agent.peer
        with self._lock:
            sent = _send(tensor)
            node = sent.grad_fn
            ancestry = dict(self.ancestry_of([node.next_functions[0][0]]))
            node.number = number = len(self.sends)
            node._set_sequence_nr(number)
            self.open_inbox()
            self.sends.append(sent)
            self.devices.append(tensor.device)
        ancestry[own] = ancestry.get(own, 0) | 1 << number
        return _received, (data, self.id, (own, number), ancestry)

    def ancestry_of(self, roots: Iterable[Any]) -> Ancestry:
        """Also prepares each node for the backward pass. A node is visited once in a context."""
        known = self._ancestries
        with self._lock:
            stack = [(node, None) for node in roots]
            tops = [node for node, _ in stack]
            while stack:
                node, inputs = stack.pop()
                if inputs is not None:
                    known[node] = _union([known[it] for it in inputs])
                elif node not in known and (inputs := self._visit(node)) is not None:
                    stack.append((node, inputs))
                    stack += [(it, None) for it in inputs if it not in known]
            return _union([known[node] for node in tops])

    def hook_leaves(self) -> None:
        """Sends their gradients to the running pass. Best done while a message is under way."""
        with _hooking:
            while self._unhooked:
                node = self._unhooked.pop()
                if "plait" not in node.metadata:
                    node.register_prehook(functools.partial(_capture, node.variable))
                    node.metadata["plait"] = True

    def _visit(self, node: Any) -> Any:
        """Gives its inputs, or else enters its ancestry."""
        kind = type(node)
        if kind is _AccumulateGrad:
            self._unhooked.append(node)
            self._ancestries[node] = _NO_ANCESTRY
            return None
        if (number := node._sequence_nr()) < _ABOVE_SENDS:
            node._set_sequence_nr(_ABOVE_SENDS + number)
        if kind is _RecvNode:
            own = node.context_id == self.id
            self._ancestries[node] = node.ancestry if own else {STALE: 1}
            return None
        inputs = [it for it, _ in node.next_functions if it is not None]
        if kind.__name__ == "CheckpointFunctionBackward":
            self._ancestries[_REENTRANT_MARK] = {REENTRANT: 1}
            inputs.append(_REENTRANT_MARK)
        return inputs


# In an ancestry, these stand for what no backward pass can cross.
STALE, REENTRANT = -1, -2
_REENTRANT_MARK = object()


def _union(ancestries: list[Ancestry]) -> Ancestry:
    union = _NO_ANCESTRY
    for ancestry in ancestries:
        if not union:
            union = ancestry
        elif ancestry and ancestry is not union:
            union = union | {peer: union.get(peer, 0) | bits for peer, bits in ancestry.items()}
    return union


def _received(data: Any, context_id: int, origin: tuple[int, int], ancestry: Ancestry) -> Any:
    if not torch.is_grad_enabled():
        with torch.enable_grad():
            return _received(data, context_id, origin, ancestry)
    tensor = _receive(_ANCHOR, [attached_tensor(data) if type(data) is int else data])
    if (node := tensor.grad_fn) is not None:  # Inference mode makes none.
        node.context_id, node.origin, node.ancestry = context_id, origin, ancestry
    return tensor


class Contexts:
    """The creator of a context tells the others of its end.

    It knows those that it has called. One that hears of the context otherwise subscribes, and so
    does one whose request may have been overtaken by that very news.
    """

    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._open: dict[int, Context] = {}
        self._latest_released: dict[int, int] = {}  # By creator.
        self._lock = threading.RLock()
        # A rank may be used again where workers come and go.
        first = agent.info.id << 48 | (0 if agent.fixed else agent.peer << 32)
        self._numbers = itertools.count(first)
        agent.on_lost.append(self._forget)
        agent.on_close.append(self._open.clear)

    def __len__(self) -> int:
        return len(self._open)

    def __getitem__(self, number: int) -> Context:
        try:
            return self._open[number]
        except KeyError:
            raise ArgumentError(f"Could not find autograd context with id: {number}") from None

    def passes(self) -> int:
        return sum(context.in_backward.locked() for context in [*self._open.values()])

    def _creator_of(self, number: int) -> int:
        return number >> 48 if self._agent.fixed else number >> 32 & 0xFFFF

    def create(self) -> Context:
        context = Context(self._agent, next(self._numbers))
        self._open[context.id] = context
        return context

    def meet(self, number: int, sender: int) -> Context:
        if context := self._open.get(number):
            return context
        agent, creator = self._agent, self._creator_of(number)
        with self._lock:
            context = self._open.setdefault(number, Context(agent, number))
            late = number <= self._latest_released.get(creator, -1)
        if creator == agent.peer or agent.native.is_lost(creator):
            self.release(number)
        elif sender != creator or late:
            agent.notify(creator, _subscribe, number, agent.peer)
        return context

    def subscribe(self, number: int, peer: int) -> None:
        context = self._open.get(number)
        if context is None or context.include(peer) is None:
            self._agent.notify(peer, _release, number)

    def release(self, number: int) -> None:
        agent, creator = self._agent, self._creator_of(number)
        with self._lock:
            self._latest_released[creator] = max(number, self._latest_released.get(creator, -1))
            context = self._open.pop(number, None)
        if context is None:
            return
        context.end()
        if creator == agent.peer:
            for peer in context.peers - {creator}:
                agent.notify(peer, _release, number)

    def _forget(self, creator: int) -> None:
        for number in [*self._open]:
            if self._creator_of(number) == creator:
                self.release(number)


def _subscribe(number: int, peer: int) -> None:
    current_agent().contexts.subscribe(number, peer)


def _release(number: int) -> None:
    current_agent().contexts.release(number)
