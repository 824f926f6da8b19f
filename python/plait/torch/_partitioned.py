"""Choosing for each call of a partitioned module: a capture that holds, a new one, or none."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext

from plait._errors import TraceError
from plait.torch import _attributes, _autocast, _device, _opening, _random, _stages, _structure
from plait.torch._capture import Capture
from plait.torch._observer import Observer, Unrepeatable, holds_fake
from plait.torch._reach import Reach
from plait.torch._tracing import Trace, explained, is_for_symbols

MOST_CAPTURES = 64


# Code can ask for each of these. They are the getters in `torch._C`, where a release has them.
_SETTINGS = [
    getattr(torch._C, name)
    for name in (
        *("_get_deterministic_algorithms", "_get_deterministic_algorithms_warn_only"),
        *("_get_cudnn_enabled", "_get_cudnn_benchmark", "_get_cudnn_deterministic"),
        *("_get_flash_sdp_enabled", "_get_mem_efficient_sdp_enabled", "_get_math_sdp_enabled"),
        *("_get_cudnn_sdp_enabled", "is_anomaly_enabled", "get_num_threads"),
    )
    if hasattr(torch._C, name)
]
# The older getters of precision follow from these, and raise for some mixtures.
_PRECISIONS = (("cuda", "matmul"), ("cuda", "conv"), ("mkldnn", "matmul"))


def _settings() -> list[object]:
    precisions = [torch._C._get_fp32_precision_getter(*it) for it in _PRECISIONS]
    return [*(read() for read in _SETTINGS), *precisions]


class _Call:
    """The arguments and the weights of one call."""

    def __init__(self, module: nn.Module, given: tuple[Any, ...]) -> None:
        self.parts = _structure.Parts()
        self.shape = self.parts.take(given)
        leaves = self.parts.leaves
        self.sources = [n for x in leaves for n in (x.shape if isinstance(x, Tensor) else (x,))]
        self.numbers = [None if isinstance(x, Tensor) else x for x in leaves]
        self.survey(module)

    def survey(self, module: nn.Module) -> None:
        tables = [it for part in module.modules() for it in (part._parameters, part._buffers)]
        slots: list[Any] = [weight for table in tables for weight in table.values()]
        places = dict(zip(map(id, slots), range(len(slots)), strict=True))
        self.weights = [slots[n] for n in places.values() if slots[n] is not None]
        leaves = self.parts.leaves
        self.inputs = self.weights + [x for x in leaves if isinstance(x, Tensor)]
        # All that a capture depends on but sizes, whole numbers and Python's state.
        self.key = (
            self.shape,
            [isinstance(x, Tensor) and (x.dtype, x.ndim, x.requires_grad) for x in leaves],
            _opening.native().signature(self.weights),
            [name for table in tables for name in table],
            [*map(places.get, map(id, slots)), places.get(id(None))],
            torch.is_grad_enabled(),
            torch.is_inference_mode_enabled(),
            _autocast.state(),
            torch.get_default_dtype(),
            _settings(),
        )


class _Entry(NamedTuple):
    key: object
    numbers: list[int | None]  # The leaves that are whole numbers.
    capture: Capture
    holds: Callable[[], bool]  # Whether Python's state is as it was.
    reached: frozenset[int]  # The objects that make up that state.

    def serves(self, call: _Call) -> bool:
        return (
            self.key == call.key
            and self.capture.fits(*call.sources)
            and self.capture.takes(call.inputs)
            and self.reached.isdisjoint(map(id, call.parts.objects))
            and self.holds()
        )


@dataclass
class _Setback:
    """Calls of one kind whose captures could not be kept. They are tried ever more rarely."""

    why: str = ""
    count: int = 0
    pause: int = 0  # In calls.


def _is_intercepted() -> bool:
    """Whether something in PyTorch has to see each op, like a counter of FLOPs or `vmap`."""
    return bool(
        torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
        or torch._C._get_tracing_state()
        or any(type(mode) is not DeviceContext for mode in _get_current_function_mode_stack())
    )


class Partitioned:
    def __init__(self, module: nn.Module, devices: _stages.Devices) -> None:
        self._module = module
        self._assigned = _stages.assign(module, devices)
        _stages.settle(self._assigned)
        # A worker loads PyTorch at its first op. With this one it does so during the first capture.
        for device in dict.fromkeys(self._assigned.values()):
            torch.ones(1, device=device)
        self._entries: list[_Entry] = []  # The latest to be used comes first.
        self._setbacks: dict[object, _Setback] = {}
        self._warned = False
        self.traces = 0

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if _device.is_faking():  # It is part of another module that is being captured.
            return self._module.forward(*args, **kwargs)
        with _attributes.capturing:
            capture = None
            if not _is_intercepted():
                call = _Call(self._module, (args, kwargs))
                capture = self._find(call) or self._attempt(call)
            if capture is None:
                with _random.in_step():
                    return self._module.forward(*args, **kwargs)
        if self._assigned:
            _device.yield_cores(next(iter(self._assigned.values())))
        return capture.call(call.sources, call.inputs, call.parts.objects)

    def explain(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
        with _attributes.capturing:
            call = _Call(self._module, (args, kwargs))
            try:
                found = self._find(call)
                capture, why = (found, "") if found else self._capture(call, runs=False)
            except Unrepeatable as error:
                return f"It runs op by op, because {error}.\n"
        note = f"This capture serves only one call, because {why}.\n" if why else ""
        return note + capture.explain(call.sources, call.inputs)

    def _find(self, call: _Call) -> Capture | None:
        for n, entry in enumerate(self._entries):
            if entry.serves(call):
                self._entries.insert(0, self._entries.pop(n))
                return entry.capture
        return None

    def _attempt(self, call: _Call) -> Capture | None:
        """A first call may well set things up, so only a second setback begins a pause."""
        hooks = _attributes.hooks_of(self._module)
        kind = (call.shape, torch.is_grad_enabled(), self._module.training, hooks)
        setback = self._setbacks.pop(kind, None) or _Setback()
        capture = None
        if setback.pause:
            setback.pause -= 1
        else:
            try:
                capture, setback.why = self._capture(call, runs=True)
            except Unrepeatable as why:
                setback.why = str(why)
            except TraceError as error:
                # A hook may well look at values, and its author need not know of captures.
                if not hooks or error.__cause__ is None:
                    raise
                setback.why = f"it has hooks, and a capture fails with {error.__cause__!r}"
            if not setback.why:
                return capture
            setback.pause = 16**setback.count - 1
            setback.count += 1
        self._setbacks[kind] = setback
        if len(self._setbacks) > MOST_CAPTURES:
            del self._setbacks[next(iter(self._setbacks))]
        if capture is None and setback.count > 1 and not self._warned:
            self._warned = True
            name = type(self._module).__name__
            warnings.warn(
                f"{name} runs op by op, which is slower than one partitioned call, because "
                f"{setback.why}. To have it captured, avoid that inside the module",
                stacklevel=_device.user_level(),
            )
        return capture

    def _settle(self) -> None:
        """The module may have been changed, or fetched, since it was put on its workers."""
        names = {part: name for name, part in self._module.named_modules()}
        kept = {names[part]: device for part, device in self._assigned.items() if part in names}
        self._assigned = _stages.assign(self._module, kept)
        _stages.settle(self._assigned)

    def _capture(self, call: _Call, runs: bool) -> tuple[Capture, str]:
        """Also gives the reason why it serves only this call, if it does."""
        self._settle()
        call.survey(self._module)
        # A whole number is fixed in the graph until it is seen to vary.
        earlier = [entry.numbers for entry in self._entries if entry.key == call.key]
        varies = [any(it[n] != x for it in earlier) for n, x in enumerate(call.numbers)]
        fixed = [False] * len(varies)
        # Code that cannot work with symbols, as for a key of a dict, gets the numbers themselves.
        for free, sizes_vary in [(varies, True)] * any(varies) + [(fixed, True)]:
            try:
                return self._trace(call, free, sizes_vary, runs)
            except TraceError as error:
                if not is_for_symbols(error):
                    raise
        return self._trace(call, fixed, False, runs)

    def _trace(
        self, call: _Call, varies: list[bool], sizes_vary: bool, runs: bool
    ) -> tuple[Capture, str]:
        module, parts = self._module, call.parts
        observer = Observer(Reach(module, [*parts.constants, *map(type, parts.objects)]))
        watch, known = observer.reach.watch, observer.reach.known
        settings = _settings()
        try:
            with explained(module):
                trace = Trace(
                    module,
                    self._assigned,
                    call.weights,
                    call.shape,
                    parts.leaves,
                    varies,
                    sizes_vary,
                    observer,
                )
                changes = list(watch.changes())
                why = f"it changes {changes[0].what}" if changes else ""
                if _settings() != settings:
                    why = "it changes PyTorch's settings"
                # What the code has done to Python's state stands, unless tracing shows in it.
                if holds_fake((it.now for it in changes), known):
                    raise Unrepeatable(why)
                if not known.keys().isdisjoint(map(id, parts.objects)):
                    raise Unrepeatable("an argument is also one of its attributes or globals")
                capture = Capture(type(module).__name__, trace, len(call.weights))
                if not capture.fits(*call.sources):
                    raise ValueError("PyTorch's symbols give other numbers than Python's")
                if not capture.takes(call.inputs):
                    raise Unrepeatable("it depends on the strides of an argument")
        except BaseException:
            watch.undo()
            raise
        if not runs:
            watch.undo()
        self.traces += 1
        if not why:
            entry = _Entry(call.key, call.numbers, capture, watch.checker(), frozenset(known))
            self._entries = [entry, *self._entries][:MOST_CAPTURES]
        return capture, why
