"""Recording the ops that a module runs on fake tensors, as a functional graph.

Its values are whole storages. A view is no step, only a way of looking at a value. An op that
writes to a storage gives a new value, which all later views of that storage see.
"""

import contextlib
import functools
import sys
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from plait.torch import _autocast, _device
from plait.torch._observer import Unrepeatable, profiled

Size = int | torch.SymInt
_STATE_BYTES = torch.Generator().get_state().nbytes


class Site(NamedTuple):
    file: str
    line: int
    suffix: bytes  # As in _names.py.


class UncapturableError(Exception):
    """Its message says why."""


class Layout(NamedTuple):
    dtype: torch.dtype
    flags: int
    offset: Size
    sizes: tuple[Size, ...]
    strides: tuple[Size, ...]

    @staticmethod
    def of(x: Tensor) -> "Layout":
        if x.layout != torch.strided or x.is_nested or x.is_quantized:
            raise UncapturableError("a tensor is sparse, nested or quantized")
        flags = x.is_conj() + 2 * x.is_neg()
        return Layout(x.dtype, flags, x.storage_offset(), tuple(x.shape), x.stride())


@dataclass(eq=False)
class Value:
    """What a storage holds between two writes."""

    device: torch.device | None  # None for an argument, which may be anywhere.
    nbytes: Size
    is_weight: bool = False
    age: int = 0


@dataclass(frozen=True, eq=False)
class View:
    value: Value
    layout: Layout


@dataclass(eq=False)
class Mark:
    """The generator's state to which a checkpoint goes back. None if nothing draws."""

    state: Value | None


@dataclass(eq=False)
class Step:
    op: Any
    arguments: list[Any]  # In the schema's order, with views for tensors.
    device: torch.device
    site: Site
    reads: dict[Value, bool]  # And whether it writes to each.
    state: Value | None = None  # Of the generator, if it draws.
    written: list[Layout] = field(default_factory=list)
    returns: list[Any] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)
    is_check: bool = False  # All that it can do is fail.


@functools.cache
def _traits(op: Any) -> Any:
    return _device.native().Traits(op._schema.name, op._schema.overload_name)


def storage_of(x: Tensor) -> int:
    return int(x.untyped_storage()._cdata)


def _tensors(values: Any) -> list[Tensor]:
    return [x for x in tree_leaves(values) if isinstance(x, Tensor)]


def _drops_all(x: Tensor, p: float, train: bool | None) -> bool:
    return train is not False and (p == 1 or not x.numel())


def _has_sparse_gradient(op: Any, given: list[Any]) -> bool:
    if op.overloadpacket not in (torch.ops.aten.embedding, torch.ops.aten._embedding_bag):
        return False
    named = dict(zip((it.name for it in op._schema.arguments), given, strict=True))
    return bool(named["sparse"] and named["weight"].requires_grad and torch.is_grad_enabled())


