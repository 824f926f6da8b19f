"""Plait's backend as a class with the constructors of ProcessGroupGloo.

Nothing native is loaded until one is called. The object is then of a class that also derives from
the adapter's.
"""

import functools
import os
import sys
import threading
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from plait_autoload import setting

_GLOO: Any = getattr(dist, "ProcessGroupGloo", None)

# The name and the ranks of the group that PyTorch is making, which it does not tell Gloo's class.
making = threading.local()


def replaces_gloo() -> bool:
    return getattr(dist, "ProcessGroupGloo", None) is ProcessGroupGloo


def unwrapped(backend: object) -> Any:
    return getattr(backend, "wrapped_pg", backend)  # Under TORCH_DISTRIBUTED_DEBUG=DETAIL.


def is_plait(backend: object) -> bool:
    kinds = type(unwrapped(backend)).__mro__
    return any(kind.__module__ == "plait_torch_adapter" for kind in kinds)


class _LikeGloo(type):
    def __instancecheck__(cls, backend: object) -> bool:
        # A backend that PyTorch has made, or hands back later, is only of the adapter's class.
        own = cls is ProcessGroupPlait or cls is ProcessGroupGloo
        return (own and is_plait(backend)) or super().__instancecheck__(backend)

    def __getattr__(cls, name: str) -> Any:
        """`_Options`, `create_device` and the like."""
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(_GLOO, name)


@functools.cache
def _with_adapter(kind: type) -> Any:
    from plait.torch._backend import adapter

    native = adapter().Backend
    if issubclass(kind, native):
        return kind
    metaclass = type("_WithAdapter", (type(kind), type(native)), {})
    return metaclass(kind.__name__, (kind, native), {"__module__": kind.__module__})


class ProcessGroupPlait(metaclass=_LikeGloo):
    """Meets the other ranks through `store`, beside any default group.

    The fourth argument is a timeout, or `_Options`, of which only the timeout counts.
    """

    __module__ = "plait.torch"
    _alias = "plait"

    def __new__(cls, *arguments: Any, **options: Any) -> Any:
        from plait.torch._backend import adapter, prepare_adapter, ready_made

        for given in (*arguments, *options.values()):  # A subclass has its own signature.
            if isinstance(given, dist.Store):
                prepare_adapter(given)
        return ready_made() or adapter().Backend.__new__(_with_adapter(cls))

    def __init__(
        self,
        store: dist.Store,
        rank: int,
        size: int,
        timeout: Any = dist.constants.default_pg_timeout,
        enable_reconfigure: bool = False,
        *,
        options: Any = None,
    ) -> None:
        from plait.torch._backend import start

        given = timeout if options is None else options
        limit = getattr(given, "_timeout", given)
        if isinstance(limit, float):
            limit = timedelta(seconds=limit)
        name, ranks = getattr(making, "group", (None, ()))
        start(self, store, rank, size, limit, name, self._alias, not enable_reconfigure, ranks)


class ProcessGroupGloo(ProcessGroupPlait):
    """What that name stands for under PLAIT_AS_GLOO=1."""

    __module__ = "plait.torch"
    _alias = "gloo"
    _announced = False

    def __init__(self, store: dist.Store, rank: int, *arguments: Any, **options: Any) -> None:
        from plait import ArgumentError

        if not setting.is_valid("PLAIT_AS_GLOO"):
            value = os.environ["PLAIT_AS_GLOO"]
            raise ArgumentError(f'PLAIT_AS_GLOO is "{value}", but must be one of: 0, 1')
        if not ProcessGroupGloo._announced and rank == 0 and not dist.is_initialized():
            print('plait: the backend "gloo" is Plait, since PLAIT_AS_GLOO=1', file=sys.stderr)
        ProcessGroupGloo._announced = True
        super().__init__(store, rank, *arguments, **options)
