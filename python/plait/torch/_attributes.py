"""Lending a module fake weights, and keeping fake tensors out of its attributes."""

import contextlib
import copy
import threading
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._pytree import tree_any

from plait.torch._reach import REFRESHED
from plait.torch._recorder import UncapturableError
from plait.torch._structure import is_plain

# A module holds fake weights while it is captured, and a few of PyTorch's settings differ.
capturing = threading.RLock()

_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


def hooks_of(module: nn.Module) -> tuple[int, ...]:
    """The numbers of all hooks that a call of it fires."""
    tables = [getattr(nn.modules.module, f"_global{name}") for name in _HOOKS]
    tables += [vars(part)[name] for part in module.modules() for name in _HOOKS]
    return tuple(number for table in tables for number in table)


def _holds_fake(x: object) -> bool:
    return tree_any(lambda leaf: isinstance(leaf, FakeTensor), x)


def _saved(holder: object) -> dict[str, Any]:
    return {k: copy.copy(v) if type(v) in (list, dict) else v for k, v in vars(holder).items()}


def _restore(holder: object, before: dict[str, Any]) -> list[str]:
    """Takes fake tensors out of it again, and gives the attributes that later calls would miss."""
    changed = []
    state = vars(holder)
    for name, now in list(state.items()):
        was: Any = before.get(name)
        counted = type(was) in (int, float) and now is not was and repr(now) != repr(was)
        if name in ("_parameters", "_buffers"):
            now.clear()
            now.update(was)
        elif counted or name in REFRESHED or (name != "_modules" and _holds_fake(now)):
            state[name] = was
            if name not in before:
                del state[name]
            # Weight norm and pruning compute the attribute anew before each use.
            derived = {f"{name}_v", f"{name}_orig"} & before.get("_parameters", {}).keys()
            if name not in REFRESHED and not derived:
                changed.append(name)
    return changed


@contextlib.contextmanager
def with_fakes(module: nn.Module, fakes: Mapping[Tensor, Tensor]) -> Iterator[None]:
    """Swaps the weights for a while, and refuses assignments that would happen only this once."""
    parts = list(module.modules())
    holders: list[tuple[nn.Module, str, object]] = [(part, "", part) for part in parts]
    holders += [(part, n, x) for part in parts for n, x in vars(part).items() if is_plain(x)]
    saved = [_saved(holder) for _, _, holder in holders]
    tables: list[tuple[nn.Module, Any]] = [
        (p, t) for p in parts for t in (p._parameters, p._buffers)
    ]
    for _, table in tables:
        table.update({name: fakes[real] for name, real in table.items() if real in fakes})
    given = [dict(table) for _, table in tables]
    try:
        yield
        changed = [
            (part, name)
            for (part, table), was in zip(tables, given, strict=True)
            for name in table
            if table[name] is not was.get(name)
        ]
    finally:
        attributes = [
            (part, outer or name)
            for (part, outer, holder), before in zip(holders, saved, strict=True)
            for name in _restore(holder, before)
        ]
    for part, name in changed + attributes:
        raise UncapturableError(
            f"it assigns to {type(part).__name__}.{name}, which would happen only once. A buffer "
            "can be changed in place, as with copy_"
        )
