"""Tensors and variables that live on workers, and issuing the ops that make them."""

import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from plait import _core, _scope
from plait._cluster import Cluster, current_cluster, encoded
from plait._errors import ArgumentError, Error, TraceError, WaitTimeoutError
from plait._operand import Assignable, Operand, type_name, type_named
from plait._time import Time, describe

if TYPE_CHECKING:
    from plait._core import _Spec


def literal(x: Any) -> object:
    """A plain number or an array, as the extension takes it."""
    if type(x) in (float, bool, complex) or (type(x) is int and -(2**63) <= x < 2**63):
        return x
    if isinstance(x, Operand):
        raise TraceError("a traced value is used outside the function that it belongs to")
    if hasattr(x, "__dlpack__") and not isinstance(x, np.ndarray):
        return x
    try:
        array = np.asarray(x)
    except Error:
        raise
    except ValueError as error:
        raise ArgumentError(f"cannot make a tensor of this {type(x).__name__}: {error}") from None
    if array.dtype.kind not in "biufc" and array.dtype.name != "bfloat16":
        raise ArgumentError(
            f"a tensor holds bool or numbers, not {type(x).__name__} of {array.dtype}"
        )
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def lowered(inputs: Sequence[Any]) -> tuple[Cluster, list[object]]:
    """The cluster that an op on these goes to, and them as the extension takes them."""
    cluster = None
    natives: list[object] = []
    for x in inputs:
        if isinstance(x, Handle):
            cluster = cluster or x._cluster
            natives.append(x._native)
        else:
            natives.append(x if type(x) is float else literal(x))
    return cluster or current_cluster(), natives


def apply(op: str, inputs: Sequence[Any], attributes: dict[str, object] | None = None) -> Any:
    """Issues an op, or adds it to the function that is being traced."""
    device, deadline, trace = _scope.current.get()
    if trace is not None:
        return trace.add(op, inputs, attributes, device)
    cluster, natives = lowered(inputs)
    made = cluster._native.run(op, natives, attributes, device, deadline)
    if len(made) == 1:
        return Handle(cluster, made[0])
    return tuple(Handle(cluster, native) for native in made)


