"""A snapshot of Python state, which tells whether that has changed and can put it back."""

import array
import contextvars
import functools
import operator
import pickle
import types
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator, Mapping
from itertools import chain, compress, count, repeat
from typing import Any, NamedTuple

import numpy as np

MISSING: Any = object()
CONTAINERS = (list, dict, set, deque)
BUFFERS = (np.ndarray, bytearray, array.array)
_BY_VALUE = (bool, int, str, bytes)


def _views(container: Any) -> list[Any]:
    """They show what it holds at the time, whatever methods a subclass has."""
    if not isinstance(container, dict):
        return [container]
    base: Any = OrderedDict if isinstance(container, OrderedDict) else dict
    return [base.keys(container), base.values(container)]


def _contents(container: Any) -> list[Any]:
    return list(chain.from_iterable(_views(container)))


def _refill(container: Any, contents: list[Any]) -> None:
    base: Any = next(it for it in (OrderedDict, *CONTAINERS) if isinstance(container, it))
    base.clear(container)
    if isinstance(container, dict):
        for key, value in zip(contents, contents[len(contents) // 2 :], strict=False):
            base.__setitem__(container, key, value)
    else:
        (base.update if base is set else base.extend)(container, contents)


def _bytes_of(buffer: Any) -> tuple[Any, ...]:
    if isinstance(buffer, np.ndarray):
        return buffer.shape, buffer.dtype, np.ndarray.tobytes(buffer)
    return (bytes(buffer),)


def _overwrite(buffer: Any, was: Any) -> None:
    buffer[... if isinstance(buffer, np.ndarray) else slice(None)] = was


def _assign(holder: Any, name: str, value: Any) -> None:
    """It passes by the holder's own `__setattr__`."""
    base: Any = type if isinstance(holder, type) else object
    if isinstance(holder, dict):
        holder.pop(name) if value is MISSING else holder.update({name: value})
    elif value is MISSING:
        base.__delattr__(holder, name)
    else:
        base.__setattr__(holder, name, value)


class Namespace:
    """The attributes of an object or a class, or the globals of a module."""

    def __init__(self, holder: dict[str, Any] | type) -> None:
        self.holder = holder
        self.values: Mapping[str, Any] = vars(holder) if isinstance(holder, type) else holder
        self.present = frozenset(self.values)
        self.watched: dict[str, Any] = {}
        # A name that is new matters if it is among the first, or passes the second.
        self.wanted: set[str] = set()
        self.names: Callable[[str], bool] | None = None

    def added(self) -> list[str]:
        new = self.values.keys() - self.present
        return [name for name in new if name in self.wanted or (self.names and self.names(name))]


class Change(NamedTuple):
    what: str
    now: object
    put_back: Callable[[], object]


class _Probe(NamedTuple):
    what: str
    read: Callable[[], Any]
    was: Any
    write: Callable[[Any], object]


class Watch:
    """What is added to it is remembered as it is then."""

    def __init__(self) -> None:
        self._namespaces: list[Namespace] = []
        self._containers: dict[int, tuple[Any, list[Any]]] = {}
        self._probes: list[_Probe] = []
        self._attributes: list[tuple[object, str, _Probe]] = []  # Those of the probes that exist.
        self._generators: list[_Probe] = []
        self._caches: list[dict[Any, Any]] = []

    def namespace(self, holder: dict[str, Any] | type) -> Namespace:
        self._namespaces.append(Namespace(holder))
        return self._namespaces[-1]

    def container(self, container: Any) -> list[Any]:
        """Gives what it holds."""
        return self._containers.setdefault(id(container), (container, _contents(container)))[1]

    def buffer(self, buffer: Any) -> None:
        was = buffer.copy() if isinstance(buffer, np.ndarray) else buffer[:]
        self.probe("an array", lambda: _bytes_of(buffer), lambda _: _overwrite(buffer, was))

    def row(self, row: Any) -> None:
        """A structured scalar of NumPy's, which is a view of its array."""
        was = row.copy()

        def put_back(_: object) -> None:
            for name in row.dtype.names or ():
                row[name] = was[name]

        self.probe("an array", row.tobytes, put_back)

    def cache(self, table: dict[Any, Any]) -> None:
        """It may grow. A capture holds while the entries that it left there stay."""
        self._caches.append(table)

    def generator(self, read: Callable[[], Any], write: Callable[[Any], object]) -> None:
        """One of NumPy's. A draw is a change, but a capture that drew nothing outlasts it."""
        was, what = read(), "the state of NumPy's generator"

        def pickled() -> bytes:
            return pickle.dumps(read())

        self._generators.append(_Probe(what, pickled, pickled(), lambda _: write(was)))

    def attribute(self, holder: object, name: str) -> Any:
        """For one that is in no namespace, like a slot or the contents of a cell."""

        def read() -> Any:
            try:
                return object.__getattribute__(holder, name)
            except (AttributeError, ValueError):
                return MISSING

        value = self.probe("a variable", read, functools.partial(_assign, holder, name))
        if value is not MISSING:
            self._attributes.append((holder, name, self._probes[-1]))
        return value

    def variable(self, variable: contextvars.ContextVar[Any]) -> Any:
        try:
            was = variable.get()
        except LookupError:
            return self.probe(variable.name, lambda: variable.get(MISSING))
        return self.probe(variable.name, lambda: variable.get(was), variable.set)

    def probe(self, what: str, read: Callable[[], Any], write: Callable[[Any], object] = id) -> Any:
        self._probes.append(_Probe(what, read, value := read(), write))
        return value

    def _same(self, now: Any, was: Any, depth: int = 8) -> bool:
        if now is was:
            return True
        kind = type(was)
        if type(now) is not kind or depth == 0:
            return False
        if issubclass(kind, np.void):
            return False  # An equal row is a view of other memory.
        if kind in _BY_VALUE or kind is types.MethodType:
            return bool(now == was)
        if kind in (float, complex) or isinstance(was, np.generic):
            return repr(now) == repr(was)  # Unlike `==`, this is right for -0.0 and nan.
        if kind in CONTAINERS and id(was) in self._containers:
            now, was = _contents(now), self._containers[id(was)][1]
        elif not isinstance(was, tuple):
            return False
        pairs = zip(now, was, strict=False)
        return len(now) == len(was) and all(self._same(a, b, depth - 1) for a, b in pairs)

    def changes(self) -> Iterator[Change]:
        for space in self._namespaces:
            for name, was in (space.watched | dict.fromkeys(space.added(), MISSING)).items():
                if not self._same(now := space.values.get(name, MISSING), was):
                    yield Change(name, now, functools.partial(_assign, space.holder, name, was))
        for container, was in self._containers.values():
            if not self._same(now := tuple(_contents(container)), tuple(was)):
                put_back = functools.partial(_refill, container, was)
                yield Change(f"a {type(container).__name__}", now, put_back)
        for what, read, was, write in self._probes + self._generators:
            if not self._same(now := read(), was):
                yield Change(what, now, functools.partial(write, was))

    def undo(self) -> None:
        for change in list(self.changes()):
            change.put_back()

    def checker(self) -> Callable[[], bool]:
        """A function that tells whether all is as it was. Its long loops run in C."""
        spaces = self._namespaces
        holders = [space.values for space in spaces for _ in space.watched]
        names = [name for space in spaces for name in space.watched]
        views = [view for container, _ in self._containers.values() for view in _views(container)]
        lengths = list(map(len, views))
        filled = list(compress(views, lengths))
        expected = [value for space in spaces for value in space.watched.values()]
        expected += [value for _, contents in self._containers.values() for value in contents]
        entries = [(table, list(table), list(table.values())) for table in self._caches if table]
        owners, fields = [it[0] for it in self._attributes], [it[1] for it in self._attributes]
        expected += [probe.was for _, _, probe in self._attributes]
        quick = {id(probe) for _, _, probe in self._attributes}
        probes = [it for it in self._probes if id(it) not in quick]
        tables: list[Any] = [space.values for space in spaces]

        def outlines() -> tuple[list[int], list[object]]:
            """A new name comes last, so this changes with the set of names."""
            return list(map(len, tables)), list(map(next, map(reversed, filter(None, tables))))

        known = None

        def holds() -> bool:
            nonlocal known
            if (now := outlines()) != known:
                if any(space.added() for space in spaces):
                    return False
                known = now
            if list(map(len, views)) != lengths:
                return False
            for table, keys, kept in entries:
                if any(map(operator.is_not, map(table.get, keys, repeat(MISSING)), kept)):
                    return False
            try:
                values = [*map(operator.getitem, holders, names), *chain.from_iterable(filled)]
                values += map(object.__getattribute__, owners, fields)
            except (KeyError, AttributeError, ValueError):
                return False
            others = compress(count(), map(operator.is_not, values, expected))
            return all(self._same(values[n], expected[n]) for n in others) and all(
                self._same(it.read(), it.was) for it in probes
            )

        return holds
