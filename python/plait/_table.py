"""Tables of rows by id, which workers keep and update for all their clients."""

import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from plait import _core, _scope
from plait._cluster import Cluster, current_cluster, encoded
from plait._errors import ArgumentError, TraceError
from plait._handle import Handle, literal
from plait._operand import Operand
from plait._trace import current_trace

_POOLINGS = (None, "sum", "mean")
_WHOLES = ("width", "seed", "admit_after", "forget_after", "trainers")


def _number(option: str, value: object) -> int | float:
    whole = option in _WHOLES
    if not isinstance(value, bool):
        if whole and isinstance(value, numbers.Integral) and -(2**63) <= int(value) < 2**63:
            return int(value)
        if not whole and isinstance(value, numbers.Real) and math.isfinite(value):
            return float(value)
    raise ArgumentError(
        f"{option} must be a {'whole' if whole else 'finite'} number, not {value!r}"
    )


def _outside_functions(what: str) -> None:
    if current_trace() is not None:
        raise TraceError(f"{what} inside a function, which is traced only once: do it outside")


class Table:
    """Rows of float32 by any 64-bit id, sharded over the CPUs that match `devices`.

    It belongs to its workers, and all clients that ask for the name share it. If it exists, it must
    agree with each option that is given, except `lr`. The manual has their meanings and defaults.
    """

    __module__ = "plait"
    __slots__ = ("__weakref__", "_cluster", "_name", "_native", "_options")

    def __init__(
        self,
        name: str,
        width: int | None = None,
        *,
        devices: str = "",
        optimizer: str | None = None,
        lr: float | None = None,
        seed: int | None = None,
        init_scale: float | None = None,
        admit_after: int | None = None,
        forget_after: int | None = None,
        trainers: int | None = None,
        eps: float | None = None,
        initial_accumulator: float | None = None,
        betas: tuple[float, float] | None = None,
        l1: float | None = None,
        l2: float | None = None,
    ) -> None:
        _outside_functions("a table cannot be opened")
        if betas is not None and np.shape(betas) != (2,):
            raise ArgumentError(f"betas must be two numbers, not {betas!r}")
        if forget_after == 0:
            raise ArgumentError("forget_after must be at least 1, or None for never")
        beta1, beta2 = (None, None) if betas is None else betas
        given = {"width": width, "seed": seed, "admit_after": admit_after, "trainers": trainers}
        reals = {"lr": lr, "init_scale": init_scale, "eps": eps, "l1": l1, "l2": l2}
        reals |= {"initial_accumulator": initial_accumulator, "beta1": beta1, "beta2": beta2}
        options: dict[str, object] = {
            option: _number(option, value)
            for option, value in {**given, **reals, "forget_after": forget_after}.items()
            if value is not None
        }
        options["devices"] = _core.within(devices or _scope.current.get().device, "")
        if optimizer is not None:
            options["optimizer"] = str(optimizer)
        self._cluster = current_cluster()
        self._native = self._cluster._native.table(encoded(name), options)
        self._name, self._options = name, self._native.options()

    @property
    def name(self) -> str:
        """What all its clients call it."""
        return self._name

    @property
    def width(self) -> int:
        """The number of values in a row."""
        return int(self._options["width"])

    @property
    def trainers(self) -> int:
        """How many clients' updates are summed before they are applied."""
        return int(self._options["trainers"])

    @property
    def devices(self) -> list[str]:
        """The device of each shard."""
        return self._native.devices()

    @property
    def lr(self) -> float:
        """The learning rate, for all clients. Setting it takes effect after the updates so far."""
        _outside_functions("a table's learning rate cannot be read")
        return self._native.lr()

    @lr.setter
    def lr(self, lr: float) -> None:
        _outside_functions("a table's learning rate cannot be set")
        self._native.set_lr(_number("lr", lr))

    def __len__(self) -> int:
        _outside_functions("a table's rows cannot be counted")
        return self._native.size()

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f'<plait.Table "{self.name}" of width {self.width} on {len(self.devices)} devices>'

    def __reduce__(self) -> NoReturn:
        raise ArgumentError("a table cannot be pickled or copied: open it by its name, or save it")

    def lookup(
        self,
        ids: Any,
        pooling: str | None = None,
        offsets: Any = None,
        weights: Any = None,
        *,
        read_only: bool = False,
    ) -> Any:
        """`plait.lookup` of one `Feature`."""
        return lookup([Feature(self, ids, pooling, offsets, weights)], read_only=read_only)[0]

    def update(
        self,
        ids: Any,
        gradients: Any,
        pooling: str | None = None,
        offsets: Any = None,
        weights: Any = None,
    ) -> Any:
        """`plait.update` of one `Feature`."""
        return update([Feature(self, ids, pooling, offsets, weights)], [gradients])