class Recorder(TorchDispatchMode):
    """Enter it inside a fake mode."""

    def __init__(self, first: torch.device) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.steps: list[Step] = []
        self.current: dict[int, Value] = {}  # By storage.
        self.scopes: list[torch.device] = []  # Of the submodules that are running.
        self.constants: dict[Value, Tensor] = {}  # Real tensors that are no weights or arguments.
        self.literals: set[int] = set()  # Those that the module made itself, by their ids.
        self.parts: list[bytes] = []  # The suffixes of all submodules that are running.
        # Of the generator. In the backward pass there is one only while a checkpoint runs again.
        self.state: Value | None = Value(None, 0)
        self._early_marks: list[Mark] = []  # From before the first draw.
        self.in_backward = False
        self.failed: Any = None  # The latest op that raised.
        self._latest = first
        self._fakes: dict[int, Tensor] = {}  # Of the constants.
        self._kept: list[object] = []  # So that no address is used twice.
        self._origins: dict[int, tuple[torch.device, Site]] = {}  # By autograd's sequence number.
        self._own_folders = (*_device.own_folders(), contextlib.__file__)
        self._age = 0

    def hold(self, fake: Tensor, device: torch.device | None, is_weight: bool = False) -> Value:
        self._age += 1
        storage = fake.untyped_storage()
        self._kept.append(storage)
        value = self.current[storage._cdata] = Value(device, storage.nbytes(), is_weight, self._age)
        return value

    def view(self, fake: Tensor) -> View:
        layout = Layout.of(fake)
        if storage_of(fake) not in self.current:
            raise UncapturableError("a tensor comes from another capture")
        return View(self.current[storage_of(fake)], layout)

    def mark(self) -> Mark:
        if self.state is None or self.state.device is not None:
            return Mark(self.state)
        self._early_marks.append(mark := Mark(None))
        return mark

    def _settle_marks(self) -> None:
        """Only what an op has made can be saved, so an empty draw passes the state on."""
        if marks := self._early_marks:
            self._early_marks = []
            with self:
                torch.rand(0, device="cpu")
            for mark in marks:
                mark.state = self.state

    def _constant(self, real: Tensor) -> Tensor:
        if isinstance(real, FakeTensor):
            return real
        if real.requires_grad and torch.is_grad_enabled():
            raise UncapturableError("a tensor needs a gradient, but is no parameter or argument")
        if id(real) not in self._fakes:
            fake = self._fakes[id(real)] = torch.empty(real.shape, dtype=real.dtype, device="cpu")
            self.constants[self.hold(fake, None)] = real
        return self._fakes[id(real)]

    def _site(self) -> Site:
        frame: Any = sys._getframe()
        while frame.f_back and frame.f_code.co_filename.startswith(self._own_folders):
            frame = frame.f_back
        return Site(frame.f_code.co_filename, frame.f_lineno, self.parts[-1] if self.parts else b"")

    def _place(self, inputs: list[Value]) -> tuple[torch.device, Site]:
        """In its submodule; else with its weights or its latest input. Gradients follow."""
        node = torch._C._current_autograd_node() if self.in_backward else None
        if node is not None and not self.parts and node._sequence_nr() in self._origins:
            return self._origins[node._sequence_nr()]
        placed = [value for value in inputs if value.device is not None]
        best = max(placed, key=lambda value: (value.is_weight, value.age), default=None)
        device = self.scopes[-1] if self.scopes else best.device if best else self._latest
        assert device is not None
        where = device, self._site()
        if not self.in_backward:
            self._origins.setdefault(torch.autograd._get_sequence_nr() - 1, where)
        return where

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with profiled(None):
            try:
                return self._run(func, args, kwargs or {})
            except Exception:
                self.failed = func
                raise

    def _run(self, func: Any, args: Any, kwargs: Any) -> Any:
        if func.namespace in ("prim", "profiler"):
            return func(*args, **kwargs)
        if func.namespace != "aten" or func.overloadpacket is torch.ops.aten.set_:
            raise UncapturableError(f"a worker cannot run {func}")
        if func is torch.ops.aten.lift_fresh.default and not isinstance(args[0], FakeTensor):
            fake = func(*args)
            self.constants[self.hold(fake, None)] = args[0]
            self.literals.add(id(args[0]))
            return fake
        if func is torch.ops.aten.native_dropout.default and _drops_all(*args):
            # Here `dropout` draws nothing, but only on real tensors does it avoid this op.
            with self:
                return args[0] * 0, torch.zeros_like(args[0], dtype=torch.bool)
        if func is torch.ops.aten._conj.default and isinstance(args[0], complex):
            # The gradient of a product with a number asks for this view, of what has no storage.
            with self:
                return torch.full((), args[0].conjugate(), dtype=torch.complex128, device="cpu")
        if _traits(func).casts_inside and _autocast.was_on():
            raise Unrepeatable(f"it runs {func} under autocast")
        args, kwargs = tree_map_only(Tensor, self._constant, (args, kwargs))
        if kwargs.get("device") is not None:
            kwargs["device"] = torch.device("cpu")
        if kwargs.get("generator") is not None:
            raise UncapturableError("it draws from a generator of its own")
        given = [
            args[n] if n < len(args) else kwargs.get(declared.name, declared.default_value)
            for n, declared in enumerate(func._schema.arguments)
        ]
        if _has_sparse_gradient(func, given):
            raise Unrepeatable("it has an embedding with sparse gradients")
        views = tree_map_only(Tensor, self.view, given)
        inputs = [x.value for x in tree_leaves(views) if isinstance(x, View)]
        device, site = self._place(inputs)
        result = func(*args, **kwargs)
        for x in _tensors(result):
            Layout.of(x)  # It refuses what is not dense.
        traits = _traits(func)
        resizes = func.overloadpacket in (torch.ops.aten.resize_, torch.ops.aten.resize_as_)
        if traits.local and not resizes:
            return result
        if traits.aliases and not traits.writes and not _tensors(result):
            return result  # A fact about shapes, or about a constant.
        self._latest = device
        step = Step(func, views, device, site, dict.fromkeys(inputs, False))
        return self._record(step, traits, given, result)

    def _record(self, step: Step, traits: Any, given: list[Any], result: Any) -> Any:
        active = all(given[n] is None or bool(given[n]) for n in traits.switches)
        declared = _tensors([given[n] for n in traits.writes])
        hidden = _tensors([given[n] for n in traits.hidden_writes if active])
        step.written = [Layout.of(x) for x in declared]
        written = {self.view(x).value: x for x in declared + hidden}
        for old in step.reads:
            if old in written:
                step.reads[old] = True
                step.outputs.append(self.hold(written[old], step.device))
        if traits.draws and active:
            if self.state is None:
                raise Unrepeatable("its backward pass draws random numbers")
            self._settle_marks()
            step.state, self.state = self.state, (left := Value(step.device, _STATE_BYTES))
            step.outputs.append(left)

        def fresh(x: Tensor) -> Tensor:
            x = x.clone() if storage_of(x) in self.current else x
            step.outputs.append(self.hold(x, step.device))
            return x

        single = len(traits.aliases) == 1
        results = [result] if single else list(result or ())
        for n, alias in enumerate(traits.aliases):
            if alias < 0:
                results[n] = tree_map_only(Tensor, fresh, results[n])
                step.returns.append(tree_map_only(Tensor, self.view, results[n]))
        if not step.outputs:
            step.is_check = True
            step.outputs.append(Value(step.device, 0))
        self.steps.append(step)
        return results[0] if single else tuple(results) if results else result
