"""The backward pass over several workers.

Each worker runs PyTorch's engine once, from all of its sends that will get a gradient. A send
waits for its gradient only when nothing else can run, and the latest send waits first. What it
waits for then depends only on later sends, so the waits form no cycle.
"""

import contextlib
import functools
import itertools
import math
import traceback
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from plait._errors import ArgumentError, CancelledError, Error, PeerError, error_for
from plait.torch.rpc._agent import OWN, opened
from plait.torch.rpc._context import REENTRANT, STALE, Context
from plait.torch.rpc._state import current_agent, thread

_C: Any = torch._C
_ENGINE: Any = torch.autograd.Variable._execution_engine
_ABORT = -1  # In place of a send's number.
_passes = itertools.count()
# The modules that have run, each with the ids of its parameters.
_replicated: weakref.WeakKeyDictionary[Any, set[int]] = weakref.WeakKeyDictionary()


@functools.cache
def watch_ddp() -> None:
    module_class: Any = DistributedDataParallel
    original = module_class.forward

    @functools.wraps(original)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and self not in _replicated:
            _replicated[self] = set(map(id, self.parameters()))
        return original(self, *args, **kwargs)

    module_class.forward = forward


class _Pass:
    """One worker's part."""

    def __init__(self, context: Context, name: tuple[int, int], peers: Sequence[int]) -> None:
        self.context = context
        self.agent = context.agent
        self.name = name
        self.peers = peers
        self.calls: set[int] = set()  # On the worker that has begun it: for the others' parts.
        self._stored: set[int] = set()
        self._displaced: dict[Tensor, Tensor | None] = {}

    def __enter__(self) -> None:
        if not self.context.in_backward.acquire(blocking=False):
            raise ArgumentError(f"a backward pass is already running in context {self.context.id}")

    def __exit__(self, *_: object) -> None:
        context = self.context
        if context.early:
            context.early = {key: it for key, it in context.early.items() if key[0] != self.name}
        context.in_backward.release()

    def run(self, roots: Sequence[Tensor], bits: int, retain_graph: bool) -> None:
        self.context.hook_leaves()
        sends = self.context.sends
        used = [sends[i] for i, bit in enumerate(reversed(bin(bits))) if bit == "1"]
        gradients = (*map(torch.ones_like, roots), *[_UNUSED] * len(used))
        outer, threaded = thread.backward, _C._is_multithreading_enabled()
        thread.backward = self
        try:
            _C._set_multithreading_enabled(False)  # The nodes of a GPU then run here too.
            _ENGINE.run_backward((*roots, *used), gradients, retain_graph, False, (), True, True)
        finally:
            _C._set_multithreading_enabled(threaded)
            thread.backward = outer
            for parameter, own in self._displaced.items():
                if (gradient := parameter.grad) is not None:
                    copy = gradient.clone() if gradient._is_view() else gradient  # Of a bucket.
                    self.context.gradients[parameter] = copy
                parameter.grad = own

    def send_gradient(self, origin: tuple[int, int], gradient: Tensor | None) -> None:
        peer, number = origin
        if peer == self.agent.peer:
            self.context.early[self.name, number] = gradient
            return
        # It goes to the device of the tensor that was sent, whatever the device maps say.
        on_cpu = gradient if gradient is None or gradient.is_cpu else gradient.cpu()
        self.agent.post(peer, self.context.inbox, (self.name, number, on_cpu))

    def await_gradient(self, number: int) -> Tensor | None:
        early, key = self.context.early, (self.name, number)
        while key not in early:
            if (self.name, _ABORT) in early:
                raise CancelledError("the backward pass has failed elsewhere", derived=True)
            self.receive()
        gradient: Tensor | None = early.pop(key)
        device = self.context.devices[number]
        return gradient if gradient is None or gradient.device == device else gradient.to(device)

    def receive(self) -> None:
        arrival: Any = self.agent.native.receive(self.context.inbox, math.inf, True)
        peer, call, _, _, error, _ = arrival
        if call in self.calls:
            self.calls.remove(call)
            if failure := opened(arrival):
                raise error_for(*failure)
        elif error and peer == self.agent.peer:
            raise Error(f"autograd context {self.context.id} has ended during its backward pass")
        elif error and not call and (peer in self.peers or error[0] != "peer failed"):
            raise error_for(error[0], b"backward failed: " + error[1], error[2])
        elif not error and not call:
            name, number, gradient = opened(arrival)
            self.context.early[name, number] = gradient

    def capture(self, leaf: Tensor, gradients: tuple[Any]) -> tuple[None] | None:
        """Takes a leaf's gradient before it reaches `.grad`."""
        if _replicated and self._is_replicated(leaf):
            return None
        store = self.context.gradients
        if (gradient := gradients[0]) is not None:
            if (earlier := store.get(leaf)) is not None:
                dense = gradient.layout is torch.strided  # Sparse plus dense is refused.
                store[leaf] = gradient + earlier if dense else earlier + gradient
            else:
                store[leaf] = (
                    gradient.detach() if self._can_keep(gradient, leaf) else _copy(gradient, leaf)
                )
        return (None,)

    def _can_keep(self, gradient: Tensor, leaf: Tensor) -> bool:
        """The program may change a gradient in place, so it must share memory with no other."""
        data = gradient._values() if gradient.is_sparse else gradient
        if data.layout is not torch.strided:
            return False
        if not (data.is_contiguous() if gradient.is_sparse else data.stride() == leaf.stride()):
            return False
        address = _C._storage_address(data)
        fresh = address not in self._stored and gradient._use_count() <= _OWN_USES
        self._stored.add(address)
        return fresh

    def _is_replicated(self, leaf: Tensor) -> bool:
        """DDP reads and writes `.grad`, so that stands for the context's until the pass ends."""
        if leaf not in self._displaced:
            for module, ids in [*_replicated.items()]:
                for parameter in module.parameters() if id(leaf) in ids else ():
                    if parameter not in self._displaced:
                        self._displaced[parameter] = parameter.grad
                        parameter.grad = self.context.gradients.get(parameter)
        return leaf in self._displaced

    def blame(self, error: Exception) -> Error:
        if isinstance(error, Error):
            return error
        agent = self.agent
        where = agent.workers[agent.peer].description
        return Error(
            f"Error on Node {agent.info.id}: {error}\n\nThe backward pass failed on {where}:\n"
            + "".join(traceback.format_exception(error)).rstrip(),
            [agent.info.id],
        )


