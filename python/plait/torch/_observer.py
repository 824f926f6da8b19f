"""Seeing what a module's Python code does while it is captured, besides running ops.

A graph repeats only the ops. So the state that the code reads has to be watched, and code that
prints, warns, draws from Python's generator or reads the clock is stopped before it does.
"""

import contextlib
import datetime
import dis
import functools
import gc
import importlib.util
import io
import random
import socket
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor

from plait.torch import _builtins, _symbols
from plait.torch._frames import Owner, is_model, owner_of, principal
from plait.torch._reach import Reach

_OUTSIDE = frozenset(("time", "posix", "io", "_io", "_socket", "select", "resource"))
_OUTSIDE_TYPES = (random.Random, io.IOBase, socket.socket)
_BUILTINS = frozenset(("print", "input", "breakpoint", "globals", "start_new_thread"))
_WARNS = ("warn", "warn_explicit")
_CLOCKS = ("now", "utcnow", "today")
_ASKS_LEVEL = ("isEnabledFor", "getEffectiveLevel")
_READS_MEMORY = ("tolist", "numpy", "data_ptr")
ASK_LAYOUT = frozenset(("is_contiguous", "stride", "storage_offset", "as_strided"))
_LAYOUTS = ASK_LAYOUT | {"contiguous", "reshape", "flatten"}  # These copy, or not, by the layout.
# What these do happens once in a process, or has no bearing on results.
_UNSEEN = ("importlib", "_frozen_importlib", "inspect", "linecache", "warnings")
_GENERIC = ("copy", "dataclasses")  # They go through all attributes of an object.
_NO_OPS = ("torch.random", "plait.torch._random", "torch.serialization", "torch.utils.tensorboard")
_TENSORS = ("torch._tensor", FakeTensor.__module__)


class Unrepeatable(BaseException):
    """The module must run op by op, and the message says why. Its own handlers let this pass."""


def holds_fake(things: Iterable[object], known: Iterable[int] = ()) -> bool:
    """Whether a fake tensor or a symbol is anywhere inside. It skips the objects that are known."""
    pending, seen = list(things), set(known)
    while pending:
        x = pending.pop()
        if issubclass(type(x), FakeTensor) or type(x) in _symbols.PLAIN:
            return True
        if id(x) not in seen and not issubclass(type(x), type | types.ModuleType | Tensor):
            seen.add(id(x))
            is_function = type(x) is types.FunctionType
            pending += [x.__closure__, x.__defaults__] if is_function else gc.get_referents(x)  # type: ignore[attr-defined]
    return False


@contextlib.contextmanager
def profiled(function: Callable[..., object] | None) -> Iterator[None]:
    was: Any = sys.getprofile()
    sys.setprofile(function)
    try:
        yield
    finally:
        # That of cProfile is no function.
        sys.setprofile(was) if was is None or callable(was) else was.enable()


def _texts(constants: Iterable[object]) -> Iterator[str]:
    for x in constants:
        if isinstance(x, tuple | frozenset):
            yield from _texts(x)
        elif isinstance(x, str):
            yield x


