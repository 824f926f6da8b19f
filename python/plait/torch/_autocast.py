"""Remote tensors follow the CPU's autocast, since they stand for tensors of this process."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet
from torch.jit._builtins import _register_builtin
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from plait.torch import _device

_KEYS = DispatchKeySet(DispatchKey.AutocastCPU) | DispatchKeySet(DispatchKey.AutocastPrivateUse1)
_libraries = [torch.library.Library(space, "IMPL") for space in ("aten", "_")]


def state() -> torch.dtype | None:
    return torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None


def was_on() -> bool:
    """For a dispatch mode, in which it is off: whether the code that called the op had it on."""
    with torch.overrides.enable_reentrant_dispatch():
        return state() is not None


class _Casts(TorchDispatchMode):
    """Notes the types that tensors are cast to, and stops at the first op that does more."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.types: list[torch.dtype] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not torch.ops.aten._to_copy.default:
            raise NotImplementedError
        self.types.append(kwargs["dtype"])
        return func(*args, **kwargs)


def _mapped(change: Callable[[Tensor], Tensor], x: Any) -> Any:
    if isinstance(x, list | tuple):
        return [_mapped(change, part) for part in x]
    if isinstance(x, dict):
        return {name: _mapped(change, part) for name, part in x.items()}
    return change(x) if isinstance(x, Tensor) else x


def _is_eligible(x: Tensor) -> bool:
    return x.is_floating_point() and x.dtype != torch.float64


def _casts(op: Any, given: Any, dtype: torch.dtype) -> list[torch.dtype]:
    """What the CPU's autocast would cast this op's tensors to, if they all had that type."""
    casts = _Casts()
    with _disable_current_modes(), torch._C.DisableTorchFunction(), torch.inference_mode(False):
        args, kwargs = _mapped(lambda _: torch.empty(0, dtype=dtype, device="cpu"), given)
        with torch.autocast("cpu", torch.bfloat16), casts, contextlib.suppress(Exception):
            op(*args, **kwargs)
    return casts.types[:1]


def _kernel(op: Any) -> Callable[..., Any]:
    # PyTorch does not publish its rule for each op, and the rules change between releases.
    rule: tuple[bool, bool] | None = None

    def run(*args: Any, **kwargs: Any) -> Any:
        nonlocal rule
        if (lower := state()) is not None:
            lowers, raises = rule = rule or (
                _casts(op, (args, kwargs), torch.float32) == [torch.bfloat16],
                _casts(op, (args, kwargs), torch.bfloat16) == [torch.float32],
            )
            target = lower if lowers else torch.float32
            if not lowers and not raises:  # Then it takes the widest of its inputs' types.
                present: set[torch.dtype] = set()
                _mapped(lambda x: present.add(x.dtype) or x, (args, kwargs))  # type: ignore[func-returns-value]
                target = torch.float32 if torch.float32 in present else lower
            args, kwargs = _mapped(lambda x: x.to(target) if _is_eligible(x) else x, (args, kwargs))
        with torch._C._ExcludeDispatchKeyGuard(_KEYS):
            return op(*args, **kwargs)

    return run


def _for_both(original: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(original)
    def set_both(*given: Any) -> None:
        if len(given) == 2 and given[0] in ("cpu", _device.NAME):
            original("cpu", given[1])
            original(_device.NAME, given[1])
        else:
            original(*(given if len(given) != 1 else ("cuda", *given)))

    return set_both


def _folded(getter: Any) -> Any:
    """Dynamo takes its result as a constant, as it does that of the function which it replaces."""
    getter._dynamo_marked_constant = True
    return getter


def _keep_unnamed_device() -> None:
    """Where none is named it is a GPU. PyTorch would now take ours, and pick other kernels."""
    original = torch.is_autocast_enabled

    @functools.wraps(original)
    def is_enabled(device_type: str = "cuda") -> bool:
        return original(device_type)

    torch.is_autocast_enabled = _folded(is_enabled)
    _register_builtin(is_enabled, "aten::is_autocast_enabled")  # For TorchScript.


def register() -> None:
    own, others = _libraries
    key = "AutocastPrivateUse1"
    others.fallback(torch.library.fallthrough_kernel, key)
    for name in torch._C._dispatch_get_registrations_for_dispatch_key("AutocastCPU"):
        if name.startswith("aten::"):
            packet, _, overload = name.removeprefix("aten::").partition(".")
            op = getattr(getattr(torch.ops.aten, packet), overload or "default")
            own.impl(op, _kernel(op), key)
    for name in ("enabled", "dtype"):
        setter = _for_both(getattr(torch, f"set_autocast_{name}"))
        setattr(torch, f"set_autocast_{name}", setter)
    torch.set_autocast_enabled("cpu", torch.is_autocast_enabled("cpu"))
    torch.set_autocast_dtype("cpu", torch.get_autocast_dtype("cpu"))
    _keep_unnamed_device()
    get_dtype = torch.get_autocast_dtype
    torch.get_autocast_dtype = _folded(
        functools.wraps(get_dtype)(
            lambda device_type: get_dtype("cpu" if device_type == _device.NAME else device_type)
        )
    )
