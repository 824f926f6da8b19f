"""A module's trace for one kind of arguments, ready to be called."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from plait._errors import ArgumentError
from plait.torch import _device, _structure
from plait.torch._encoding import Slots, compiled
from plait.torch._plan import Filled, Plan
from plait.torch._recorder import Value, View, storage_of
from plait.torch._tracing import Backward, Trace


class _Look(NamedTuple):
    """A view, whose layout has been encoded."""

    value: Value
    layout: bytes

    @staticmethod
    def of(view: View, slots: Slots) -> "_Look":
        return _Look(view.value, slots.layout(view.layout))

    def at(self, whole: Tensor, filled: Filled) -> Tensor:
        tensor: Tensor = _device.native().view(whole, self.layout, filled.packed)
        return tensor


def _as_traced(x: Tensor) -> Tensor:
    """Row-major from the start of a storage, with no lazy conjugation."""
    if not x.is_cpu and not _device.is_remote(x):
        x = x.cpu()
    plain = x.is_contiguous() and not (x.storage_offset() or x.is_conj() or x.is_neg())
    return x if plain else torch.empty_like(x, memory_format=torch.contiguous_format).copy_(x)


class _Reverse:
    """A backward pass."""

    def __init__(self, name: str, backward: Backward, slots: Slots) -> None:
        self.tangents = backward.tangents
        self.gradients = [view and _Look.of(view, slots) for view in backward.gradients]
        wanted = [look.value for look in self.gradients if look]
        self.plan = Plan(f"{name}.backward", backward.steps, wanted, slots)


class Capture:
    def __init__(self, name: str, trace: Trace, weights: int) -> None:
        slots = Slots()
        self._weights = weights
        self._initial = [view.value for view in trace.initial]
        self._constants = trace.recorder.constants
        self._shape = trace.shape
        self._writes = {
            n: _Look.of(now, slots)
            for n, now in enumerate(trace.final)
            if now.value is not self._initial[n]
        }
        # Each leaf of the results is fixed, a slot, an input, or made.
        self._fixed = [slots.fixed(x) for x in trace.results]
        self._slots: dict[int, int] = {}
        self._passed: dict[int, int] = {}
        self._made: dict[int, _Look] = {}
        self._aliases: dict[int, int] = {}  # The input whose storage one that is made has.
        inputs = {id(x): n for n, x in enumerate(trace.inputs)}
        for n, x in enumerate(self._fixed):
            if id(x) in inputs:
                self._passed[n] = inputs[id(x)]
            elif n in trace.views:
                self._made[n] = _Look.of(trace.views[n], slots)
                if storage_of(x) in trace.owners:
                    self._aliases[n] = trace.owners[storage_of(x)]
            elif isinstance(x, torch.SymInt | torch.SymFloat | torch.SymBool):
                self._slots[n] = slots.number(x)
            else:
                continue
            self._fixed[n] = None
        self._reverses = [_Reverse(name, backward, slots) for backward in trace.backwards]
        tangents = {value for reverse in self._reverses for value in reverse.tangents.values()}
        needs = (value for reverse in self._reverses for value in reverse.plan.needs)
        self._saved = [value for value in dict.fromkeys(needs) if value not in tangents]
        looks = (*self._made.values(), *self._writes.values())
        self._plan = Plan(name, trace.steps, [*(it.value for it in looks), *self._saved], slots)
        self._fill = slots.filler(trace.sources, trace.symbols)
        guards = trace.shapes.produce_guards_expression(trace.sources, ignore_static=False)
        self.fits = compiled(
            (guards or "True").replace("L['", "(").replace("']", ")"), len(trace.sources)
        )

    def _bind(self, inputs: Sequence[Tensor]) -> dict[Value, Tensor]:
        weights, arguments = inputs[: self._weights], inputs[self._weights :]
        values = dict(zip(self._initial, [*weights, *map(_as_traced, arguments)], strict=True))
        snapshot = _device.native().snapshot
        for value, constant in self._constants.items():
            # A result that views it must not be a way to write to it.
            values[value] = snapshot(_as_traced(constant))
        if self._writes:
            storages = [storage_of(values[value]) for value in self._initial]
            if any(storages.count(storages[n]) > 1 for n in self._writes):
                raise ArgumentError("the module writes to an input that shares memory with another")
        return values

    def forward(
        self, filled: Filled, inputs: Sequence[Tensor]
    ) -> tuple[list[Tensor], list[Tensor]]:
        """The tensors that it makes, and those that its backward pass needs."""
        native = _device.native()
        values = self._bind(inputs)
        self._plan.run(filled, values)
        saved = [native.snapshot(values[value]) for value in self._saved]
        for n, look in self._writes.items():
            given = values[self._initial[n]]
            if _device.is_remote(given):
                native.rebind(given, values[look.value])
            else:
                given.copy_(look.at(values[look.value], filled))
            if given is not inputs[n]:
                inputs[n].copy_(given)
        sources = {n: self._initial[owner] for n, owner in self._aliases.items()}
        made = [it.at(values[sources.get(n, it.value)], filled) for n, it in self._made.items()]
        return made, saved

    def differentiable(self) -> list[bool]:
        return [n in self._reverses[-1].tangents for n in self._made]

    def backward(
        self, filled: Filled, saved: Sequence[Tensor], given: Sequence[Any], blanks: Sequence[Any]
    ) -> list[Tensor | None]:
        """`given` has a gradient or None for each tensor made, and `blanks` how to make zeros."""
        present = {n: x for n, x in zip(self._made, given, strict=True) if x is not None}
        reverse = next(it for it in self._reverses if present.keys() <= it.tangents.keys())
        values = dict(zip(self._saved, saved, strict=True))
        for n, (shape, dtype, device) in zip(self._made, blanks, strict=True):
            if n in reverse.tangents:
                x = present[n] if n in present else torch.zeros(shape, dtype=dtype, device=device)
                values[reverse.tangents[n]] = _as_traced(x)
        reverse.plan.run(filled, values)
        # Two gradients may be one value, but autograd adds to each in place.
        snapshot = _device.native().snapshot
        return [
            look and look.at(snapshot(values[look.value]), filled) for look in reverse.gradients
        ]

    def call(self, sources: Sequence[int], inputs: Sequence[Tensor], objects: list[Any]) -> Any:
        filled = Filled(*self._fill(*sources))
        if self._reverses:
            made = _Differentiated.apply(self, filled, *inputs)
        else:
            with torch.no_grad():
                made, _ = self.forward(filled, inputs)
        leaves = list(self._fixed)
        for n, tensor in zip(self._made, made, strict=True):
            leaves[n] = tensor
        for n, slot in self._slots.items():
            leaves[n] = filled.numbers[slot]
        for n, number in self._passed.items():
            leaves[n] = inputs[number]
        return _structure.build(self._shape, leaves, dict(enumerate(objects)))[0]

    def explain(self, sources: Sequence[int], inputs: Sequence[Tensor]) -> str:
        with torch.no_grad():
            return self._plan.explain(Filled(*self._fill(*sources)), self._bind(inputs))


class _Differentiated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, capture: Capture, filled: Filled, *inputs: Tensor) -> tuple[Tensor, ...]:
        made, saved = capture.forward(filled, inputs)
        ctx.capture, ctx.filled = capture, filled
        ctx.devices = [x.device for x in inputs]
        ctx.blanks = [(x.shape, x.dtype, x.device) for x in made]
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)
        pairs = zip(made, capture.differentiable(), strict=True)
        ctx.mark_non_differentiable(*(x for x, differentiable in pairs if not differentiable))
        return tuple(made)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        found = ctx.capture.backward(ctx.filled, ctx.saved_tensors, given, ctx.blanks)
        pairs = zip(found, ctx.devices, strict=True)
        return None, None, *(None if x is None else x.to(device) for x, device in pairs)