class Handle(Operand):
    """A tensor on a worker, which may not have been computed yet.

    If its op or one before it has failed, reading it raises that error. Dropping the last
    reference frees the tensor.
    """

    __module__ = "plait"
    __slots__ = ("__weakref__", "_cluster", "_native")

    def __init__(self, cluster: Cluster, native: _core.Handle) -> None:
        self._cluster = cluster
        self._native = native

    def _spec(self) -> "_Spec":
        return self._native.spec()

    @property
    def device(self) -> str:
        """The full name of the device that holds it."""
        return self._native.device()

    @property
    def shape(self) -> tuple[int, ...]:
        """Waits for the op, except while a function is traced and the shape is known."""
        known = self._spec()[1] if _scope.current.get().trace is not None else None
        shape = self._native.shape(None) if known is None else known
        assert shape is not None
        return shape

    def done(self) -> bool:
        """Whether the op has ended, well or not."""
        return self._native.ready()

    def _late(self, timeout: Time | None) -> WaitTimeoutError:
        return WaitTimeoutError(
            f"the tensor on {self.device} is not there after {describe(timeout)}"
        )

    def wait(self, timeout: Time | None = None) -> None:
        """Waits for the op, and raises its error. After `timeout` seconds the op goes on."""
        if self._native.shape(timeout) is None:
            raise self._late(timeout)

    def numpy(self, timeout: Time | None = None) -> NDArray[Any]:
        """Like `wait`, and gives a copy of the tensor."""
        array = self._native.fetch(timeout)
        if array is None:
            raise self._late(timeout)
        return array.view(type_named(self._spec()[0])) if array.itemsize == 2 else array

    def cancel(self) -> None:
        """Gives the op up, unless it has ended, and so poisons all that is computed from it."""
        self._native.cancel()

    def to(self, device: str) -> Any:
        """A copy on `device`, which goes from worker to worker."""
        outer, deadline, trace = _scope.current.get()
        name = _core.within(device, outer)
        if trace is not None:
            return trace.add("identity", (self,), None, name)
        return Handle(self._cluster, self._cluster._native.copy(self._native, name, deadline))

    def _value(self) -> NDArray[Any]:
        if _scope.current.get().trace is not None:
            raise TraceError(
                "a tensor's value is asked for while a function is traced, and would be fixed in "
                "it for good. Use plait.ops, plait.cond and plait.while_loop, or read it outside"
            )
        return self.numpy()

    def item(self) -> Any:
        """Waits for its one element, and gives that as a Python number."""
        return self._value().item()

    def tolist(self) -> Any:
        """Waits for its elements, and gives them as nested lists."""
        return self._value().tolist()

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else repr(self)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self._value(), dtype)

    def __bool__(self) -> bool:
        return bool(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __index__(self) -> int:
        return operator.index(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __reduce__(self) -> Any:
        raise ArgumentError("a handle cannot be pickled or copied: use .numpy() or .to()")

    def __repr__(self) -> str:
        dtype, shape, _ = self._spec()
        known = "" if shape is None else f" {shape}"
        return f"<plait.{type(self).__name__} {dtype}{known} on {self.device or 'no device'}>"


# A handle gets these from the extension, which spares each op a frame of Python.
_OPERATORS = {
    "__add__": "add",
    "__sub__": "subtract",
    "__mul__": "multiply",
    "__truediv__": "divide",
    "__matmul__": "matmul",
}
# The same as `apply`, for a tuple of inputs and an op with one output.
apply_one = _core.quicken(_scope.current, Handle, apply, _OPERATORS)
Operand._apply = staticmethod(apply_one)


class Variable(Handle, Assignable):
    """A tensor that ops can change. Its type, shape and device stay.

    With a `name` it belongs to its worker, and all clients that ask for the name share it. If it
    exists, it keeps its value and its device, and must have the type and shape of `initial`.
    """

    __module__ = "plait"
    __slots__ = ()

    def __new__(cls, *arguments: Any, **options: Any) -> Any:
        if _scope.current.get().trace is not None:
            raise TraceError("a variable cannot be made inside a function: make it outside, once")
        if cls is Variable and options.get("name") is not None:
            return NamedVariable.open(*arguments, **options)
        return super().__new__(cls)

    def __init__(
        self, initial: Any, dtype: DTypeLike | None = None, *, name: str | None = None
    ) -> None:
        if name is None:
            made = apply("variable", (tensor(initial, dtype),))
            super().__init__(made._cluster, made._native)
        elif not isinstance(self, NamedVariable):
            raise ArgumentError("only a plain plait.Variable can have a name")


class NamedVariable(Variable):
    """A cluster has one for each name, so that a function knows two uses for the same variable."""

    __slots__ = ("_named",)
    _named: _core.NamedVariable

    @staticmethod
    def open(initial: Any, dtype: DTypeLike | None = None, *, name: str) -> "NamedVariable":
        given = tensor(initial, dtype) if isinstance(initial, Operand) else _array(initial, dtype)
        cluster, [native] = lowered([given])
        made = object.__new__(NamedVariable)
        made._cluster = cluster
        made._named = cluster._native.variable(encoded(name), native, _scope.current.get().device)
        known: NamedVariable = cluster._variables.setdefault(name, made)
        return known

    @property
    def _native(self) -> _core.Handle:  # type: ignore[override]
        return self._named.handle()


def _array(value: Any, dtype: DTypeLike | None) -> object:
    array = literal(value)
    if dtype is None and not isinstance(array, int | float | complex):
        return array
    try:
        return np.asarray(value, None if dtype is None else type_named(type_name(dtype)))
    except OverflowError as error:
        raise ArgumentError(str(error)) from None


def tensor(value: Any, dtype: DTypeLike | None = None) -> Any:
    """Copies an array to the current device. Inside a function it becomes a constant."""
    if isinstance(value, Operand):
        return value if dtype is None else value.astype(dtype)
    array = _array(value, dtype)
    device, deadline, trace = _scope.current.get()
    if trace is not None:
        return trace.add("identity", (array,), None, device)
    cluster = current_cluster()
    return Handle(cluster, cluster._native.upload(array, device, deadline))
