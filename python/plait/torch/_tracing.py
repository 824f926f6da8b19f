"""Running a module on fake tensors whose sizes are symbols, forwards and backwards."""

import contextlib
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import ConstantSource
from torch._subclasses import fake_tensor
from torch.fx.experimental import symbolic_shapes
from torch.nn.attention import SDPBackend, sdpa_kernel

from plait._errors import Error, TraceError
from plait.torch import (
    _attributes,
    _autocast,
    _device,
    _names,
    _opening,
    _random,
    _results,
    _structure,
)
from plait.torch._observer import Observer, Unrepeatable, holds_fake
from plait.torch._recorder import Layout, Recorder, Step, UncapturableError, Value, View, storage_of

_BY_VALUES = (
    fake_tensor.DataDependentOutputException,
    fake_tensor.DynamicOutputShapeException,
    symbolic_shapes.GuardOnDataDependentSymNode,
)


@contextlib.contextmanager
def _for_any_device() -> Iterator[None]:
    """The fake tensors are on the CPU, and must not pick ops that only it has."""
    with sdpa_kernel(SDPBackend.MATH), torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        yield


class Backward(NamedTuple):
    steps: list[Step]
    tangents: dict[int, Value]  # By the leaf of the results.
    gradients: list[View | None]  # For each input.
    holds: Callable[[], bool] | None  # Whether the state that its Python code read is as it was.


@contextlib.contextmanager
def explained(module: nn.Module) -> Iterator[None]:
    """Turns whatever goes wrong into an error that names the module's own line."""
    try:
        yield
    except Error:
        raise
    except Exception as error:
        own = (*_device.own_folders(), contextlib.__file__)
        frames = traceback.extract_tb(error.__traceback__)[1:]
        lines = [frame for frame in frames if not frame.filename.startswith(own)]
        lines = lines or [frame for frame in frames if "/torch/nn/modules/" in frame.filename]
        where = f" at {lines[-1].filename}:{lines[-1].lineno} ({lines[-1].line})" if lines else ""
        why = str(error) if isinstance(error, UncapturableError) else repr(error)
        if isinstance(error, _BY_VALUES):
            why = f"what it does depends on the values in a tensor, through {error}"
        elif isinstance(error, fake_tensor.UnsupportedOperatorException):
            why = f"PyTorch cannot tell the shapes that {error.func} gives without running it"
        raise TraceError(
            f"{type(module).__name__} cannot be captured{where}: {why}. Remote tensors run any "
            "code op by op: put the module on workers with plait.torch.to instead"
        ) from error


def is_for_symbols(error: TraceError) -> bool:
    """Whether a capture that failed might succeed with plain numbers."""
    return error.__cause__ is not None and not isinstance(
        error.__cause__, (UncapturableError, fake_tensor.UnsupportedOperatorException, *_BY_VALUES)
    )


@contextlib.contextmanager
def _own_saved_tensors() -> Iterator[None]:
    """The hooks of a checkpoint around the module are for the real tensors that a call saves."""
    with contextlib.ExitStack() as stack:
        if torch._C._autograd._top_saved_tensors_default_hooks(True) is not None:
            stack.enter_context(
                torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x)
            )
        yield


@contextlib.contextmanager
def _scoped(root: nn.Module, assigned: Mapping[nn.Module, torch.device], recorder: Recorder) -> Any:
    def enter(part: nn.Module, _: object) -> None:
        recorder.parts.append(_names.suffix_of(part))
        recorder.scopes += [assigned[part]] if part in assigned else []

    def leave(part: nn.Module, *_: object) -> None:
        recorder.parts.pop()
        if part in assigned:
            recorder.scopes.pop()

    with contextlib.ExitStack() as hooks:
        for part in root.modules():
            if not isinstance(part, torch.jit.ScriptModule):  # It takes no hooks.
                hooks.enter_context(part.register_forward_pre_hook(enter, prepend=True))
                hooks.enter_context(part.register_forward_hook(leave, always_call=True))
        yield


@contextlib.contextmanager
def _as_when_compiling() -> Iterator[None]:
    """Libraries then skip their looks at values, and the fused kernels that cannot be foreseen."""
    was = torch.backends.mha.get_fastpath_enabled(), torch._C._get_mkldnn_enabled()
    torch._C._set_mkldnn_enabled(
        False
    )  # For recurrent layers. A worker still uses it for the rest.
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with torch.compiler.set_stance("force_eager"), torch.compiler._compile_session_context():
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was[0])
        torch._C._set_mkldnn_enabled(was[1])


def _may_fuse(part: nn.Module) -> bool:
    """Whether it may run as one kernel outside a capture. Autocast then gives another type."""
    return (
        isinstance(part, nn.TransformerEncoderLayer)
        and torch.backends.mha.get_fastpath_enabled()
        and not part.training
        and part.self_attn.batch_first
        and not (torch.is_grad_enabled() and any(x.requires_grad for x in part.parameters()))
    )


