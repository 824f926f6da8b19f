"""Modules whose weights are tables. A backward pass updates those, and needs no optimiser."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from plait import _core
from plait._errors import ArgumentError, TraceError
from plait._table import Feature, Table
from plait.torch._device import is_faking
from plait.torch._table_passes import Lookup, follow_grad_scalers

_Self = TypeVar("_Self", bound="_OnTables")
Bags = Tensor | tuple[Tensor, Tensor | None] | tuple[Tensor, Tensor | None, Tensor | None]


def _table(given: object) -> Table:
    if not isinstance(given, Table):
        raise ArgumentError(f"expected a plait.Table, not {given!r}")
    return given


def _kept(x: object) -> Any:
    """A copy, since the backward pass may need it after the program has changed it."""
    if is_faking():
        raise TraceError("a module with tables cannot be captured: call it outside")
    return None if x is None else torch.as_tensor(x).clone()


class _OnTables(nn.Module):
    """Does for tables what a module's methods do for its parameters."""

    def __init__(self) -> None:
        super().__init__()
        self._frozen, self._dtype = False, torch.float32
        follow_grad_scalers()

    def requires_grad_(self: _Self, requires_grad: bool = True) -> _Self:
        """Freezes its tables, or thaws them."""
        self._frozen = not requires_grad
        return self

    def _apply(self: _Self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> _Self:
        self._dtype = fn(torch.empty(0, dtype=self._dtype, device="cpu")).dtype
        return self

    def _trains(self) -> bool:
        return self.training and torch.is_grad_enabled() and not self._frozen


class Embedding(_OnTables):
    """Like `nn.Embedding`, for ids of any shape and value.

    A backward pass updates the table. In `eval()` mode or without gradients, it is only read.
    """

    __module__ = "plait.torch"

    def __init__(self, table: Table) -> None:
        super().__init__()
        self.table = _table(table)

    def extra_repr(self) -> str:
        """Names its table."""
        return f'"{self.table.name}", {self.table.width}'

    @torch._disable_dynamo
    def forward(self, ids: Tensor) -> Tensor:
        """A row for each id."""
        feature = Feature(self.table, _kept(ids))
        lookup = Lookup([feature], self._trains())
        return lookup.differentiable_rows()[0].to(feature.ids.device, self._dtype)


class Prefetched:
    """A batch whose rows are on their way. It serves one call."""

    def __init__(self, owner: "EmbeddingBags", features: dict[str, Feature]) -> None:
        self._owner, self._features = owner, features
        # The gradient of weights needs the single rows, so those are pooled here.
        asked = [Feature(it.table, it.ids) if _learns(it) else it for it in features.values()]
        self._lookup: Lookup | None = Lookup(asked, owner._trains())

    def _take(self, module: "EmbeddingBags") -> dict[str, Tensor]:
        lookup, self._lookup = self._lookup, None
        if lookup is None or module is not self._owner:
            raise ArgumentError("a prefetched batch serves one call of the module that fetched it")
        if module._trains() and not lookup.trains:
            raise ArgumentError("the batch was prefetched without gradients, or in eval() mode")
        with torch.set_grad_enabled(module._trains()):
            rows = lookup.differentiable_rows()
        found = {}
        for (name, it), x in zip(self._features.items(), rows, strict=True):
            pooled = _pooled(it, x.to(it.ids.device)) if _learns(it) else x
            found[name] = pooled.to(it.ids.device, module._dtype)
        return found


def _learns(feature: Feature) -> bool:
    return feature.weights is not None and feature.weights.requires_grad


def _pooled(feature: Feature, rows: Tensor) -> Tensor:
    if feature.pooling != "sum" or feature.weights.shape != feature.ids.shape:
        raise ArgumentError('weights need the mode "sum", and the shape of their ids')
    weighted: Tensor = rows * feature.weights[..., None].float()
    if feature.offsets is None:
        return weighted.sum(-2) if feature.ids.ndim > 1 else weighted
    each = torch.arange(len(rows), device=rows.device)
    return nn.functional.embedding_bag(each, weighted, feature.offsets.long(), mode="sum")


class EmbeddingBags(_OnTables):
    """Like an `nn.EmbeddingBag` for each feature, with one message to each device for all.

    `tables` has each feature's table, and `mode` is "sum" or "mean", or a dict of those. A backward
    pass updates the tables. In `eval()` mode or without gradients, they are only read.
    """

    __module__ = "plait.torch"

    def __init__(self, tables: Mapping[str, Table], mode: str | Mapping[str, str] = "sum") -> None:
        super().__init__()
        self.tables = {name: _table(table) for name, table in tables.items()}
        self.modes = {it: mode.get(it) if isinstance(mode, Mapping) else mode for it in tables}
        for name, own in self.modes.items():
            if own not in ("sum", "mean"):
                raise ArgumentError(f'the mode of "{name}" must be "sum" or "mean", not {own!r}')

    def extra_repr(self) -> str:
        """Names its tables."""
        return ", ".join(f'{name}="{table.name}"' for name, table in self.tables.items())

    def _feature(self, name: str, bags: Bags) -> Feature:
        if name not in self.tables:
            known = _core.suggest(str(name), list(map(str, self.tables)))
            raise ArgumentError(f'there is no feature "{name}"{known}')
        ids, *more = map(_kept, bags if isinstance(bags, tuple | list) else (bags,))
        if len(more) > 2:
            raise ArgumentError(f'"{name}" must be ids, or a tuple of ids, offsets and weights')
        return Feature(self.tables[name], ids, self.modes[name], *more)

    @torch._disable_dynamo
    def prefetch(self, batch: Mapping[str, Bags]) -> Prefetched:
        """Asks for a batch's rows, and gives what to call the module with instead of that batch.

        The rows are as the backward passes so far have left them.
        """
        return Prefetched(self, {name: self._feature(name, it) for name, it in batch.items()})

    @torch._disable_dynamo
    def forward(self, batch: Mapping[str, Bags] | Prefetched) -> dict[str, Tensor]:
        """A row for each bag. A feature is ids, or a tuple of ids, offsets and perhaps weights."""
        return (batch if isinstance(batch, Prefetched) else self.prefetch(batch))._take(self)
