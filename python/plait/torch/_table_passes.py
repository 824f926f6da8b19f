"""The lookups of a forward pass, and the one update that its backward pass makes of them."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from plait import _core, _scope
from plait._cluster import Cluster
from plait._errors import Error
from plait._table import Feature, lower_features


def _route(features: Sequence[Feature]) -> _core.TableBatch:
    return _core.TableBatch.route(lower_features(features, _on_cpu))


def _on_cpu(x: Any) -> object:
    return x.detach().cpu() if isinstance(x, Tensor) else x


def _raise_failed_update(cluster: Cluster) -> None:
    """Once for all that have failed by now."""
    failure = None
    with contextlib.suppress(IndexError):  # Another thread may take the last.
        while cluster._unchecked and cluster._unchecked[0].ready():
            try:
                cluster._unchecked.popleft().shape(None)
            except Error as error:
                failure = failure or error
    if failure is not None:
        raise failure


class Lookup:
    """One that has been started."""

    def __init__(self, features: Sequence[Feature], trains: bool) -> None:
        self.features, self.trains = features, trains
        self.batch = _route(features)
        # Activation checkpointing repeats a forward pass within the backward pass.
        repeats = trains and torch._C._current_graph_task_id() != -1
        self.within = _Gradients.of_this_pass() if repeats else None
        # Its reentrant kind has only read so far, and the other has counted the sightings.
        counted = repeats and torch._C._autograd._top_saved_tensors_default_hooks(True) is not None
        self.batch.start_lookup(counted or not trains, _scope.current.get().deadline)

    def rows(self) -> tuple[Tensor, ...]:
        cluster = self.features[0].table._cluster
        try:
            rows = self.batch.rows()
        except Error:
            with contextlib.suppress(Error):  # This error stands for those.
                _raise_failed_update(cluster)
            raise
        _raise_failed_update(cluster)
        return tuple(map(torch.from_numpy, rows))

    def differentiable_rows(self) -> Sequence[Tensor]:
        if not (self.trains and torch.is_grad_enabled()):
            return self.rows()
        rows: Sequence[Tensor] = _Rows.apply(self, torch.empty(0, requires_grad=True))
        return rows


class _Gradients:
    """Those of one backward pass. A table that it has used twice gets one step, with their sum."""

    _of_pass: ClassVar["weakref.WeakValueDictionary[int, _Gradients]"] = (
        weakref.WeakValueDictionary()
    )

    def __init__(self) -> None:
        self._lookups: list[tuple[Lookup, Sequence[Tensor | None]]] = []
        self._applied = False
        self.scale: float | None = None  # That of a GradScaler.

    @classmethod
    def of_this_pass(cls) -> "_Gradients":
        number = torch._C._current_graph_task_id()
        if (own := cls._of_pass.get(number)) is None:
            own = cls._of_pass[number] = cls()
            torch.autograd.Variable._execution_engine.queue_callback(own._apply)
        return own

    @classmethod
    def add(cls, lookup: Lookup, gradients: Sequence[Tensor | None]) -> None:
        outer = lookup.within
        own = cls.of_this_pass() if outer is None or outer._applied else outer
        own._lookups.append((lookup, gradients))

    def _apply(self) -> None:
        lookups, self._lookups, self._applied = self._lookups, [], True
        groups: dict[tuple[Cluster, int], list[tuple[Feature, Tensor]]] = {}
        for lookup, gradients in lookups:
            for feature, gradient in zip(lookup.features, gradients, strict=True):
                if gradient is not None:
                    key = feature.table._cluster, feature.table.trainers
                    groups.setdefault(key, []).append((feature, gradient.detach()))
        for (cluster, trainers), pairs in groups.items():
            # Synchronous trainers average, as DistributedDataParallel does.
            divisor = trainers * (self.scale or 1)
            shares = [x if divisor == 1 else x / divisor for _, x in pairs]
            if self.scale is not None and not all(x.isfinite().all() for x in shares):
                if trainers == 1:
                    continue
                shares = [torch.zeros_like(x) for x in shares]  # The others wait for this one.
            first = lookups[0][0]
            as_routed = len(lookups) == 1 and len(pairs) == len(first.features)
            batch = first.batch if as_routed else _route([feature for feature, _ in pairs])
            cluster._unchecked.extend(batch.update([*shares], _scope.current.get().deadline))


class _Rows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, lookup: Lookup, _needs_gradient: Tensor) -> tuple[Tensor, ...]:
        ctx.lookup = lookup
        ctx.set_materialize_grads(False)
        return lookup.rows()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[None, None]:
        _Gradients.add(ctx.lookup, gradients)
        return None, None


def _telling_its_pass(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def scale(self: torch.amp.GradScaler, outputs: Any) -> Any:
        def tell(_gradient: Tensor) -> None:
            _Gradients.of_this_pass().scale = self.get_scale()

        scaled = original(self, outputs)
        for loss in tree_leaves(scaled) if self.is_enabled() else ():
            if isinstance(loss, Tensor) and loss.requires_grad:
                loss.register_hook(tell)
        return scaled

    return scale


@functools.cache
def follow_grad_scalers() -> None:
    """Tables have no optimiser here that a scaler could unscale for."""
    kinds: list[Any] = [torch.amp.GradScaler, *torch.amp.GradScaler.__subclasses__()]
    for kind in kinds:
        if "scale" in vars(kind):
            kind.scale = _telling_its_pass(kind.scale)
