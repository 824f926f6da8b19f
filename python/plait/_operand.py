"""What handles and traced values share: Python's operators, and a few of NumPy's methods."""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn, Protocol, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from plait._errors import ArgumentError

if TYPE_CHECKING:
    from plait._core import _Spec

Axis = int | Sequence[int] | None
_Issue = TypeVar("_Issue", bound=Callable[..., Any])

# The kinds of entry in the index of the op "slice".
_RANGE, _ONE, _NEW_AXIS, _ELLIPSIS = range(4)
_FAR = 2**62


class Apply(Protocol):
    def __call__(
        self, op: str, inputs: Sequence[Any], attributes: dict[str, object] | None = None
    ) -> Any: ...


def type_name(dtype: DTypeLike) -> str:
    try:
        return dtype if isinstance(dtype, str) and dtype == "bfloat16" else np.dtype(dtype).name
    except TypeError as error:
        raise ArgumentError(str(error)) from None


def type_named(name: str) -> np.dtype[Any]:
    if name == "bfloat16":
        try:
            import ml_dtypes  # noqa: F401  (It teaches NumPy the name.)
        except ImportError:
            raise ArgumentError("NumPy has bfloat16 only with the package ml_dtypes") from None
    return np.dtype(name)


def wholes(what: str, numbers: Any) -> list[int]:
    """One whole number or several, as a list."""
    try:
        return [operator.index(number) for number in np.ravel(np.asarray(numbers, object))]
    except TypeError:
        raise ArgumentError(f"{what} must be whole numbers, not {numbers!r}") from None


def along(axis: Axis, keepdims: bool) -> dict[str, object]:
    """The attributes of a reduction."""
    attributes: dict[str, object] = {} if axis is None else {"axis": wholes("axis", axis)}
    return {**attributes, "keepdims": True} if keepdims else attributes


def named(issue: _Issue, op: str, doc: str = "") -> _Issue:
    """Gives a function that was made for an op that op's name, and a docstring."""
    issue.__name__ = issue.__qualname__ = op
    issue.__doc__ = doc or f"Like `numpy.{op}`."
    return issue


def _reduction(op: str) -> Callable[..., Any]:
    # With `dtype` and `out`, `numpy.sum(x)` and its like come here, and leave x where it is.
    def method(
        self: "Operand",
        axis: Axis = None,
        keepdims: bool = False,
        *,
        dtype: None = None,
        out: None = None,
    ) -> Any:
        if dtype is not None or out is not None:
            raise ArgumentError(f"{op} takes no dtype or out: use astype, or a variable's assign")
        return self._apply(op, (self,), along(axis, keepdims))

    return named(method, op, f"`plait.ops.{op}`.")


def _entry(key: Any) -> tuple[int, ...]:
    if key is None or key is ...:
        return (_NEW_AXIS if key is None else _ELLIPSIS), 0, 0, 0
    if isinstance(key, bool):
        raise TypeError
    if not isinstance(key, slice):
        return _ONE, max(-_FAR, min(operator.index(key), _FAR)), 0, 0
    step = 1 if key.step is None else operator.index(key.step)
    first, last = (-_FAR, _FAR) if step > 0 else (_FAR, -_FAR)
    bounds = (first if key.start is None else key.start, last if key.stop is None else key.stop)
    return _RANGE, *(max(-_FAR, min(operator.index(n), _FAR)) for n in (*bounds, step))


