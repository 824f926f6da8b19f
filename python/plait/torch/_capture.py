"""A module's trace for one kind of arguments, ready to be called."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from plait._errors import ArgumentError, TraceError
from plait.torch import _accumulation, _attributes, _autocast, _device, _results, _structure
from plait.torch._encoding import Slots, compiled
from plait.torch._observer import ASK_LAYOUT, Observer, Unrepeatable
from plait.torch._plan import Filled, Plan
from plait.torch._recorder import Layout, UncapturableError, Value, View, storage_of
from plait.torch._tracing import Trace, explained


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


def _is_as_traced(x: Tensor) -> bool:
    """Row-major from the start of a storage, with no lazy conjugation."""
    return x.is_contiguous() and not (x.storage_offset() or x.is_conj() or x.is_neg())


def _as_traced(x: Tensor) -> Tensor:
    if not x.is_cpu and not _device.is_remote(x):
        x = x.cpu()
    if _is_as_traced(x):
        return x
    return torch.empty_like(x, memory_format=torch.contiguous_format).copy_(x)


class _Reverse:
    """The backward pass from some of the results. For the weights in `summed` it may add itself."""

    def __init__(
        self,
        name: str,
        trace: Trace,
        ends: tuple[int, ...],
        autocast: torch.dtype | None = None,
        summed: tuple[int, ...] = (),
    ) -> None:
        backward, slots = trace.differentiate(ends, autocast), Slots()
        self.holds = backward.holds or (lambda: True)
        self._tangents = backward.tangents
        self._gradients = [_Look.of(view, slots) if view else None for view in backward.gradients]
        makers = {step.outputs[0]: step for step in backward.steps}
        self._additions = {}
        for n in summed:
            view = backward.gradients[n]
            step = makers.get(view.value) if view else None
            if view and step and (found := _accumulation.addition(step, view, slots)):
                self._additions[n] = found.add, [_Look.of(it, slots) for it in found.operands]
                self._gradients[n] = None
        wanted = [look.value for look in self._gradients if look]
        wanted += [look.value for _, looks in self._additions.values() for look in looks]
        self._plan = Plan(f"{name}.backward", backward.steps, wanted, slots, True)
        self._fill = slots.filler(trace.sources, trace.symbols)
        self.fits = compiled(trace.guard(), len(trace.sources))
        tangents = set(self._tangents.values())
        self.needs = dict.fromkeys(value for value in self._plan.needs if value not in tangents)

    def run(
        self,
        sources: Sequence[int],
        values: dict[Value, Tensor],
        given: dict[int, Tensor],
        totals: dict[int, Tensor],
    ) -> list[Tensor | None]:
        filled = Filled(*self._fill(*sources))
        values.update({value: _as_traced(given[n]) for n, value in self._tangents.items()})
        self._plan.run(filled, values)

        # Two gradients may be one value, but autograd adds to each in place.
        def own(look: _Look) -> Tensor:
            return look.at(_device.native().snapshot(values[look.value]), filled)

        for n, (add, looks) in self._additions.items():
            _accumulation.defer(add, totals[n], *map(own, looks))
        return [own(it) if it else None for it in self._gradients]


class Capture:
    def __init__(self, name: str, trace: Trace, weights: int) -> None:
        # That from all results says what to save. Others are traced when they are first needed.
        self._reverses: dict[object, _Reverse] = {}
        self._saved: list[Value] = []
        if trace.ends:
            self._reverses[trace.ends, None, ()] = whole = _Reverse(name, trace, trace.ends)
            self._saved += whole.needs
        self._name, self._trace = name, trace if trace.ends else None
        slots = Slots()
        self.weights = weights
        self._initial = [view.value for view in trace.initial]
        self._constants = dict(trace.recorder.constants)
        self._shape = trace.shape
        self._writes = {
            n: _Look.of(now, slots)
            for n, now in enumerate(trace.final)
            if now.value is not self._initial[n]
        }
        # Each leaf of the results is fixed, a slot, an input, made, or a view of one that is.
        self._fixed = [slots.fixed(x) for x in trace.results]
        self._slots: dict[int, int] = {}
        self._passed: dict[int, int] = {}
        self._derived: dict[int, tuple[int, bytes]] = {}  # Its base, and its layout.
        self._made: dict[int, _Look] = {}
        self._aliases: dict[int, int] = {}  # The input whose storage one that is made has.
        inputs = {id(x): n for n, x in enumerate(trace.inputs)}
        for n, x in enumerate(self._fixed):
            if id(x) in inputs:
                self._passed[n] = inputs[id(x)]
            elif n in trace.derived:
                self._derived[n] = trace.derived[n], slots.layout(Layout.of(x))
            elif n in trace.views:
                self._made[n] = _Look.of(trace.views[n], slots)
                if storage_of(x) in trace.owners:
                    self._aliases[n] = trace.owners[storage_of(x)]
            elif isinstance(x, torch.SymInt | torch.SymFloat | torch.SymBool):
                self._slots[n] = slots.number(x)
            else:
                continue
            self._fixed[n] = None
        self._derived = {n: self._derived[n] for n in trace.derived}  # Each after its base.
        looks = (*self._made.values(), *self._writes.values())
        self._plan = Plan(
            name, trace.steps, [*(it.value for it in looks), *self._saved], slots, False
        )
        self._fill = slots.filler(trace.sources, trace.symbols)
        self.fits = compiled(trace.guard(), len(trace.sources))
        self.differentiable = [n in trace.ends for n in self._made]
        places = {n: place for place, n in enumerate(self._made)}
        self._feeds = {
            places[n]: fed
            for n, others in trace.feeds.items()
            if (fed := frozenset(places[m] for m in others if m in places))
        }
        calls = trace.observer.layout_calls
        writes_argument = any(n >= weights for n in self._writes)
        self._minds_layouts = bool(calls & ASK_LAYOUT or (calls and writes_argument))

    def takes(self, inputs: Sequence[Tensor]) -> bool:
        """False if the module could tell these from the row-major tensors that it was given."""
        return not self._minds_layouts or all(map(_is_as_traced, inputs[self.weights :]))

    def _bind(self, inputs: Sequence[Tensor]) -> dict[Value, Tensor]:
        weights, arguments = inputs[: self.weights], inputs[self.weights :]
        values = dict(zip(self._initial, [*weights, *map(_as_traced, arguments)], strict=True))
        snapshot = _device.native().snapshot
        for value, constant in self._constants.items():
            # A result that views it must not be a way to write to it.
            values[value] = snapshot(_as_traced(constant))
        if self._writes:
            storages = [storage_of(x) for x in inputs]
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

    def inner(self, made: Sequence[Tensor]) -> _results.Inner | None:
        return _results.Inner(self._name, self._feeds, made) if self._feeds else None

    def _reverse(
        self, ends: tuple[int, ...], autocast: torch.dtype | None, summed: tuple[int, ...]
    ) -> _Reverse:
        """Traces a backward pass when it is too late to run the forward pass op by op."""
        trace = self._trace
        assert trace is not None
        trace.observer = Observer(trace.observer.reach.renewed())
        with explained(trace.module):
            try:
                return _Reverse(self._name, trace, ends, autocast, summed)
            except Unrepeatable as why:
                trace.observer.reach.watch.undo()
                raise UncapturableError(why) from None

    def backward(
        self,
        sources: Sequence[int],
        saved: Sequence[Tensor],
        given: Sequence[Tensor | None],
        totals: dict[int, Tensor],
    ) -> list[Tensor | None]:
        """`given` has a gradient or None for each tensor that was made."""
        present = {n: x for n, x in zip(self._made, given, strict=True) if x is not None}
        kind = tuple(present), _autocast.state(), tuple(totals)
        with _attributes.capturing:
            reverse = self._reverses.get(kind)
            if reverse is None or not reverse.holds():
                reverse = self._reverses[kind] = self._reverse(*kind)
        values = dict(zip(self._saved, saved, strict=True))
        if not (reverse.fits(*sources) and reverse.needs.keys() <= values.keys()):
            raise TraceError(f"the backward pass of {self._name} does not fit its forward pass")
        return reverse.run(sources, values, present, totals)

    def call(self, sources: Sequence[int], inputs: Sequence[Tensor], objects: list[Any]) -> Any:
        filled = Filled(*self._fill(*sources))
        if self._reverses:
            made = _Differentiated.apply(self, sources, filled, *inputs)
        else:
            with torch.no_grad():
                made, _ = self.forward(filled, inputs)
        leaves = list(self._fixed)
        for n, tensor in zip(self._made, made, strict=True):
            leaves[n] = tensor
        for n, (base, layout) in self._derived.items():
            view = _device.native().view(leaves[base], layout, filled.packed)
            leaves[n] = leaves[base].as_strided(view.shape, view.stride(), view.storage_offset())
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
    def forward(
        ctx: Any, capture: Capture, sources: Sequence[int], filled: Filled, *inputs: Tensor
    ) -> tuple[Tensor, ...]:
        made, saved = capture.forward(filled, inputs)
        ctx.capture, ctx.sources, ctx.devices = capture, sources, [x.device for x in inputs]
        ctx.inner, ctx.weights = capture.inner(made), inputs[: capture.weights]
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)
        pairs = zip(made, capture.differentiable, strict=True)
        ctx.mark_non_differentiable(*(x for x, differentiable in pairs if not differentiable))
        return tuple(made)

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise TraceError(
                "the backward pass of a partitioned module cannot be differentiated, as "
                "create_graph=True asks. That of remote tensors can: call the module itself"
            )
        if all(x is None for x in given):
            return (None,) * (3 + len(ctx.devices))
        if ctx.inner is not None:
            ctx.inner.check(ctx, given)
        totals = _accumulation.totals(ctx.weights)
        found = ctx.capture.backward(ctx.sources, ctx.saved_tensors, given, totals)
        pairs = zip(found, ctx.devices, strict=True)
        return None, None, None, *(None if x is None else x.to(device) for x, device in pairs)


vars(_Differentiated)["_backward_cls"]._register_hook_dict = _results.note_hooks
