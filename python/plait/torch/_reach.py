"""Finding the Python state that a module's code can reach, so that it is watched.

An attribute is followed only once code that runs has named it. So a module may hold a data set or
a trainer, and pay nothing for it. All is found before the code can change it.
"""

import contextvars
import dataclasses
import functools
import gc
import io
import logging
import operator
import re
import struct
import threading
import types
import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from torch import Tensor, nn

from plait.torch._frames import Owner, owner_of
from plait.torch._moving import own_weights
from plait.torch._symbols import CACHED
from plait.torch._watch import BUFFERS, CONTAINERS, MISSING, Namespace, Watch

# Comparing more than this in each call would cost more than a capture saves.
MOST_BYTES, MOST_ITEMS = 16 << 20, 1 << 18

_ATOMS = frozenset((bool, int, float, complex, str, bytes, type(None)))
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8
# Weights are inputs of a capture. A recurrent layer looks its own up again when they have changed.
REFRESHED = ("_flat_weights", "_flat_weight_refs")
_WEIGHTS = ("_parameters", "_buffers", *REFRESHED)
# What these refer to is all that there is to them.
_WRAPPERS: tuple[type, ...] = (
    *(tuple, frozenset, slice, property, staticmethod, classmethod, functools.partial),
    *(types.MethodType, types.MappingProxyType, types.MethodWrapperType, operator.itemgetter),
    *(type({}.keys()), type({}.values()), type({}.items())),
)
# A call leaves these as it found them, as far as a module's results go.
_HARMLESS = (
    *(re.Pattern, struct.Struct, range, np.dtype, np.generic, np.ufunc),
    *(type(threading.Lock()), type(threading.RLock()), str, int, float, bytes, dataclasses.Field),
)


def _is_python_class(cls: type) -> bool:
    return cls.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE


def _is_pure(builtin: types.BuiltinFunctionType) -> bool:
    return str(builtin.__module__).startswith(("torch", "math", "_operator"))