class Trace:
    """One run of a module. Its inputs are the weights, and then the tensors among the leaves."""

    def __init__(
        self,
        module: nn.Module,
        assigned: Mapping[nn.Module, torch.device],
        weights: Sequence[Tensor],
        shape: _structure.Shape,
        leaves: Sequence[Any],
        varies: Sequence[bool],
        sizes_vary: bool,
        observer: Observer,
    ) -> None:
        if _autocast.state() is not None and any(map(_may_fuse, module.modules())):
            raise Unrepeatable("it has a fused TransformerEncoderLayer, and autocast is on")
        self.shapes = symbolic_shapes.ShapeEnv(
            allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False
        )
        self.sources: list[Any] = []  # Each whole number among the leaves, and each size.
        self.symbols: dict[Any, int] = {}  # The source of each.
        self._sizes: dict[torch.Size, list[Any]] = {}
        self._on_gpus = any(map(_device.is_gpu, assigned.values()))
        self.recorder = Recorder(next(iter(assigned.values()), None) or _opening.device(""))
        self._assigned = assigned
        self.module, self.observer, self._sizes_vary = module, observer, sizes_vary
        self._mode = fake_tensor.FakeTensorMode(
            shape_env=self.shapes, allow_non_fake_inputs=True, allow_fallback_kernels=False
        )
        grad = torch.is_grad_enabled()
        with self._faking(grad):
            self._fakes = {weight: self._fake_weight(weight) for weight in weights}
            given = [self._fake_leaf(x, free) for x, free in zip(leaves, varies, strict=True)]
            self.inputs = [*self._fakes.values(), *(x for x in given if isinstance(x, Tensor))]
            self.initial = [self.recorder.view(x) for x in self.inputs]
            objects: dict[int, Any] = {}
            args, kwargs = _structure.build(shape, given, objects)
            self.recorder.scopes += [assigned[module]] if module in assigned else []
            with (
                _attributes.with_fakes(module, self._fakes),
                _scoped(module, assigned, self.recorder),
            ):
                _device.this_thread.seeded = False
                with self.recorder, observer.observing():
                    result = module.forward(*args, **kwargs)
                if self.recorder.failed is not None:
                    raise Unrepeatable(f"it catches an error from {self.recorder.failed}")
                if _device.this_thread.seeded:
                    raise UncapturableError("it seeds the generator, which would happen only once")
                self.recorder.scopes.clear()
                self._take_results(result, [objects[n] for n in range(len(objects))])
        # The results that can get a gradient.
        self.ends = tuple(n for n in self.views if grad and self.results[n].grad_fn is not None)
        self.feeds = _results.feeds_of({n: self.results[n] for n in (*self.ends, *self.derived)})
        self._chain_views()

    @contextlib.contextmanager
    def _faking(self, grad: bool) -> Iterator[None]:
        with (
            torch.inference_mode(False),
            torch.set_grad_enabled(grad),
            _device.quietly(),
            _random.recorded_by(self.recorder),
            enable_python_dispatcher(),
            _as_when_compiling(),
            _own_saved_tensors(),
            self._mode,
            _for_any_device() if self._on_gpus else contextlib.nullcontext(),
        ):
            yield

    def _source(self, value: int, create: Any = None) -> Any:
        """`create` makes its symbol. PyTorch takes sizes of 0 and 1 as they are."""
        number: Any = value
        if create is not None:
            name = ConstantSource(f"t{len(self.sources)}")
            symbol = create(value, name, symbolic_shapes.DimDynamic.DYNAMIC)
            number = self.shapes.create_symintnode(symbol, hint=value)
            if symbol.is_symbol:
                self.symbols[symbol] = len(self.sources)
        self.sources.append(number)
        return number

    def _fake_weight(self, weight: Tensor) -> Tensor:
        count = weight.untyped_storage().nbytes() // weight.itemsize
        whole = torch.empty(count, dtype=weight.dtype, device="cpu")
        fake: Any = whole.as_strided(
            weight.shape, weight.stride(), weight.storage_offset()
        ).detach()
        vars(fake).update({k: v for k, v in vars(weight).items() if k not in vars(fake)})
        fake._is_param = isinstance(weight, nn.Parameter)
        self.recorder.hold(fake, weight.device, is_weight=True)
        fake.requires_grad_(weight.requires_grad)
        return fake  # type: ignore[no-any-return]

    def _fake_leaf(self, leaf: Any, varies: bool) -> Any:
        if not isinstance(leaf, Tensor):
            return self._source(leaf, self.shapes.create_unspecified_symbol if varies else None)
        # Tensors of one shape, like those of a cache, share their symbols. Single sizes that are
        # equal do not, since that is mostly by chance.
        if leaf.shape in self._sizes:
            self.sources += self._sizes[leaf.shape]
        else:
            create = self.shapes.create_symbol if self._sizes_vary else None
            self._sizes[leaf.shape] = [self._source(size, create) for size in leaf.shape]
        fake = torch.empty(self._sizes[leaf.shape], dtype=leaf.dtype, device="cpu")
        self.recorder.hold(fake, None)
        return fake.requires_grad_(leaf.requires_grad)

    def _take_results(self, result: Any, objects: list[Any]) -> None:
        recorder = self.recorder
        parts = _structure.Parts(objects)
        self.shape = parts.take((result, tuple(objects)))
        self.results = parts.leaves
        if holds_fake(parts.constants, self.observer.reach.known):
            raise Unrepeatable("it gives a tensor or a size inside an object that is not plain")
        fakes = [x for x in self.results if isinstance(x, fake_tensor.FakeTensor)]
        # Autograd must know of results that share memory, so these are made from their base later.
        self.derived = {
            n: parts.take(x._base)[1]
            for n, x in enumerate(list(self.results))
            if isinstance(x, fake_tensor.FakeTensor)
            and x._base is not None
            and x._base.grad_fn is not None
            and x.grad_fn is not None
            and Layout.of(x)[:2] == Layout.of(x._base)[:2]
            and sum(storage_of(x) == storage_of(other) for other in fakes) > 1
        }
        self.views = {
            n: recorder.view(x)
            for n, x in enumerate(self.results)
            if isinstance(x, fake_tensor.FakeTensor) and n not in self.derived
        }
        self._after_forward = dict(recorder.current)
        self.steps, recorder.steps = recorder.steps, []
        self.final = [recorder.view(x) for x in self.inputs]
        for x, was, now in zip(self.inputs, self.initial, self.final, strict=True):
            if str(was.layout) != str(now.layout):
                raise UncapturableError("it changes the layout of an argument or a weight in place")
            if was.value is not now.value and x.grad_fn is not None:
                raise UncapturableError("it writes a result that needs a gradient into an input")
        for value, real in recorder.constants.items():
            if value in recorder.current.values():
                continue
            if id(real) not in recorder.literals:
                raise UncapturableError("it writes to a tensor that is no buffer or argument")
            if not real.untyped_storage().resizable():
                raise Unrepeatable("it writes to a tensor that shares memory with an array")
        # For each storage of an input, which input that is.
        self.owners = {storage_of(x): n for n, x in enumerate(self.inputs)}

    def _chain_views(self) -> None:
        """A view of another view among the results is made from that, which gets its gradient."""
        order = sorted(self.derived, key=lambda n: -len(self.feeds.get(n, ())))
        self.derived = {n: self.derived[n] for n in order}
        for n in filter(self.feeds.__contains__, order):
            if not (self.feeds[n] <= self.derived.keys() and self.results[n].is_contiguous()):
                raise Unrepeatable("it computes a result from a view of another")
            self.derived.update(dict.fromkeys(self.feeds[n], n))

    def differentiate(self, ends: Sequence[int], autocast: torch.dtype | None) -> Backward:
        """The backward pass from these results."""
        recorder, watch = self.recorder, self.observer.reach.watch
        torch.clear_autocast_cache()  # A checkpoint casts its weights again, as it would later.
        recorder.in_backward, recorder.state = True, None
        recorder.current, recorder.steps = dict(self._after_forward), []
        results = [self.results[n] for n in ends]
        starts = [x for x in self.inputs if x.requires_grad]
        # A checkpoint runs parts of the module again.
        with (
            self._faking(True),
            _attributes.with_fakes(self.module, self._fakes),
            _scoped(self.module, self._assigned, recorder),
        ):
            tangents = [torch.empty(x.shape, dtype=x.dtype, device="cpu") for x in results]
            values = {n: recorder.hold(x, None) for n, x in zip(ends, tangents, strict=True)}
            cast = torch.autocast("cpu", autocast, autocast is not None)
            with cast, recorder, self.observer.observing():
                found = torch.autograd.grad(results, starts, tangents, True, allow_unused=True)
            pairs = zip(starts, found, strict=True)
            views = {
                id(x): recorder.view(gradient) for x, gradient in pairs if gradient is not None
            }
            for x, after in zip(self.inputs, self.final, strict=True):
                if recorder.view(x).value is not after.value:
                    raise UncapturableError("its backward pass writes to a buffer or an argument")
        holds = None
        if self.observer.saw_model:
            for change in watch.changes():
                raise Unrepeatable(f"it changes {change.what}")
            holds = watch.checker()
        return Backward(recorder.steps, values, [views.get(id(x)) for x in self.inputs], holds)

    def guard(self) -> str:
        """What has been taken for granted so far, as an expression of the sources t0, t1..."""
        text = self.shapes.produce_guards_expression(self.sources, ignore_static=False)
        return (text or "True").replace("L['", "(").replace("']", ")")
