"""Stand-ins for builtins, which a module's code finds among its globals while it is captured."""

import builtins
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensor

from plait.torch._symbols import PLAIN


class _Type:
    """It names the type that a symbol or a fake tensor stands for."""

    def __call__(self, *given: Any, **options: Any) -> Any:
        result = type(*given, **options)
        if result is FakeTensor:
            return nn.Parameter if isinstance(given[0], nn.Parameter) else torch.Tensor
        return self if result is type else PLAIN.get(result, result)

    def __getattribute__(self, name: str) -> Any:
        return (lambda _: (type,)) if name == "__mro_entries__" else getattr(type, name)

    def __instancecheck__(self, x: object) -> bool:
        return isinstance(x, type)

    def __subclasscheck__(self, cls: type) -> bool:
        return issubclass(cls, type)

    def __getitem__(self, argument: Any) -> Any:
        return type[argument]

    def __or__(self, other: Any) -> Any:
        return type | other

    def __ror__(self, other: Any) -> Any:
        return other | type


def _naming(function: Callable[..., Any], tell: Callable[[str], None]) -> Callable[..., Any]:
    thread = threading.get_ident()

    def by_name(x: object, name: str, *rest: Any) -> Any:
        if threading.get_ident() == thread:
            tell(name)
        if type(x) in PLAIN and not hasattr(PLAIN[type(x)], name):
            x = PLAIN[type(x)]()  # Any number lacks it.
        return function(x, name, *rest)

    return by_name


def stand_ins(tell: Callable[[str], None]) -> dict[str, Any]:
    """`tell` gets the name of each attribute before this thread uses it."""
    names = ("getattr", "hasattr", "setattr", "delattr")
    return {"type": _Type(), **{it: _naming(getattr(builtins, it), tell) for it in names}}