@functools.lru_cache(4096)
def _outer_names(code: types.CodeType) -> tuple[list[str], list[str]]:
    """The globals that it uses, and the modules that it imports."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    return (
        [it.argval for it in steps if it.opname.endswith("_GLOBAL") or it.opname == "LOAD_NAME"],
        [
            "." * level.argval + (it.argval if parts.argval else it.argval.partition(".")[0])
            for level, parts, it in zip(steps, steps[1:], steps[2:], strict=False)
            if it.opname == "IMPORT_NAME"
        ],
    )


class Observer:
    def __init__(self, reach: Reach) -> None:
        self.reach = reach
        self.saw_model = False  # Whether the latest observation saw code other than PyTorch's.
        self.layout_calls: set[str] = set()  # Methods of tensors that their strides bear on.
        self._inference = torch.is_inference_mode_enabled()
        self._stopped: Unrepeatable | None = None
        self._done: set[int] = set()  # Code that needs no second look.
        self._until: types.FrameType | None = None  # Nothing counts until this one returns.
        self._stand_ins: dict[str, Any] = {}
        self._shadowed: list[tuple[dict[str, Any], str]] = []

    @contextlib.contextmanager
    def observing(self) -> Iterator[None]:
        self._done, self._until, self._stopped, self.saw_model = set(), None, None, False
        self._stand_ins = _builtins.stand_ins(self._name)
        collects = gc.isenabled()
        gc.disable()  # A collection runs code that is not the module's.
        FakeTensor.grad = property(self._gradient, vars(torch._C.TensorBase)["grad"].__set__)  # type: ignore[assignment]
        try:
            with _symbols.disguised(), profiled(self._event):
                yield
        finally:
            del FakeTensor.grad
            if collects:
                gc.enable()
            self._stand_ins = {}
            while self._shadowed:
                table, name = self._shadowed.pop()
                table.pop(name, None)
            if self._stopped is not None:  # Even if the module has caught it.
                raise self._stopped

    def _stop(self, what: str, frame: types.FrameType) -> NoReturn:
        self._stopped = Unrepeatable(f"it {what} at {frame.f_code.co_filename}:{frame.f_lineno}")
        raise self._stopped

    def _stop_for_model(self, what: str, frame: types.FrameType | None) -> None:
        if is_model(frame) and (site := principal(frame)[1]):
            self._stop(what, site)

    def _stop_for_user(self, what: str, frame: types.FrameType | None) -> None:
        """For the settings that a capture overrides, so that PyTorch's layers avoid a kernel."""
        owner, site = principal(frame)
        if owner is Owner.USER and site:
            self._stop(what, site)

    def _gradient(self, fake: FakeTensor) -> Any:
        self._stop_for_model("reads a gradient", sys._getframe(1))
        return vars(torch._C.TensorBase)["grad"].__get__(fake)

    def _event(self, frame: types.FrameType, event: str, argument: Any) -> None:
        if self._until is not None:
            if frame is self._until and event == "return":
                self._until = None
                self._resume(frame, argument)
        elif event == "call":
            if id(frame.f_code) not in self._done:
                self._enter(frame)
        elif event == "c_call":
            self._check_builtin(frame, argument)

    def _resume(self, frame: types.FrameType, result: object) -> None:
        if id(frame.f_code) in self.reach.cached:
            if holds_fake([result]):
                self._stop("caches a tensor", frame)
            self.reach.follow(result)
            self._check_reach()
        if isinstance(result, types.ModuleType) and principal(frame.f_back)[0] is Owner.USER:
            self.reach.follow(result)

    def _enter(self, frame: types.FrameType) -> None:
        code, module = frame.f_code, str(frame.f_globals.get("__name__"))
        unseen = module.startswith(_UNSEEN) and owner_of(module) is Owner.HELPER
        if unseen or id(code) in self.reach.cached:
            self._until = frame
        elif module.startswith(_NO_OPS):
            if "seed" not in code.co_name or code.co_name == "initial_seed":
                self._stop_for_model(f"calls {code.co_name}", frame.f_back)
        elif module in _TENSORS and code.co_name in ("__repr__", "__format__"):
            self._stop_for_model("formats a tensor", frame.f_back)
        elif module == "logging":
            if code.co_name == "_log":
                self._stop_for_model("logs", frame)
                self._until = frame
            elif code.co_name in _ASKS_LEVEL and is_model(frame):
                self.reach.follow(frame.f_locals["self"])
        elif module == "torch.backends.mha":
            self._stop_for_user(f"calls {code.co_name}", frame.f_back)
        elif (owner := owner_of(module)) is not Owner.HELPER or is_model(frame):
            self._done.add(id(code))
            self.reach.run(code)
            if owner is not Owner.TRACER:
                self._read(frame, module, owner)
            self._check_reach()

    def _read(self, frame: types.FrameType, module: str, owner: Owner) -> None:
        """Watches what the code can reach, before it runs."""
        code, table = frame.f_code, frame.f_globals
        self.saw_model = True
        self.reach.learn([code.co_name, *code.co_names, *_texts(code.co_consts)])
        if owner is Owner.LAYERS:
            return
        if module in _GENERIC or not {"vars", "__dict__", "dir"}.isdisjoint(code.co_names):
            self.reach.learn_all()
        names, imports = _outer_names(code)
        if owner is Owner.HELPER:
            self.reach.use_globals(table, names if module == "os" else ())  # For `getenv`.
            return
        self.reach.use_globals(table, names)
        for name in imports:
            with contextlib.suppress(ImportError):
                name = importlib.util.resolve_name(name, table.get("__package__"))
                self.reach.follow(sys.modules.get(name))
        for name in self._stand_ins.keys() & set(names).difference(table):
            table[name] = self._stand_ins[name]
            self._shadowed.append((table, name))

    def _name(self, name: str) -> None:
        with profiled(None):
            self.reach.learn([name])
        self._check_reach()

    def _check_reach(self) -> None:
        if why := self.reach.obstacle():
            self._stopped = Unrepeatable(why)
            raise self._stopped

    def _check_builtin(self, frame: types.FrameType, function: Any) -> None:
        holder, name = function.__self__, function.__name__
        kind = type(holder)
        if kind is types.ModuleType or holder is None:
            outside = function.__module__ in _OUTSIDE and name != "fspath"
            effect = outside or name in _BUILTINS
            effect |= function.__module__ == "_warnings" and name in _WARNS
            effect |= self._inference and name == "is_inference_mode_enabled"
            if name == "_get_mkldnn_enabled":
                self._stop_for_user("asks whether oneDNN is enabled", frame.f_back)
        elif kind in (Tensor, nn.Parameter) and name in _READS_MEMORY:
            frame = frame.f_back if frame.f_code.co_name == "__array__" else frame  # type: ignore[assignment]
            effect = True
        elif kind is FakeTensor:
            effect = name == "retain_grad"
            if name in _LAYOUTS and principal(frame)[0] is Owner.USER:
                self.layout_calls.add(name)
        elif kind is _symbols.CACHED:
            effect = name in ("cache_clear", "cache_info")
        elif name in _CLOCKS:
            effect = isinstance(holder, type) and issubclass(holder, datetime.date)
        else:
            effect = id(holder) in self.reach.opaque or issubclass(kind, _OUTSIDE_TYPES)
        if effect:
            self._stop_for_model(f"calls {name}", frame)