class Feature(NamedTuple):
    """Some ids of a table. With a `pooling` of "sum" or "mean", each bag of them gives one row.

    The bags start at `offsets`, or else are the last of several axes, or else are single ids.
    `weights`, one for each id, go with "sum".
    """

    table: Table
    ids: Any
    pooling: str | None = None
    offsets: Any = None
    weights: Any = None


Feature.__module__ = "plait"


def _tensor(value: Any) -> Any:
    """A plain number would take its type from the other operands, and [] would be of reals."""
    if value is None or isinstance(value, Operand) or hasattr(value, "__dlpack__"):
        return value
    array = np.asarray(literal(value))
    return array if array.size else array.astype(np.int64)


def lower_features(
    features: Sequence[Feature], lower: Callable[[Any], object]
) -> "_core._Features":
    """As the extension takes them. `lower` does that for one tensor."""

    def one(value: Any) -> object:
        return None if value is None else lower(_tensor(value))

    lowered = []
    for feature in features:
        if not isinstance(feature, tuple) or not isinstance(feature[0], Table) or len(feature) < 2:
            raise ArgumentError(f"expected a plait.Feature, or a table and ids, not {feature!r}")
        table, ids, pooling, offsets, weights = Feature(*feature)
        if pooling not in _POOLINGS:
            raise ArgumentError(f'pooling must be "sum", "mean" or None, not {pooling!r}')
        if ids is None:
            raise ArgumentError(f'the ids for the table "{table.name}" are None')
        lowered.append(
            (table._native, one(ids), _POOLINGS.index(pooling), one(offsets), one(weights))
        )
    return lowered


def _at_once(value: Any) -> object:
    return value._native if isinstance(value, Handle) else literal(value)


def _cluster_of(features: Sequence[Feature]) -> Cluster:
    return features[0][0]._cluster


def lookup(features: Sequence[Feature], *, read_only: bool = False) -> list[Any]:
    """The rows of each feature, for which each device is asked once.

    `read_only` adds no row, counts no sighting, and keeps no row from being forgotten. An id that
    has no row gives what its new row would be.
    """
    device, deadline, trace = _scope.current.get()
    if trace is not None:
        given = lower_features(features, trace.lower)
        return trace.wrap(_core.add_lookup(trace.builder, given, bool(read_only), device))
    rows = _core.lookup(lower_features(features, _at_once), bool(read_only), device, deadline)
    return [Handle(_cluster_of(features), native) for native in rows]


def update(features: Sequence[Feature], gradients: Sequence[Any]) -> Any:
    """One step of each table's optimiser, with a gradient for what `lookup` gives each feature.

    The gradients of equal ids are summed first. It gives an empty tensor, whose `wait()` raises a
    failure.
    """
    device, deadline, trace = _scope.current.get()
    lower = _at_once if trace is None else trace.lower
    given, natives = lower_features(features, lower), [lower(_tensor(it)) for it in gradients]
    if trace is not None:
        return trace.wrap([_core.add_update(trace.builder, given, natives, device)])[0]
    done = _core.update(given, natives, device, deadline)
    return Handle(_cluster_of(features), done)