class Operand:
    """A tensor on a worker, or a value inside a function that is being traced."""

    __module__ = "plait"
    __slots__ = ()
    __array_ufunc__ = None  # So that `array + operand` comes here.
    __hash__ = object.__hash__
    _apply: ClassVar[Apply]

    def _spec(self) -> "_Spec":
        raise NotImplementedError

    @property
    def shape(self) -> tuple[int, ...]:
        """The size of each axis."""
        raise NotImplementedError

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of its elements, which is known without waiting."""
        return type_named(self._spec()[0])

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a scalar has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return (self[row] for row in range(len(self)))

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, Operand | np.ndarray | list):
            return self._apply("gather", (self, key))
        try:
            index = [
                n for part in (key if isinstance(key, tuple) else (key,)) for n in _entry(part)
            ]
        except TypeError:
            raise ArgumentError(
                "an index is made of whole numbers, slices, None and ..., or is one array of rows"
            ) from None
        return self._apply("slice", (self,), {"index": index})

    def __setitem__(self, key: Any, value: Any) -> NoReturn:
        raise ArgumentError(
            "a tensor cannot be changed in place: make another with plait.ops.where, or use a "
            "plait.Variable's assign or scatter_add"
        )

    def astype(self, dtype: DTypeLike) -> Any:
        """`plait.ops.cast`."""
        return self._apply("cast", (self,), {"dtype": type_name(dtype)})

    def reshape(self, *shape: int | Sequence[int]) -> Any:
        """`plait.ops.reshape`."""
        return self._apply("reshape", (self,), {"shape": wholes("a shape", shape)})

    @property
    def T(self) -> Any:
        """It with its axes reversed."""
        return self._apply("transpose", (self,))

    sum = _reduction("sum")
    mean = _reduction("mean")
    prod = _reduction("prod")
    max = _reduction("max")
    min = _reduction("min")
    argmax = _reduction("argmax")
    argmin = _reduction("argmin")

    def _logic(self, op: str, *inputs: Any) -> Any:
        types = (x._spec()[0] if isinstance(x, Operand) else np.asarray(x).dtype for x in inputs)
        if any(dtype != "bool" for dtype in types):
            raise ArgumentError("&, | and ~ are for bool: there are no bitwise ops")
        return self._apply(op, inputs)

    def __invert__(self) -> Any:
        return self._logic("logical_not", self)

    def __and__(self, other: Any) -> Any:
        return self._logic("logical_and", self, other)

    def __or__(self, other: Any) -> Any:
        return self._logic("logical_or", self, other)

    __rand__ = __and__
    __ror__ = __or__

    def __neg__(self) -> Any:
        return self._apply("negative", (self,))

    def __abs__(self) -> Any:
        return self._apply("abs", (self,))

    def __add__(self, other: Any) -> Any:
        return self._apply("add", (self, other))

    def __radd__(self, other: Any) -> Any:
        return self._apply("add", (other, self))

    def __sub__(self, other: Any) -> Any:
        return self._apply("subtract", (self, other))

    def __rsub__(self, other: Any) -> Any:
        return self._apply("subtract", (other, self))

    def __mul__(self, other: Any) -> Any:
        return self._apply("multiply", (self, other))

    def __rmul__(self, other: Any) -> Any:
        return self._apply("multiply", (other, self))

    def __truediv__(self, other: Any) -> Any:
        return self._apply("divide", (self, other))

    def __rtruediv__(self, other: Any) -> Any:
        return self._apply("divide", (other, self))

    def __floordiv__(self, other: Any) -> Any:
        return self._apply("floor_divide", (self, other))

    def __rfloordiv__(self, other: Any) -> Any:
        return self._apply("floor_divide", (other, self))

    def __mod__(self, other: Any) -> Any:
        return self._apply("remainder", (self, other))

    def __rmod__(self, other: Any) -> Any:
        return self._apply("remainder", (other, self))

    def __pow__(self, other: Any) -> Any:
        return self._apply("power", (self, other))

    def __rpow__(self, other: Any) -> Any:
        return self._apply("power", (other, self))

    def __matmul__(self, other: Any) -> Any:
        return self._apply("matmul", (self, other))

    def __rmatmul__(self, other: Any) -> Any:
        return self._apply("matmul", (other, self))

    def __lt__(self, other: Any) -> Any:
        return self._apply("less", (self, other))

    def __le__(self, other: Any) -> Any:
        return self._apply("less_equal", (self, other))

    def __gt__(self, other: Any) -> Any:
        return self._apply("greater", (self, other))

    def __ge__(self, other: Any) -> Any:
        return self._apply("greater_equal", (self, other))

    def __eq__(self, other: Any) -> Any:
        if other is None or isinstance(other, str):
            return NotImplemented
        return self._apply("equal", (self, other))

    def __ne__(self, other: Any) -> Any:
        if other is None or isinstance(other, str):
            return NotImplemented
        return self._apply("not_equal", (self, other))


class Assignable(Operand):
    """The updates of a variable.

    They happen in program order, and one that fails changes nothing. Each gives an empty tensor,
    whose `wait()` raises that failure.
    """

    __slots__ = ()

    def assign(self, value: Any) -> Any:
        """Replaces what it holds."""
        return self._apply("assign", (self, value))

    def assign_add(self, value: Any) -> Any:
        """Adds to what it holds."""
        return self._apply("assign_add", (self, value))

    def scatter_add(self, indices: Any, updates: Any) -> Any:
        """Adds `updates` to the rows `indices`, once for each time that a row is named."""
        return self._apply("scatter_add", (self, indices, updates))

    def read(self) -> Any:
        """What it holds now. Later updates do not change that."""
        return self._apply("read", (self,))

    # Python's own would quietly bind the name to a tensor, and leave the variable as it was.
    def __iadd__(self, value: Any) -> Any:
        self.assign_add(value)
        return self

    def _become(self, value: Any) -> Any:
        self.assign(value)
        return self

    def __isub__(self, value: Any) -> Any:
        return self._become(self - value)

    def __imul__(self, value: Any) -> Any:
        return self._become(self * value)

    def __itruediv__(self, value: Any) -> Any:
        return self._become(self / value)

    def __ifloordiv__(self, value: Any) -> Any:
        return self._become(self // value)

    def __imod__(self, value: Any) -> Any:
        return self._become(self % value)

    def __ipow__(self, value: Any) -> Any:
        return self._become(self**value)

    def __imatmul__(self, value: Any) -> Any:
        return self._become(self @ value)

    def __iand__(self, value: Any) -> Any:
        return self._become(self & value)

    def __ior__(self, value: Any) -> Any:
        return self._become(self | value)
