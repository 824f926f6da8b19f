"""Making PyTorch's symbols pass for the numbers that they stand for.

A module's code must not be able to tell a size or a whole number that varies from an `int`. Where
it needs the value itself, as for `str`, it gets it, and the capture holds only for that value.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from plait.torch._frames import is_model

PLAIN: dict[type, type] = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
CACHED = type(functools.cache(id))
_COMPARISONS = ("__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__")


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


def _corrections(symbol: Any) -> dict[str, Callable[..., Any]]:
    """Where PyTorch's algebra, in some release, gives other numbers than Python."""
    truncate, divide, rounded = torch.SymFloat.__trunc__, symbol.__floordiv__, symbol.__round__

    def truncated(self: Any) -> Any:  # It takes `int(a / b)` for `a // b`.
        return truncate(self) if self >= 0 else self.__ceil__()

    def divided(self: Any, other: Any) -> Any:  # It takes `a // b // c` for `a // (b * c)`.
        if type(other) in (int, torch.SymInt) and _model_asks() and other < 0:
            return int(self) // int(other)
        return divide(self, other)

    def to_digits(self: Any, digits: Any = None) -> Any:  # It ignores `digits`.
        return rounded(self) if digits is None else round(int(self), digits)

    if symbol is torch.SymFloat:
        return {"__trunc__": truncated}
    return {"__floordiv__": divided, "__round__": to_digits}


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
