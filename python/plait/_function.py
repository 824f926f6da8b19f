"""Python functions that run on a cluster as one step."""

import functools
import inspect
import threading
import warnings
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple, cast, overload

import numpy as np

from plait import _core, _scope
from plait._cluster import Cluster, current_cluster
from plait._errors import ArgumentError, TraceError
from plait._handle import Handle, NamedVariable, literal, lowered
from plait._operand import Operand
from plait._trace import Symbol, Trace, current_trace, spec_of
from plait._tree import Layout, flatten, rebuild

_MOST_TRACES = 256  # Of one function. The oldest goes first.
_SUSPICIOUS_TRACES = 20


class NodeStats(NamedTuple):
    """One run of one op. `start` is its worker's `time.time()`. `bytes` are of its outputs."""

    node: str
    device: str
    start: float
    duration: float
    bytes: int


class CallStats(NamedTuple):
    """What one call of a function did."""

    nodes: list[NodeStats]
    messages: int  # Transfers between workers.


@dataclass
class _Traced:
    native: _core.Function
    results: Layout
    captured: list[Operand]
    lowered: list[object] | None  # Those, where all are handles that never change.
    cluster: Cluster | None  # Theirs.
    outers: list[Trace]  # Of those that are traced values.

    def stale(self) -> bool:
        closed = self.cluster is not None and self.cluster.closed
        return closed or any(outer.finished for outer in self.outers)


@dataclass
class _Varying:
    """A leaf of an argument whose shape may differ from call to call."""

    leaf: Any


class _Methods:
    """The traced methods of one object. A copy of that object traces its own."""

    def __init__(self, owner: object = None) -> None:
        self.owner = owner
        self.bound: dict[Function, Function] = {}

    def __reduce__(self) -> Any:
        return _Methods, ()


