"""Modules that run as one partitioned call."""

import functools
from typing import Any, TypeVar

import torch
from torch import nn

from plait.torch import _stages

_Module = TypeVar("_Module", bound=nn.Module)


class _Forward:
    """To the class it is the module's own, whose signature libraries read.

    It can be replaced, as Accelerate does for autocast, and the module that shares all other
    attributes keeps its own.
    """

    def __init__(self, of_class: Any, of_object: Any) -> None:
        self._of_class = of_class
        self._partitioned = self._of_object = of_object

    def __get__(self, module: object, kind: object = None) -> Any:
        return self._of_class if module is None else self._of_object

    def __set__(self, module: object, forward: Any) -> None:
        self._of_object = forward

    def __delete__(self, module: object) -> None:
        self._of_object = self._partitioned


def function(module: _Module, devices: _stages.Devices = None) -> _Module:
    """Spreads a module over workers, and gives one that runs as a single partitioned call.

    `devices` maps names of submodules to devices. It can also be one device, or "auto" for
    consecutive stages over the cluster's CPUs. A submodule that is not named goes with its
    parent; failing that it stays on its worker, or joins the one before it.

    The weights move in place, and the result shares them and all other attributes with `module`. It
    takes local or remote tensors and gives remote ones at once. It also has `traces`, which counts
    how often it was captured, and `explain(*args, **kwargs)`, which shows the partitions.

    A module that does more than a graph can repeat, such as a hook that collects activations, runs
    op by op on its remote weights. It warns once, and says why.
    """
    from plait.torch._partitioned import Partitioned

    module = getattr(type(module), "_plait_original", lambda: module)()
    partitioned = Partitioned(module, devices)
    call = torch.compiler.disable(partitioned.call)

    @functools.wraps(module.forward)
    def forward(*args: Any, **kwargs: Any) -> Any:
        return call(args, kwargs)

    cls = type(module)
    members = {
        "__module__": cls.__module__,
        "forward": _Forward(cls.forward, forward),
        "traces": property(lambda _: partitioned.traces),
        "explain": lambda _, /, *args, **kwargs: partitioned.explain(args, kwargs),
        # A copy is an ordinary module again.
        "__reduce_ex__": lambda _, protocol: (_itself, (module,)),
        "_plait_original": staticmethod(lambda: module),
    }
    fast: _Module = object.__new__(type(cls)(cls.__name__, (cls,), members))  # type: ignore[misc]
    object.__setattr__(fast, "__dict__", module.__dict__)
    return fast


def _itself(module: nn.Module) -> nn.Module:
    return module
