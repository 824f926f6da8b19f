"""The built-in ops. They follow NumPy's rules for types, broadcasting and axes.

Each takes handles, variables, arrays and numbers, and gives a handle at once; or, inside a
function, a traced value. A mistake poisons the handle, and shows when that is read.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from plait import _core, _scope
from plait._device_collectives import all_gather, all_reduce, all_to_all, broadcast, reduce_scatter
from plait._errors import ArgumentError, OpError, TraceError
from plait._handle import apply as _apply_any
from plait._handle import apply_one as _apply
from plait._handle import tensor as constant
from plait._operand import Axis as _Axis
from plait._operand import Operand as _Operand
from plait._operand import along as _along
from plait._operand import named as _named
from plait._operand import type_name as _type_name
from plait._operand import type_named as _type_named
from plait._operand import wholes as _wholes

_MOST_AXES = 64

_Shape = int | Sequence[int]


def run(op: str, /, *inputs: Any, **attributes: Any) -> Any:
    """Any op by its name, such as one from a plug-in. One with several outputs gives a tuple."""
    for name, value in attributes.items():
        if isinstance(value, np.dtype | type):
            attributes[name] = _type_name(value)
        elif isinstance(value, np.generic | np.ndarray):
            attributes[name] = value.tolist()
    return _apply_any(op, inputs, attributes)


def _unary(op: str, doc: str = "") -> Callable[[Any], Any]:
    def issue(x: Any, /) -> Any:
        return _apply(op, (x,))

    return _named(issue, op, doc)


def _binary(op: str) -> Callable[[Any, Any], Any]:
    def issue(a: Any, b: Any, /) -> Any:
        return _apply(op, (a, b))

    return _named(issue, op)


def _reduction(op: str) -> Callable[..., Any]:
    def issue(x: Any, /, axis: _Axis = None, keepdims: bool = False) -> Any:
        return _apply(op, (x,), _along(axis, keepdims))

    return _named(issue, op)


identity = _unary("identity", "The same values, on the current device.")
negative = _unary("negative")
abs = _unary("abs")
logical_not = _unary("logical_not")
sqrt = _unary("sqrt")
exp = _unary("exp")
log = _unary("log")
tanh = _unary("tanh")
sigmoid = _unary("sigmoid", "`1 / (1 + exp(-x))`.")
relu = _unary("relu", "`maximum(x, 0)`.")
gelu = _unary("gelu", "`x` times the normal distribution function of `x`: the exact form.")

add = _binary("add")
subtract = _binary("subtract")
multiply = _binary("multiply")
divide = _binary("divide")
floor_divide = _binary("floor_divide")
remainder = _binary("remainder")
power = _binary("power")
maximum = _binary("maximum")
minimum = _binary("minimum")
equal = _binary("equal")
not_equal = _binary("not_equal")
less = _binary("less")
less_equal = _binary("less_equal")
greater = _binary("greater")
greater_equal = _binary("greater_equal")
logical_and = _binary("logical_and")
logical_or = _binary("logical_or")
matmul = _binary("matmul")

sum = _reduction("sum")
mean = _reduction("mean")
prod = _reduction("prod")
max = _reduction("max")
min = _reduction("min")
argmax = _reduction("argmax")
argmin = _reduction("argmin")


def where(condition: Any, if_true: Any, if_false: Any) -> Any:
    """Picks element by element, like `numpy.where`."""
    return _apply("where", (condition, if_true, if_false))


def softmax(x: Any, axis: int = -1) -> Any:
    """`exp(x)`, scaled to a sum of 1 along `axis`."""
    return run("softmax", x, axis=axis)


def cast(x: Any, dtype: DTypeLike) -> Any:
    """A real becomes an integer by rounding toward zero. It saturates, and NaN gives 0."""
    return _apply("cast", (x,), {"dtype": _type_name(dtype)})


def fill(shape: _Shape, value: Any, dtype: DTypeLike | None = None) -> Any:
    """Like `numpy.full`."""
    if dtype is not None and isinstance(value, _Operand):
        value = cast(value, dtype)
    elif dtype is not None:
        value = np.asarray(value, _type_named(_type_name(dtype)))
    return _apply("fill", (value,), {"shape": _wholes("a shape", shape)})


def zeros(shape: _Shape, dtype: DTypeLike = "float32") -> Any:
    """A tensor of zeros on the current device."""
    return fill(shape, 0, dtype)


def ones(shape: _Shape, dtype: DTypeLike = "float32") -> Any:
    """A tensor of ones on the current device."""
    return fill(shape, 1, dtype)


def _random(op: str, shape: _Shape, dtype: DTypeLike, seed: int | None) -> Any:
    seeded = {} if seed is None else {"seed": seed}
    return run(op, shape=_wholes("a shape", shape), dtype=_type_name(dtype), **seeded)


def random_uniform(shape: _Shape, dtype: DTypeLike = "float32", seed: int | None = None) -> Any:
    """From [0, 1). With a seed, the same numbers every time and on every device."""
    return _random("random_uniform", shape, dtype, seed)


def random_normal(shape: _Shape, dtype: DTypeLike = "float32", seed: int | None = None) -> Any:
    """With mean 0 and deviation 1."""
    return _random("random_normal", shape, dtype, seed)


def reshape(x: Any, shape: _Shape) -> Any:
    """The same elements in row-major order. One size may be -1."""
    return _apply("reshape", (x,), {"shape": _wholes("a shape", shape)})


def transpose(x: Any, axes: Sequence[int] | None = None) -> Any:
    """Axis i of the result is `axes[i]` of `x`. By default they are reversed."""
    return _apply("transpose", (x,), None if axes is None else {"axes": _wholes("axes", axes)})


def slice(x: Any, index: Any) -> Any:
    """`x[index]`."""
    return constant(x)[index]


def concat(tensors: Sequence[Any], axis: int = 0) -> Any:
    """Joins tensors along an axis that they have."""
    return run("concat", *tensors, axis=axis)


def stack(tensors: Sequence[Any], axis: int = 0) -> Any:
    """Joins tensors of one shape along a new axis."""
    (at,) = _wholes("axis", axis)
    if not -_MOST_AXES <= at < _MOST_AXES:
        raise ArgumentError(f"the axis {at} is out of range")
    whole = (np.s_[:],) * (at if at >= 0 else -1 - at)
    index = (*whole, None) if at >= 0 else (..., None, *whole)
    return concat([slice(x, index) for x in tensors], at)


def gather(x: Any, indices: Any, axis: int = 0) -> Any:
    """Like `numpy.take`. From a variable, only what it picks leaves that device."""
    return run("gather", x, indices, axis=axis)


def _traced_only(op: str, *inputs: Any) -> Any:
    if _scope.current.get().trace is None:
        raise TraceError(f"{op} works only inside a plait.function")
    return _apply_any(op, inputs)


def switch(x: Any, predicate: Any) -> Any:
    """`(if_false, if_true)`. One is `x`. The other is *dead*, and so is all that uses it."""
    return _traced_only("switch", x, predicate)


def merge(values: Sequence[Any]) -> Any:
    """The first of the values that is live, and its index."""
    return _traced_only("merge", *values)


class NoSuchOpError(OpError, AttributeError):
    """`plait.ops` is asked for a name that it lacks."""


def __getattr__(name: str) -> Any:
    raise NoSuchOpError(f'plait.ops has no op "{name}"{_core.suggest(name, __all__)}')


__all__ = [
    "abs",
    "add",
    "all_gather",
    "all_reduce",
    "all_to_all",
    "argmax",
    "argmin",
    "broadcast",
    "cast",
    "concat",
    "constant",
    "divide",
    "equal",
    "exp",
    "fill",
    "floor_divide",
    "gather",
    "gelu",
    "greater",
    "greater_equal",
    "identity",
    "less",
    "less_equal",
    "log",
    "logical_and",
    "logical_not",
    "logical_or",
    "matmul",
    "max",
    "maximum",
    "mean",
    "merge",
    "min",
    "minimum",
    "multiply",
    "negative",
    "not_equal",
    "ones",
    "power",
    "prod",
    "random_normal",
    "random_uniform",
    "reduce_scatter",
    "relu",
    "remainder",
    "reshape",
    "run",
    "sigmoid",
    "slice",
    "softmax",
    "sqrt",
    "stack",
    "subtract",
    "sum",
    "switch",
    "tanh",
    "transpose",
    "where",
    "zeros",
]
