"""Recording the ops of a Python function as a graph."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NoReturn, cast

from plait import _core, _scope
from plait._cluster import Cluster
from plait._errors import TraceError
from plait._handle import Handle, apply, literal
from plait._operand import Assignable, Operand

if TYPE_CHECKING:
    from plait._core import _Spec

DEEPEST_NESTING = 64


class Symbol(Operand):
    """A value inside a function that is being traced. It has a type, and mostly a shape."""

    __slots__ = ("_native", "_trace")

    def __init__(self, trace: "Trace", native: _core.Symbol) -> None:
        self._trace = trace
        self._native = native

    def _spec(self) -> "_Spec":
        return self._native.spec()

    @property
    def shape(self) -> tuple[int, ...]:
        if (shape := self._spec()[1]) is None:
            raise TraceError("the shape of this value is known only when the function runs")
        return shape

    def to(self, device: str) -> Any:
        with _scope.device(device):
            return apply("identity", (self,))

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise TraceError(
            f'function "{self._trace.name}": {self._trace.builder.describe(self._native)} is '
            "traced, and has no value until the function runs. So a Python `if`, `while`, `and` "
            "or number cannot depend on it: use plait.cond or plait.while_loop"
        )

    __bool__ = __int__ = __float__ = __index__ = __array__ = numpy = item = tolist = _refuse

    def __repr__(self) -> str:
        dtype, shape, _ = self._spec()
        return f"<traced {dtype} {'of any shape' if shape is None else shape}>"


class VariableSymbol(Symbol, Assignable):
    __slots__ = ()


class LoopValueOfVariable(Symbol, Assignable):
    """It refuses an update, which would look like one of the variable and be none."""

    __slots__ = ()

    def _no_update(self, *_: object, **__: object) -> NoReturn:
        raise TraceError(
            f'function "{self._trace.name}": a variable among the values of a while_loop is only '
            "read, once. To update it, use it in the body without passing it"
        )

    assign = assign_add = scatter_add = _no_update


def spec_of(operand: Operand) -> "_Spec":
    """For a handle whose shape only its op's end will tell, this waits."""
    dtype, shape, variable = spec = operand._spec()
    return (
        (dtype, operand.shape, variable) if shape is None and isinstance(operand, Handle) else spec
    )


class Trace:
    """One function's graph as it is being built."""

    def __init__(self, name: str, cluster: Cluster, outer: _scope.Tracing | None) -> None:
        self.name = name
        self.cluster = cluster
        self.depth: int = 1 if outer is None else outer.depth + 1
        if self.depth > DEEPEST_NESTING:
            raise TraceError(
                f'function "{name}": calls nest deeper than the limit of {DEEPEST_NESTING}. '
                "A function cannot call itself without end: use plait.while_loop"
            )
        self.builder = _core.Builder(name, cluster._native)
        self.finished = False
        # What it uses without being given it becomes a hidden argument.
        self.captured: dict[Operand, _core.Symbol] = {}

    def wrap(self, natives: Sequence[_core.Symbol]) -> list[Symbol]:
        return [(VariableSymbol if it.spec()[2] else Symbol)(self, it) for it in natives]

    def lower(self, value: Any) -> object:
        if isinstance(value, Symbol) and value._trace is self:
            return value._native
        if not isinstance(value, Operand) or (isinstance(value, Symbol) and value._trace.finished):
            return literal(value)
        if (native := self.captured.get(value)) is None:
            native = self.captured[value] = self.builder.argument(spec_of(value))
        return native

    def lower_all(self, values: Sequence[Any]) -> list[object]:
        return [self.lower(value) for value in values]

    def add(
        self, op: str, inputs: Sequence[Any], attributes: dict[str, object] | None, device: str
    ) -> Any:
        made = self.wrap(self.builder.add(op, self.lower_all(inputs), attributes, device))
        return made[0] if len(made) == 1 else tuple(made)


def current_trace() -> Trace | None:
    return cast("Trace | None", _scope.current.get().trace)
