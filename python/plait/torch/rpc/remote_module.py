"""A module that lives on another worker."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import nn
from torch.distributed.remote_device import _remote_device
from torch.utils._pytree import tree_map_only

from plait._errors import ArgumentError
from plait.torch.rpc._agent import ANNOUNCED
from plait.torch.rpc._futures import Future
from plait.torch.rpc._pickling import Packer, Travelling
from plait.torch.rpc._rref import RRef, collected
from plait.torch.rpc._state import current_agent
from plait.torch.rpc.api import remote

__all__ = ["RemoteModule"]


class RemoteModule(nn.Module, Travelling):
    """Makes `module_cls(*args, **kwargs)` on `remote_device`, like "ps/cpu" or "rank:1/cuda:0".

    Calling it runs that module's `forward` there. It can be sent to other workers.
    """

    def __init__(
        self,
        remote_device: str,
        module_cls: Callable[..., nn.Module],
        args: tuple[Any, ...] | None = None,
        kwargs: dict[str, Any] | None = None,
    ) -> None:
        self._place(remote_device)
        making = (module_cls, args or (), kwargs or {}, self.device)
        self.module_rref: RRef[nn.Module] = remote(self.on, _create_module, making)

    def _place(self, remote_device: str) -> None:
        super().__init__()
        place = _remote_device(remote_device)
        on = place.worker_name() or place.rank()
        if on is None:
            raise ArgumentError(f'remote_device is {remote_device!r}, but must be like "ps/cpu"')
        self.on = on
        self.device = str(place.device())
        agent = current_agent()
        self.is_device_map_set = bool(agent.device_map(agent.workers.peer_of(on)))

    @staticmethod
    def init_from_module_rref(remote_device: str, module_rref: RRef[nn.Module]) -> "RemoteModule":
        """One for a module that exists."""
        made = RemoteModule.__new__(RemoteModule)
        made._place(remote_device)
        made.module_rref = module_rref
        return made

    def _start(self, func: Callable[..., Any], args: Any, how: int, name: str) -> Any:
        return self.module_rref._start(func, args, None, -1.0, how, name)

    def _call(self, func: Callable[..., Any], args: Any, name: str) -> Any:
        return self.module_rref._agent.result_of(self._start(func, args, 0, name))

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(_forward, (self.device, self.is_device_map_set, args, kwargs), "forward")

    def forward_async(self, /, *args: Any, **kwargs: Any) -> Future:
        passed = (self.device, self.is_device_map_set, args, kwargs)
        return collected(self._start(_forward, passed, ANNOUNCED, "forward"))

    def remote_parameters(self, recurse: bool = True) -> list[RRef[nn.Parameter]]:
        """For a DistributedOptimizer."""
        return list(self._call(_parameters, (recurse,), "remote_parameters"))

    def get_module_rref(self) -> RRef[nn.Module]:
        return self.module_rref

    def train(self, mode: bool = True) -> "RemoteModule":
        self._call(_train, (mode,), "train")
        self.training = mode
        return self

    def __repr__(self) -> str:
        return f"RemoteModule({self.on}/{self.device})"

    def _reduce_for(self, packer: Packer) -> tuple[Any, ...]:
        on = self.on if isinstance(self.on, str) else f"rank:{self.on}"
        return RemoteModule.init_from_module_rref, (f"{on}/{self.device}", self.module_rref)

    def __getstate__(self) -> NoReturn:
        raise ArgumentError(
            "Cannot pickle RemoteModule in python pickler. RemoteModule can only be pickled when "
            "using RPC"
        )


def _refusal(name: str) -> Callable[..., NoReturn]:
    advice = ". Please use ``remote_parameters`` instead." if name == "parameters" else ""

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise ArgumentError(f"Method ``{name}`` not supported for RemoteModule{advice}")

    return refuse


# These would act on the stand-in, and silently leave the module as it is.
for _name in (
    *("parameters", "buffers", "children", "modules"),
    *("named_parameters", "named_buffers", "named_children", "named_modules"),
    *("register_buffer", "register_parameter", "add_module", "state_dict", "load_state_dict"),
    *("register_forward_pre_hook", "register_forward_hook", "register_backward_hook"),
    *("apply", "to", "cpu", "cuda", "ipu", "xpu", "type", "float", "double", "half", "bfloat16"),
    *("requires_grad_", "zero_grad", "share_memory", "extra_repr"),
):
    setattr(RemoteModule, _name, _refusal(_name))


def _create_module(make: Callable[..., Any], args: Any, kwargs: Any, device: str) -> nn.Module:
    module = make(*args, **kwargs)
    if not isinstance(module, nn.Module):
        raise ArgumentError(
            "Expect `module_cls(*args, **kwargs)` returns an instance of <class nn.Module>, but it "
            f"has returned a {type(module).__qualname__}"
        )
    return module.to(device)


def _forward(module: nn.Module, device: str, mapped: bool, args: Any, kwargs: Any) -> Any:
    if device == "cpu":
        return module.forward(*args, **kwargs)
    args, kwargs = tree_map_only(torch.Tensor, lambda it: it.to(device), (args, kwargs))
    result = module.forward(*args, **kwargs)
    return result if mapped else tree_map_only(torch.Tensor, torch.Tensor.cpu, result)


def _parameters(module: nn.Module, recurse: bool) -> list[RRef[nn.Parameter]]:
    return [RRef(parameter) for parameter in module.parameters(recurse)]


def _train(module: nn.Module, mode: bool) -> None:
    module.train(mode)
