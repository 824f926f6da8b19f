"""Taking a module's arguments and results apart into leaves, and putting them together again.

Unlike a pytree this goes into any plain object, such as a key-value cache, and keeps identities. So
what a module did to its arguments while it was captured can be done again after each call.
"""

import enum
import types
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import torch

from plait._errors import TraceError

LEAF, CONSTANT, TUPLE, OBJECT, SEEN = range(5)

Shape = tuple[Any, ...]  # Hashable. It begins with one of the kinds above.

_LEAVES = (torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool)
_SPELLED = (float, complex, np.inexact, tuple, frozenset)
_OPAQUE = (type, types.ModuleType, enum.Enum, torch.nn.Module)


def is_plain(x: object) -> bool:
    """Whether its attributes are all there is to it."""
    return (
        type(x).__new__ is object.__new__
        and hasattr(x, "__dict__")
        and not isinstance(x, _OPAQUE)
        and not getattr(x, "__slots__", None)
    ) or type(x) is types.SimpleNamespace


class Parts:
    """The leaves, which are tensors and whole numbers, and the objects that can change."""

    def __init__(self, objects: Sequence[object] = ()) -> None:
        self.leaves: list[Any] = []
        self.objects = list(objects)
        self.constants: list[object] = []  # All else, and the keys of dicts.
        self._numbers = {id(x): n for n, x in enumerate(objects)}
        self._tensors: dict[int, int] = {}
        self._seen: set[int] = set()

    def take(self, x: Any) -> Shape:
        if (type(x) is int and x.bit_length() < 63) or isinstance(x, _LEAVES):
            number = len(self.leaves)
            if isinstance(x, torch.Tensor):
                number = self._tensors.setdefault(id(x), number)
            if number == len(self.leaves):
                self.leaves.append(x)
            return LEAF, number
        if isinstance(x, tuple):
            return TUPLE, type(x), tuple(map(self.take, x))
        if isinstance(x, list | dict) or is_plain(x):
            return self._take_object(x)
        if not isinstance(x, Hashable):
            raise TraceError(f"a partitioned module cannot take or give a {type(x).__name__}")
        return self._take_constant(x)

    def _take_constant(self, x: Any) -> Shape:
        """Some that are equal differ all the same: 1 and True, or 0.0 and -0.0."""
        self.constants.append(x)
        return CONSTANT, type(x), x, repr(x) if isinstance(x, _SPELLED) else None

    def _take_object(self, x: Any) -> Shape:
        number = self._numbers.setdefault(id(x), len(self.objects))
        if number == len(self.objects):
            self.objects.append(x)
        if number in self._seen:
            return SEEN, number
        self._seen.add(number)
        items = x.items() if isinstance(x, dict) else ()
        return (
            OBJECT,
            number,
            type(x),
            tuple((self._take_constant(key), self.take(value)) for key, value in items),
            tuple(map(self.take, x)) if isinstance(x, list) else (),
            tuple((key, self.take(value)) for key, value in getattr(x, "__dict__", {}).items()),
        )


def build(shape: Shape, leaves: Sequence[Any], objects: dict[int, Any]) -> Any:
    """Objects that are in `objects` are filled anew, and the others are made and added to it."""
    kind = shape[0]
    if kind == LEAF:
        return leaves[shape[1]]
    if kind == CONSTANT:
        return shape[2]
    if kind == SEEN:
        return objects[shape[1]]
    if kind == TUPLE:
        values = [build(part, leaves, objects) for part in shape[2]]
        return shape[1]._make(values) if hasattr(shape[1], "_make") else shape[1](values)
    _, number, cls, items, elements, attributes = shape
    if number not in objects:
        objects[number] = cls.__new__(cls)
    x = objects[number]
    pairs = [(key[2], build(part, leaves, objects)) for key, part in items]
    if isinstance(x, list):
        x[:] = [build(part, leaves, objects) for part in elements]
    elif isinstance(x, dict):
        base: Any = OrderedDict if isinstance(x, OrderedDict) else dict  # A subclass may refuse.
        base.clear(x)
        for key, value in pairs:
            base.__setitem__(x, key, value)
    if hasattr(x, "__dict__"):
        state = {key: build(part, leaves, objects) for key, part in attributes}
        vars(x).clear()
        vars(x).update(state)
    return x
