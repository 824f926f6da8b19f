"""Teaching PyTorch the device "plait", and giving its indices to the devices of workers."""

import threading
from typing import Any

import torch

from plait import _core, _scope
from plait._cluster import Cluster, current_cluster
from plait._errors import ArgumentError, Error
from plait._handle import tensor
from plait.torch import _device, _integration, _transformers
from plait.torch._adapter import load_remote

_lock = threading.RLock()  # Guards changes of `_device.compiled` and `_device.places`.


def native() -> Any:
    """The compiled part. PyTorch learns of the device when this is first called."""
    with _lock:
        if _device.compiled is None:
            if (other := torch._C._get_privateuse1_backend_name()) != "privateuseone":
                raise Error(f'PyTorch has room for one device from outside, and "{other}" has it')
            _device.compiled = load_remote()
            _integration.register(_device.compiled)
        return _device.compiled


def _complete(cluster: Cluster, name: object) -> str:
    wanted = _core.within(name, _scope.current.get().device)
    for known in cluster.devices:
        if _core.within(wanted, known) == known:
            return known
    if "/device:GPU" in wanted:
        with _scope.device(wanted):
            tensor(0).wait()  # Its error says why there is none.
    raise ArgumentError(f'there is no device "{wanted}", only {", ".join(cluster.devices)}')


def device(name: str | torch.device) -> torch.device:
    """PyTorch's device for one of the current cluster's, like "/job:worker/task:0".

    It serves wherever a device does, as in `torch.zeros(3, device=...)`.
    """
    if isinstance(name, torch.device):
        if name.type != _device.NAME or name.index not in _device.places:
            raise ArgumentError(f"{name} is not the device of a worker")
        return name
    cluster = current_cluster()
    return device_in(cluster, _complete(cluster, name))


def device_in(cluster: Cluster, full_name: str) -> torch.device:
    place = (cluster, full_name)
    module = native()
    with _lock:
        _transformers.adapt()
        index = next((index for index, known in _device.places.items() if known == place), None)
        if index is None:
            free = [
                n
                for n in range(module.most_devices)
                if n not in _device.places or _device.places[n][0].closed
            ]
            if not free:
                raise ArgumentError(
                    f"PyTorch can use at most {module.most_devices} devices at once"
                )
            position = cluster.devices.index(place[1])
            index = position if position in free else free[0]
            module.set_place(index, cluster._native.capsule(), place[1], cluster._in_process)
            _device.places[index] = place
    return torch.device(_device.NAME, index)