class Function:
    """Traced once for each signature, and placed and shipped once for each set of devices.

    The signature is the type and shape of each tensor or array among the arguments, and the value
    of anything else, Python's numbers included. The shapes of `varying` arguments do not count.
    """

    __module__ = "plait"

    def __init__(
        self, body: Callable[..., Any], fuse: bool = True, varying: Collection[str] = ()
    ) -> None:
        functools.update_wrapper(self, body, updated=())
        self._body = body
        self._name: str = getattr(body, "__name__", type(body).__name__)
        self._fuse = bool(fuse)
        self._varying = {varying} if isinstance(varying, str) else set(varying)
        if self._varying:
            self._parameters = inspect.signature(body)
            if unknown := self._varying - set(self._parameters.parameters):
                raise ArgumentError(f'function "{self._name}" has no parameter {unknown.pop()!r}')
        self._count = 0
        self._traces: dict[Hashable, _Traced] = {}
        self._own_variables: set[Operand] = set()  # Those that it uses without being given them.
        self._lock = threading.RLock()  # Held while it is traced.

    def __get__(self, instance: object, owner: type | None = None) -> "Function":
        if instance is None:
            return self
        methods: _Methods = vars(instance).setdefault("_plait_methods", _Methods(instance))
        if methods.owner is not instance:
            methods = vars(instance)["_plait_methods"] = _Methods(instance)
        if self not in methods.bound:
            methods.bound[self] = Function(self._body.__get__(instance), self._fuse, self._varying)
        return methods.bound[self]

    def __repr__(self) -> str:
        return f'<plait.Function "{self._name}">'

    @property
    def traces(self) -> int:
        """How often it has been traced."""
        return self._count

    def _mark_varying(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        bound = self._parameters.bind(*args, **kwargs)
        for name in self._varying & bound.arguments.keys():
            leaves: list[Any] = []
            layout = flatten(bound.arguments[name], leaves)
            bound.arguments[name] = rebuild(layout, map(_Varying, leaves))
        return bound.args, bound.kwargs

    def _count_trace(self) -> None:
        self._count += 1
        if self._count == _SUSPICIOUS_TRACES:
            warnings.warn(
                f'function "{self._name}" has been traced {self._count} times, which is slow. Name '
                "the arguments whose shape changes, as in plait.function(varying=['ids']), and "
                "pass numbers that change as NumPy scalars",
                stacklevel=5,
            )

    def _sort(self, leaves: list[Any]) -> tuple[tuple[Hashable, ...], list[Any]]:
        """Each leaf's part of the signature, and the leaves that become arguments."""
        signature: list[Any] = []
        given: list[Any] = []
        variables: dict[Operand, int] = {}
        for leaf in leaves:
            if varies := type(leaf) is _Varying:
                leaf = leaf.leaf
            if isinstance(leaf, Operand):
                spec = leaf._spec() if varies else spec_of(leaf)
                if spec[2] and leaf in self._own_variables:
                    signature.append(("same", id(leaf)))
                    continue
                # Under two names, a variable's uses would not be in order.
                if spec[2] and variables.setdefault(leaf, len(signature)) != len(signature):
                    signature.append(("again", variables[leaf]))
                    continue
            elif isinstance(leaf, np.ndarray | np.generic) or hasattr(leaf, "__dlpack__"):
                leaf = cast("Any", literal(leaf))
                spec = (str(leaf.dtype).removeprefix("torch."), tuple(leaf.shape), False)
            else:
                signature.append(("same", type(leaf), repr(leaf) if type(leaf) is float else leaf))
                continue
            signature.append(("new", (spec[0], None, False) if varies and not spec[2] else spec))
            given.append(leaf)
        return tuple(signature), given

    def _trace(self, layout: Layout, leaves: list[Any], signature: tuple[Any, ...]) -> _Traced:
        outer = current_trace()
        leaves = [leaf.leaf if type(leaf) is _Varying else leaf for leaf in leaves]
        handles = (leaf._cluster for leaf in leaves if isinstance(leaf, Handle))
        cluster = outer.cluster if outer else next(handles, None) or current_cluster()
        trace = Trace(self._name, cluster, outer)
        symbols: list[Any] = []
        for leaf, (kind, detail, *_) in zip(leaves, signature, strict=True):
            if kind == "new":
                symbols += trace.wrap([trace.builder.argument(detail)])
            else:
                symbols.append(symbols[detail] if kind == "again" else leaf)
        args, kwargs = rebuild(layout, iter(symbols))
        try:
            with _scope.entered(_scope.Scope(trace=trace)):
                results: list[Any] = []
                result_layout = flatten(self._body(*args, **kwargs), results)
            native = trace.builder.finish(trace.lower_all(results))
        finally:
            trace.finished = True
        captured = list(trace.captured)
        own = [it for it in captured if isinstance(it, Handle)]
        outers = [it._trace for it in captured if isinstance(it, Symbol)]
        named = any(isinstance(it, NamedVariable) for it in own)
        natives: list[object] | None = None if named else [it._native for it in own]
        return _Traced(
            native, result_layout, captured, natives, own[0]._cluster if own else None, outers
        )

    def _prepare(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[_Traced, list[Any]]:
        leaves: list[Any] = []
        layout = flatten(
            self._mark_varying(args, kwargs) if self._varying else (args, kwargs), leaves
        )
        while True:
            signature, given = self._sort(leaves)
            key = (layout, signature)
            try:
                traced = self._traces.get(key)
            except TypeError as error:
                raise TraceError(
                    f'function "{self._name}": an argument is no tensor, and has an {error}'
                ) from None
            if traced is not None and not traced.stale():
                return traced, given
            with self._lock:
                if self._traces.get(key) is not traced:
                    continue
                made = self._trace(layout, leaves, signature)
                self._count_trace()
                self._traces = {k: it for k, it in self._traces.items() if not it.stale()}
                if len(self._traces) == _MOST_TRACES:
                    del self._traces[next(iter(self._traces))]
                self._traces[key] = made
                self._own_variables = {
                    it for each in self._traces.values() for it in each.captured if it._spec()[2]
                }
            # A variable that it has turned out to use by itself must not be an argument too.
            if self._sort(leaves)[0] == signature:
                return made, given

    def _bind(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Cluster, _Traced, list[object]]:
        if current_trace() is not None:
            raise TraceError(f'function "{self._name}" can only be called inside another')
        traced, given = self._prepare(args, kwargs)
        cluster, natives = lowered(given) if given else (traced.cluster or current_cluster(), [])
        own = lowered(traced.captured)[1] if traced.lowered is None else traced.lowered
        return traced.cluster or cluster, traced, natives + own

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        device, deadline, outer = _scope.current.get()
        if outer is not None:
            traced, given = self._prepare(args, kwargs)
            arguments = outer.lower_all(given + traced.captured)
            symbols = outer.wrap(outer.builder.call(traced.native, arguments, device))
            return rebuild(traced.results, iter(symbols))
        cluster, traced, natives = self._bind(args, kwargs)
        made = cluster._native.call(traced.native, natives, device, deadline, self._fuse)
        return rebuild(traced.results, (Handle(cluster, native) for native in made))

    def profile(self, *args: Any, **kwargs: Any) -> tuple[Any, CallStats]:
        """Calls it, waits for the whole call, and gives the results and what each node did."""
        device, deadline, _ = _scope.current.get()
        cluster, traced, natives = self._bind(args, kwargs)
        made, nodes, messages = cluster._native.profile(
            traced.native, natives, device, deadline, self._fuse
        )
        results = rebuild(traced.results, (Handle(cluster, native) for native in made))
        return results, CallStats([NodeStats(*node) for node in nodes], messages)

    def _explain(self, graphviz: bool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
        cluster, traced, natives = self._bind(args, kwargs)
        device = _scope.current.get().device
        text = cluster._native.explain(traced.native, natives, device, self._fuse, graphviz)
        return text.decode(errors="replace")

    def explain(self, *args: Any, **kwargs: Any) -> str:
        """The partitions, transfers and fused groups of a call with these arguments."""
        return self._explain(False, args, kwargs)

    def graphviz(self, *args: Any, **kwargs: Any) -> str:
        """The same as input for `dot`."""
        return self._explain(True, args, kwargs)


@overload
def function(
    body: Callable[..., Any], /, *, fuse: bool = True, varying: Collection[str] = ()
) -> Function: ...
@overload
def function(
    *, fuse: bool = True, varying: Collection[str] = ()
) -> Callable[[Callable[..., Any]], Function]: ...
def function(
    body: Callable[..., Any] | None = None, /, *, fuse: bool = True, varying: Collection[str] = ()
) -> Any:
    """A decorator: the function's ops are placed, cut and run as one step.

    With `fuse`, values that go from one device to another at about the same time share a message.
    `varying` names the parameters whose tensors may have any shape, with one trace for all.
    """
    make = functools.partial(Function, fuse=fuse, varying=varying)
    return make if body is None else make(body)
