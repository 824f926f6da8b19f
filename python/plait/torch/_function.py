"""Modules that run as one partitioned call."""

import functools
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from plait.torch import _attributes, _device, _stages, _structure
from plait.torch._moving import own_weights

if TYPE_CHECKING:
    from plait.torch._capture import Capture

_Module = TypeVar("_Module", bound=nn.Module)

MOST_CAPTURES = 64


class _Entry(NamedTuple):
    key: object
    numbers: list[int | None]  # The leaves that are whole numbers.
    capture: "Capture"


class _Partitioned:
    def __init__(self, module: nn.Module, devices: _stages.Devices) -> None:
        self.module = module
        self.assigned = _stages.assign(module, devices)
        _stages.settle(self.assigned)
        self.entries: list[_Entry] = []  # The latest to be used comes first.
        self.traces = 0

    def _survey(self, shape: Hashable, leaves: list[Any]) -> tuple[object, list[Tensor]]:
        """All that a capture depends on but sizes and whole numbers, and the weights."""
        parts = list(self.module.modules())
        weights = list(dict.fromkeys(weight for part in parts for weight in own_weights(part)))
        key = (
            shape,
            [isinstance(x, Tensor) and (x.dtype, x.ndim, x.requires_grad) for x in leaves],
            _device.native().signature(weights),
            _attributes.fingerprint(parts),
            torch.is_grad_enabled(),
            torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu"),
            torch.get_default_dtype(),
        )
        return key, weights

    def _capture(self, shape: _structure.Shape, leaves: list[Any]) -> _Entry:
        from plait.torch._capture import Capture
        from plait.torch._tracing import Trace, explained

        # The module may have been changed, or fetched, since it was put on its workers.
        names = {part: name for name, part in self.module.named_modules()}
        kept = {names[part]: device for part, device in self.assigned.items() if part in names}
        self.assigned = _stages.assign(self.module, kept)
        _stages.settle(self.assigned)
        key, weights = self._survey(shape, leaves)
        # A whole number is fixed in the graph until it is seen to vary.
        numbers = [None if isinstance(x, Tensor) else x for x in leaves]
        earlier = [entry.numbers for entry in self.entries if entry.key == key]
        varies = [any(it[n] != x for it in earlier) for n, x in enumerate(numbers)]
        with explained(self.module):
            trace = Trace(self.module, self.assigned, weights, shape, leaves, varies)
            capture = Capture(type(self.module).__name__, trace, len(weights))
        self.traces += 1
        # A run that has changed the module, as by setting a flag, is not one to repeat.
        repeatable = self._survey(shape, leaves)[0] == key
        return _Entry(key if repeatable else None, numbers, capture)

    def prepare(self, *given: Any) -> tuple["Capture", list[int], list[Tensor], list[Any]]:
        parts = _structure.Parts()
        shape = parts.take(given)
        leaves = parts.leaves
        sources = [n for x in leaves for n in (x.shape if isinstance(x, Tensor) else (x,))]
        with _attributes.capturing:
            key, weights = self._survey(shape, leaves)
            fitting = (it for it in self.entries if it.key == key and it.capture.fits(*sources))
            entry = next(fitting, None) or self._capture(shape, leaves)
            others = (it for it in self.entries if it is not entry and it.key is not None)
            self.entries = [entry, *others][:MOST_CAPTURES]
        inputs = weights + [x for x in leaves if isinstance(x, Tensor)]
        return entry.capture, sources, inputs, parts.objects


def function(module: _Module, devices: _stages.Devices = None) -> _Module:
    """Spreads a module over workers, and gives one that runs as a single partitioned call.

    `devices` maps names of submodules to devices. It can also be one device, or "auto" for
    consecutive stages over the cluster's CPUs. A submodule that is not named goes with its
    parent; failing that it stays on its worker, or joins the one before it.

    The weights move in place, and the result shares them and all other attributes with `module`. It
    takes local or remote tensors and gives remote ones at once. It also has `traces`, which counts
    how often it was captured, and `explain(*args, **kwargs)`, which shows the partitions.
    """
    module = getattr(type(module), "_plait_original", lambda: module)()
    partitioned = _Partitioned(module, devices)

    @functools.wraps(module.forward)
    def forward(*args: Any, **kwargs: Any) -> Any:
        if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None:
            return module.forward(*args, **kwargs)  # It is part of another that is being captured.
        capture, *rest = partitioned.prepare(args, kwargs)
        return capture.call(*rest)  # type: ignore[arg-type]

    def explain(_: nn.Module, *args: Any, **kwargs: Any) -> str:
        capture, sources, inputs, _objects = partitioned.prepare(args, kwargs)
        return capture.explain(sources, inputs)

    cls = type(module)
    members = {
        "__module__": cls.__module__,
        "forward": property(lambda _: forward),
        "traces": property(lambda _: partitioned.traces),
        "explain": explain,
        # A copy is an ordinary module again.
        "__reduce_ex__": lambda _, protocol: (_itself, (module,)),
        "_plait_original": staticmethod(lambda: module),
    }
    fast: _Module = object.__new__(type(cls)(cls.__name__, (cls,), members))  # type: ignore[misc]
    object.__setattr__(fast, "__dict__", module.__dict__)
    return fast


def _itself(module: nn.Module) -> nn.Module:
    return module