_UNUSED = torch.zeros(())
_OWN_USES = 2  # The engine's, and that of the Python object.


def _copy(gradient: Tensor, leaf: Tensor) -> Tensor:
    if gradient.layout is torch.strided and leaf.layout is torch.strided:
        return torch.empty_like(leaf).copy_(gradient)
    return gradient.clone()


def backward(context: Context, roots: Sequence[Tensor], retain_graph: bool) -> None:
    agent = context.agent
    ancestry = context.ancestry_of([root.grad_fn for root in roots])
    if STALE in ancestry:
        raise ArgumentError(
            f"the roots depend on a tensor that came from another worker outside autograd context "
            f"{context.id}, where its gradient cannot follow: detach it"
        )
    if REENTRANT in ancestry:
        raise ArgumentError("distributed autograd needs checkpoint(..., use_reentrant=False)")
    others = sorted(ancestry.keys() - {agent.peer})
    own = _Pass(context, (agent.peer, next(_passes)), [agent.peer, *others])
    with own:
        if others:
            context.open_inbox()
        outer, thread.context = thread.context, None
        try:
            for peer in others:
                args = (context.id, own.name, own.peers, ancestry[peer], retain_graph)
                call = agent.start(
                    peer, _take_part, args, None, -1.0, OWN, None, context.inbox, "backward"
                )
                own.calls.add(call)
            thread.context = outer
            own.run(roots, ancestry.get(agent.peer, 0), retain_graph)
            while own.calls:
                own.receive()
        except BaseException as error:
            _abort(own, others, wait=isinstance(error, Exception))
            if not isinstance(error, Exception) or isinstance(error, Error):
                raise
            raise own.blame(error) from None
        finally:
            thread.context = outer


def _abort(own: _Pass, others: list[int], wait: bool) -> None:
    """When the others have stopped, the context is ready for another pass."""
    for peer in others:
        with contextlib.suppress(Error):
            own.agent.post(peer, own.context.inbox, (own.name, _ABORT, None))
    while wait and own.calls and not own.context.released and not own.agent.closed:
        with contextlib.suppress(Error):
            own.receive()


def _take_part(
    number: int, name: tuple[int, int], peers: list[int], bits: int, retain_graph: bool
) -> Any:
    """Gives the arguments of `error_for` if it fails."""
    own = _Pass(current_agent().contexts[number], name, peers)
    try:
        with own:
            own.run((), bits, retain_graph)
    except Exception as error:
        blamed = own.blame(error)
        code = "peer failed" if isinstance(blamed, PeerError) else "internal"
        return code, str(blamed).encode(errors="replace"), blamed.ranks
    return None
