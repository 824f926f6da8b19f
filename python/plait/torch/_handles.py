"""Turning handles and remote tensors into each other, on their worker."""

import torch
from torch import Tensor

from plait import _core, _scope, ops
from plait._errors import ArgumentError
from plait._handle import Handle
from plait.torch import _device, _opening


def from_handle(handle: Handle) -> Tensor:
    """A remote tensor with a copy of the handle's value, on the same device."""
    if not isinstance(handle, Handle):
        raise ArgumentError(f"expected a handle, not {type(handle).__name__}")
    name, shape, _ = handle._spec()
    if shape is None or not handle.device:  # Without a device it has failed, which this raises.
        shape = handle.shape
    device = _opening.device_in(handle._cluster, handle.device)
    with _scope.entered(_scope.current.get()._replace(device=handle.device)):
        storage = ops.run("bitcast", handle, dtype="uint8")
    like = torch.empty(shape, dtype=getattr(torch, name), device="meta")
    made: Tensor = _device.native().hold(storage._native.capsule(), like, device)
    return made


def to_handle(tensor: Tensor) -> Handle:
    """A handle to a copy of a remote tensor's value, on the same device. No gradient flows back."""
    if not isinstance(tensor, Tensor) or not _device.is_remote(tensor) or tensor.is_sparse:
        raise ArgumentError("expected a dense remote tensor: plait.tensor takes a local one")
    native = _device.native()
    cluster = _device.places[tensor.device.index][0]
    packed = tensor.detach().clone(memory_format=torch.contiguous_format)
    storage = Handle(cluster, _core.Handle.of_capsule(native.contents(packed)))
    with _scope.entered(_scope.current.get()._replace(device=native.name_of(tensor))):
        values = ops.run("bitcast", storage, dtype=str(tensor.dtype).removeprefix("torch."))
        made: Handle = values.reshape(tuple(tensor.shape))
    return made
