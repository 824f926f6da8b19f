"""The options of `init_rpc`."""

from collections.abc import Iterable, Mapping

import torch

from plait._errors import ArgumentError
from plait.torch.rpc import constants

Device = int | str | torch.device


class RpcBackendOptions:
    """`rpc_timeout` is the default timeout of a call. `init_method` is PyTorch's URL of a store."""

    def __init__(
        self,
        rpc_timeout: float = constants.DEFAULT_RPC_TIMEOUT_SEC,
        init_method: str = constants.DEFAULT_INIT_METHOD,
    ) -> None:
        if not hasattr(rpc_timeout, "__float__"):
            raise TypeError(
                f"incompatible constructor arguments: rpc_timeout is {rpc_timeout!r}, "
                "but must be a number of seconds"
            )
        self.rpc_timeout = float(rpc_timeout)
        self.init_method = init_method


class TensorPipeRpcBackendOptions(RpcBackendOptions):
    """The same, and more.

    `num_worker_threads` is how many calls this worker runs at once. `init_timeout` is how long
    `init_rpc` waits for the others. `device_maps` is as for `set_device_map`. `devices`,
    `_transports` and `_channels` have no effect.
    """

    def __init__(
        self,
        *,
        num_worker_threads: int = constants.DEFAULT_NUM_WORKER_THREADS,
        rpc_timeout: float = constants.DEFAULT_RPC_TIMEOUT_SEC,
        init_method: str = constants.DEFAULT_INIT_METHOD,
        init_timeout: float = constants.DEFAULT_INIT_TIMEOUT_SEC,
        device_maps: Mapping[str, Mapping[Device, Device]] | None = None,
        devices: Iterable[Device] | None = None,
        _transports: list[str] | None = None,
        _channels: list[str] | None = None,
    ) -> None:
        super().__init__(rpc_timeout, init_method)
        self.num_worker_threads = num_worker_threads
        self.init_timeout = init_timeout
        self.device_maps: dict[str, dict[torch.device, torch.device]] = {}
        for name, device_map in (device_maps or {}).items():
            self.set_device_map(name, device_map)
        self.set_devices(devices or ())

    def set_device_map(self, to: str, device_map: Mapping[Device, Device]) -> None:
        """Says on which device of the worker `to` a tensor arrives. Results go the reverse way."""
        merged = dict(self.device_maps.get(to, {}))
        for here, there in ((_device(k), _device(v)) for k, v in device_map.items()):
            if merged.setdefault(here, there) != there or [*merged.values()].count(there) > 1:
                raise ArgumentError(
                    f"a device map only supports 1-to-1 mapping, but that for {to!r} would have "
                    f"{here} to {there} beside another pair with one of those"
                )
        self.device_maps[to] = merged

    def set_devices(self, devices: Iterable[Device]) -> None:
        self.devices = [_device(device) for device in devices]


def _device(given: Device) -> torch.device:
    device = torch.device("cuda", given) if isinstance(given, int) else torch.device(given)
    return torch.device("cuda", 0) if device == torch.device("cuda") else device