class Reach:
    def __init__(self, module: nn.Module, arguments: Sequence[object]) -> None:
        """`arguments` are those that the module gets as they are, and the classes of the others."""
        self._module, self._arguments = module, arguments
        self.watch = Watch()
        self.known: dict[int, object] = {}
        self.opaque: set[int] = set()  # Objects whose state is hidden in compiled code.
        self.cached: set[int] = set()  # The code of functions whose results are kept.
        self._obstacle: str | None = None
        self._draws = False  # Whether it reaches a generator of NumPy's that can be seeded.
        self._spawns = False  # Whether it reaches one that others can be derived from.
        self._names: set[str] = {"__call__"}
        self._all_names = False
        self._ran: dict[int, types.CodeType] = {}
        self._spaces: dict[int, Namespace] = {}
        self._objects: list[Namespace] = []  # Those of instances that are no modules.
        self._unnamed: defaultdict[str, list[Namespace]] = defaultdict(list)
        self._idle: defaultdict[int, list[Any]] = defaultdict(list)  # Functions, by their code.
        self._shallow: set[Namespace] = set()  # Those of PyTorch's own Python modules.
        self._pending: list[Any] = []

        parts = list(module.modules())
        for part in parts:
            weights = [vars(part)[name] for name in _WEIGHTS if name in vars(part)]
            self.known.update({id(x): x for x in (*weights, *own_weights(part))})
            for weight in own_weights(part):
                self._open(vars(weight))
        for part in parts:
            space = self._open(vars(part), _WEIGHTS)
            space.watched.update((k, v) for k, v in vars(part).items() if k not in _WEIGHTS)
            space.names = lambda name: True
        classes = list(map(type, parts))
        self.watch.probe("a module's class", lambda: list(map(type, parts)) == classes)
        hooks = [name for name in vars(nn.Module()) if "hooks" in name]
        self.learn(["_modules", *hooks])
        self.follow(*parts, *arguments, nn.functional)
        self.use_globals(vars(nn.modules.module), (f"_global{name}" for name in hooks))

    def renewed(self) -> "Reach":
        """What the same code reaches now."""
        reach = Reach(self._module, self._arguments)
        reach.learn(self._names)
        for code in self._ran.values():
            reach.run(code)
        for space in self._spaces.values():
            if space.wanted and isinstance(space.holder, dict):
                reach.use_globals(space.holder, space.wanted)
        return reach

    def obstacle(self) -> str | None:
        """Why not all that was reached can be watched."""
        if self._draws and not self._names.isdisjoint(("seed", "set_state")):
            return "it seeds NumPy's generator"  # Which may leave the state as it was.
        if self._spawns and not self._names.isdisjoint(("spawn", "jumped")):
            return "it derives a generator from one of NumPy's"  # Which is no draw.
        return self._obstacle

    def follow(self, *things: Any) -> None:
        self._pending += things
        while self._pending:
            x = self._pending.pop()
            if type(x) is str:
                self._learn(x)  # It may be used to look an attribute up.
            elif type(x) not in _ATOMS and x is not MISSING and id(x) not in self.known:
                self.known[id(x)] = x
                self._pending += self._parts(x)

    def learn(self, names: Iterable[str]) -> None:
        self.follow(*names)

    def learn_all(self) -> None:
        """For code that goes through the attributes of an object, whatever they are called."""
        if not self._all_names:
            self._all_names = True
            for space in list(self._objects):
                self._take_all(space)
            self.follow()

    def use_globals(self, table: dict[str, Any], names: Iterable[str]) -> None:
        space = self._spaces.get(id(table)) or self._space(table)
        names = set(names)
        space.wanted |= names
        for name in names & space.present:
            self._take(space, name)
        self.follow()

    def run(self, code: types.CodeType) -> None:
        self._ran[id(code)] = code
        for function in self._idle.pop(id(code), ()):
            self._pending += self._enclosed(function)
        self.follow()

    def _learn(self, name: str) -> None:
        if name not in self._names:
            self._names.add(name)
            for space in self._unnamed.pop(name, ()):
                self._take(space, name)

    def _take(self, space: Namespace, name: str) -> None:
        if name not in space.watched and name not in space.values:
            return
        value = space.watched.get(name, space.values.get(name))
        if space not in self._shallow:
            self._pending.append(space.watched.setdefault(name, value))
        elif isinstance(value, types.ModuleType):
            self._pending.append(value)
        elif callable(value):
            space.watched[name] = value

    def _take_all(self, space: Namespace) -> None:
        space.names = lambda name: True
        for name in space.present:
            self._take(space, name)

    def _space(self, holder: dict[str, Any] | type) -> Namespace:
        self._spaces[id(holder)] = self.watch.namespace(holder)
        return self._spaces[id(holder)]

    def _open(self, holder: Any, but: Iterable[str] = (), shallow: bool = False) -> Namespace:
        """From now on, each of its attributes is followed when it is named."""
        space = self._spaces.get(id(holder)) or self._space(holder)
        if space.names is None:
            space.names = (lambda name: False) if shallow else self._names.__contains__
            self._shallow.update([space] if shallow else [])
            for name in space.present.difference(but):
                if name in self._names:
                    self._take(space, name)
                else:
                    self._unnamed[name].append(space)
        return space

    def _enclosed(self, function: types.FunctionType) -> list[Any]:
        self._open(vars(function))
        cells = [self.watch.attribute(cell, "cell_contents") for cell in function.__closure__ or ()]
        self.watch.attribute(function, "__code__")  # A notebook's autoreload replaces it.
        return cells + [
            self.watch.attribute(function, it) for it in ("__defaults__", "__kwdefaults__")
        ]

    def _parts(self, x: Any) -> Iterator[Any]:
        """Has it watched, and gives what it leads to."""
        kind = type(x)
        if issubclass(kind, type):
            for base in filter(_is_python_class, x.__mro__):
                if owner_of(base.__module__) is not Owner.TRACER:
                    self._open(base)
        elif issubclass(kind, types.ModuleType):
            name = vars(x).get("__name__")
            yield np.random.mtrand._rand if name == "numpy.random" else None
            if name not in ("sys", "builtins"):
                self._open(vars(x), shallow=owner_of(name) in (Owner.LAYERS, Owner.TRACER))
        elif kind is types.FunctionType:
            if vars(x):
                self._open(vars(x))
            if id(x.__code__) in self._ran:
                yield from self._enclosed(x)
            else:
                self._idle[id(x.__code__)].append(x)
        elif kind is types.BuiltinFunctionType:
            yield None if isinstance(x.__self__, types.ModuleType) else x.__self__
        elif issubclass(kind, Tensor):
            # Each call reads its values anew.
            self.watch.probe("a tensor", lambda: (x.shape, x.dtype, x.requires_grad))
        elif issubclass(kind, logging.Logger):
            self.watch.probe(
                "a logger", lambda: (x.level, x.getEffectiveLevel(), x.disabled, x.manager.disable)
            )
            yield kind
        elif issubclass(kind, np.void):
            self.watch.row(x)
            yield from x.item() if x.dtype.hasobject else ()
        elif issubclass(kind, _HARMLESS):
            yield kind
        elif owner_of(kind.__module__) is not Owner.TRACER:
            yield from self._contents(x, kind)
            if kind is not OrderedDict:  # A module has a dozen, and none has attributes.
                yield from self._attributes(x, kind)

    def _contents(self, x: Any, kind: type) -> Iterator[Any]:
        """What a builtin type holds."""
        if issubclass(kind, CONTAINERS):
            if len(x) > MOST_ITEMS:
                self._obstacle = f"it uses a {kind.__name__} of {len(x)} items"
            else:
                yield from self.watch.container(x)
        elif issubclass(kind, BUFFERS):
            if (size := getattr(x, "nbytes", None) or len(bytes(x))) > MOST_BYTES:
                self._obstacle = f"it uses an array of {size} bytes, which could be a buffer"
            else:
                self.watch.buffer(x)
                yield from x.flat if getattr(x, "dtype", None) == np.object_ else ()
        elif issubclass(kind, _WRAPPERS):
            inner = x.func if issubclass(kind, functools.partial) else None
            if type(inner) is types.BuiltinFunctionType and not _is_pure(inner):
                self._obstacle = f"it uses {x!r}"  # That call would not be seen.
            yield from gc.get_referents(x)
        elif issubclass(kind, weakref.ref):
            yield weakref.ref.__call__(x)
        elif kind is contextvars.ContextVar:
            yield self.watch.variable(x)
        elif kind in (operator.attrgetter, operator.methodcaller):
            yield from re.findall(r"\w+", repr(x))
        elif kind is CACHED:
            yield from self._kept(x)
            yield x.__wrapped__
        elif issubclass(kind, np.random.SeedSequence):
            self._spawns = True
        elif issubclass(kind, np.random.Generator):
            yield x.bit_generator
        elif issubclass(kind, np.random.RandomState):
            self._draws = True
            self.watch.generator(lambda: x.get_state(legacy=False), x.set_state)
        elif issubclass(kind, np.random.BitGenerator):
            self._spawns = True
            self.watch.generator(lambda: x.state, functools.partial(setattr, x, "state"))
        elif not all(map(_is_python_class, kind.__mro__[:-1])):
            if hasattr(kind, "__next__") and not issubclass(kind, io.IOBase):
                self._obstacle = f"it uses an iterator, a {kind.__name__}"
            self.opaque.add(id(x))

    def _kept(self, function: Any) -> Iterator[Any]:
        """The results in an `lru_cache`. Only the collector is told of them."""
        info = function.cache_info()
        if info.maxsize == 0:
            return
        self.cached.add(id(getattr(function.__wrapped__, "__code__", None)))
        if info.currsize > MOST_ITEMS:
            self._obstacle = f"it uses a cache of {info.currsize} items"
            return
        parts = [it for it in gc.get_referents(function) if it is not vars(function)]
        table = next(it for it in reversed(parts) if type(it) is dict)
        self.watch.cache(table)
        others = {id(table), *map(id, table)}
        for x in table.values() if info.maxsize is None else parts:
            if type(x) not in _ATOMS and (info.maxsize is None or id(x) not in others):
                yield x

    def _attributes(self, x: Any, kind: type) -> Iterator[Any]:
        yield kind
        for base in filter(_is_python_class, kind.__mro__):
            for name, member in vars(base).items():
                if type(member) is types.MemberDescriptorType:
                    yield self.watch.attribute(x, name)
        if issubclass(kind, threading.local):
            yield self.watch.probe("a variable", lambda: vars(x))
        elif any("__dict__" in vars(base) for base in kind.__mro__):
            space = self._open(object.__getattribute__(x, "__dict__"))
            if not issubclass(kind, nn.Module):
                self.watch.attribute(x, "__class__")
                self.watch.probe("an object", lambda: object.__getattribute__(x, "__dict__"))
                self._objects.append(space)
                if self._all_names:
                    self._take_all(space)
