"""Making PyTorch's symbols pass for the numbers that they stand for.

A module's code must not be able to tell a size or a whole number that varies from an `int`. Where
it needs the value itself, as for `str`, it gets it, and the capture holds only for that value.
"""

import contextlib
import functools
import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from plait.torch._frames import is_model

PLAIN: dict[type, type] = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
CACHED = type(functools.cache(id))
_COMPARISONS = ("__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__")
# The operands for which Python raises or leaves the real numbers, and PyTorch's algebra does not.
_NEEDS_VALUES: dict[str, Callable[[Any, Any], Any]] = {
    "truediv": lambda a, b: b == 0,
    "floordiv": lambda a, b: b <= 0,  # It also takes `a // b // c` for `a // (b * c)`.
    "mod": lambda a, b: b == 0,
    "pow": lambda a, b: (type(b) in (float, torch.SymFloat) or b < 0) and a <= 0,
    "lshift": lambda a, b: b < 0,
    "rshift": lambda a, b: b < 0,
}


def _model_asks() -> bool:
    return is_model(sys._getframe(2))


def _disguise(symbol: Any, plain: type) -> dict[str, Callable[..., Any]]:
    find, known = object.__getattribute__, frozenset(dir(symbol))
    missing = frozenset(dir(plain)) - known

    def attribute(self: Any, name: str) -> Any:
        if name == "__class__" and _model_asks():
            return plain  # `isinstance` and `match` ask for it.
        if name == "__array__" and _model_asks():
            return np.array(plain(self)).__array__
        if name in missing and _model_asks():
            return getattr(plain(self), name)
        return find(self, name)

    def by_value(name: str) -> Callable[..., Any]:
        original = getattr(symbol, name)
        return lambda self, *given: (
            getattr(plain(self), name)(*given) if _model_asks() else original(self, *given)
        )

    def decided(name: str) -> Callable[..., Any]:
        original = getattr(symbol, name)

        def compare(self: Any, other: Any) -> Any:
            result = original(self, other)
            return bool(result) if type(result) is torch.SymBool and _model_asks() else result

        return compare

    refuse = symbol.__hash__

    def hashed(self: Any) -> Any:
        # A cache would keep the symbol. Libraries like einops expect the refusal, and go without.
        frame = sys._getframe(1)
        caches = CACHED in (type(frame.f_globals.get(name)) for name in frame.f_code.co_names)
        return hash(plain(self)) if _model_asks() and not caches else refuse(self)

    return {
        "__getattribute__": attribute,
        "__hash__": hashed,
        **{name: by_value(name) for name in ("__repr__", "__format__")},
        **{name: decided(name) for name in _COMPARISONS},
    }


def _value(x: Any) -> Any:
    return PLAIN[type(x)](x) if type(x) in PLAIN else x


def _checked(original: Callable[..., Any], name: str, reflected: bool) -> Callable[..., Any]:
    """Asking whether it needs the values makes the answer a condition of the capture."""

    def apply(self: Any, other: Any) -> Any:
        a, b = (other, self) if reflected else (self, other)
        is_number = PLAIN.get(type(other), type(other)) in (int, float)
        if is_number and _model_asks() and _NEEDS_VALUES[name](a, b):
            return getattr(operator, name)(_value(a), _value(b))
        return original(self, other)

    return apply


def _corrections(symbol: Any) -> dict[str, Callable[..., Any]]:
    """Where PyTorch's algebra, in some release, gives other numbers than Python."""
    truncate, rounded = torch.SymFloat.__trunc__, symbol.__round__

    def truncated(self: Any) -> Any:  # It takes `int(a / b)` for `a // b`.
        return truncate(self) if self >= 0 else self.__ceil__()

    def to_digits(self: Any, digits: Any = None) -> Any:  # It ignores `digits`.
        return rounded(self) if digits is None else round(int(self), digits)

    operators = {
        method: _checked(getattr(symbol, method), name, reflected)
        for name in _NEEDS_VALUES
        for reflected, method in ((False, f"__{name}__"), (True, f"__r{name}__"))
        if method in vars(symbol)
    }
    if symbol is torch.SymFloat:
        return operators | {"__trunc__": truncated}
    return operators | {"__round__": to_digits}


@contextlib.contextmanager
def disguised() -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for symbol in (torch.SymInt, torch.SymFloat):
            for name, method in (_disguise(symbol, PLAIN[symbol]) | _corrections(symbol)).items():
                if name in vars(symbol):
                    undo.callback(setattr, symbol, name, vars(symbol)[name])
                else:
                    undo.callback(delattr, symbol, name)
                setattr(symbol, name, method)
        yield
