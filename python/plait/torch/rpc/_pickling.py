"""Python values as parcels: a pickle, and beside it the tensors and references that it names."""

import io
import pickle
import types
from typing import Any

import torch
from torch import Tensor

from plait import _core
from plait._errors import ArgumentError, Error
from plait.torch.rpc import _tensors
from plait.torch.rpc._state import thread

# The pickle, the addresses and sizes of the spans, the references, and what owns the spans.
Parcel = tuple[bytes, list[int], list[_core.Reference], list[Tensor]]
DeviceMap = dict[torch.device, torch.device]

_TAIL = 8  # With tensors, the pickle is followed by one of their layouts, and then by that's size.
_jit: Any = torch.jit
_PLAIN = (types.FunctionType, types.BuiltinFunctionType, type)


class Travelling:
    """Something that can be pickled only for another worker."""

    __slots__ = ()

    def _reduce_for(self, packer: "Packer") -> tuple[Any, ...]:
        raise NotImplementedError


class Packer(pickle.Pickler):
    """For one value at a time."""

    def __init__(self) -> None:
        self.chunks: list[bytes] = []
        super().__init__(types.SimpleNamespace(write=self.chunks.append), protocol=5)
        self.tensors: list[Tensor] = []
        self.references: list[_core.Reference] = []
        self.context: Any = None
        self.devices: DeviceMap | None = None
        self.for_operator = False

    def reducer_override(self, value: Any) -> Any:
        if type(value) in _PLAIN:
            return NotImplemented
        if isinstance(value, Tensor):
            return self._reduce_tensor(value)
        if isinstance(value, Travelling):
            return value._reduce_for(self)
        if isinstance(value, torch._C.Future):
            raise ArgumentError("Can not pickle torch.futures.Future: wait for it first")
        if isinstance(value, torch.jit.ScriptModule):
            _jit.save(value, saved := io.BytesIO())
            return _script_module, (saved.getvalue(),)
        return NotImplemented

    def _reduce_tensor(self, tensor: Tensor) -> Any:
        kind = type(tensor)
        if kind is not Tensor and not (self.for_operator and kind is torch.nn.Parameter):
            return _reduce_subclass(tensor)
        if tensor.requires_grad:
            context = self.context
            if context is None or not torch.is_grad_enabled():
                return _leaf, (tensor.detach(),)
            data: Any = tensor.detach()
            if kind is Tensor and not self.devices and _is_plain(data):
                self.tensors.append(data)
                data = len(self.tensors) - 1
            return context.record_send(tensor, data)
        if tensor.layout is not torch.strided or tensor.is_quantized or tensor.is_nested:
            return _reduce_other_layout(tensor)
        target = self.devices.get(tensor.device) if self.devices else None
        if not tensor.is_cpu:
            if tensor.is_meta:
                return NotImplemented
            if target is None:
                raise ArgumentError(
                    f"a tensor is on {tensor.device}, for which there is no device map: move it to "
                    "the CPU, or call set_device_map on the options of the worker that calls"
                )
            tensor = tensor.cpu()
        if tensor.is_conj() or tensor.is_neg():
            tensor = tensor.resolve_conj().resolve_neg()
        self.tensors.append(tensor.detach() if kind is not Tensor else tensor)
        index = len(self.tensors) - 1
        return (attached_tensor, (index,)) if target is None else (_tensor_on, (index, target))

    def attach(self, reference: _core.Reference) -> int:
        self.references.append(reference)
        return len(self.references) - 1


def _is_plain(tensor: Tensor) -> bool:
    dense = tensor.layout is torch.strided and not tensor.is_nested
    return dense and tensor.is_cpu and not tensor.is_conj() and not tensor.is_neg()


def _reduce_subclass(tensor: Tensor) -> Any:
    """A Parameter pickles itself as a new leaf around its plain data, as PyTorch's RPC has it."""
    kind: Any = type(tensor)
    own = ("__reduce_ex__", "__torch_dispatch__", "__setstate__")
    if any(getattr(kind, name) is not getattr(Tensor, name) for name in own):
        return NotImplemented
    return _subclass, (tensor.as_subclass(Tensor), kind, torch._utils._get_obj_state(tensor))


def _reduce_other_layout(tensor: Tensor) -> Any:
    if tensor.is_sparse:
        parts = (tensor._indices(), tensor._values(), tuple(tensor.shape), tensor.is_coalesced())
        return _coordinates, parts
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        indices = tensor.crow_indices(), tensor.col_indices()
    elif tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        indices = tensor.ccol_indices(), tensor.row_indices()
    else:
        return NotImplemented
    return _compressed, (*indices, tensor.values(), tuple(tensor.shape), tensor.layout)


def attached_tensor(index: int) -> Any:
    return thread.attachments[0][index]


def _tensor_on(index: int, device: torch.device) -> Any:
    return attached_tensor(index).to(device)


def attached_reference(index: int) -> Any:
    return thread.attachments[1][index]


def _leaf(tensor: Tensor) -> Tensor:
    return tensor.requires_grad_()


def _subclass(tensor: Tensor, kind: Any, state: Any) -> Any:
    return torch._utils._set_obj_state(tensor.as_subclass(kind), state)


def _coordinates(indices: Tensor, values: Tensor, shape: Any, coalesced: bool) -> Tensor:
    return torch.sparse_coo_tensor(
        indices, values, shape, check_invariants=False, is_coalesced=coalesced
    )


def _compressed(outer: Tensor, inner: Tensor, values: Tensor, shape: Any, layout: Any) -> Tensor:
    return torch.sparse_compressed_tensor(
        outer, inner, values, shape, layout=layout, check_invariants=False
    )


def _script_module(saved: bytes) -> Any:
    return _jit.load(io.BytesIO(saved))


def local_copy(value: Any) -> Any:
    """What a worker would get if it sent `value` to itself, but with the very same tensors."""
    shared: list[Any] = []

    class Pickler(pickle.Pickler):
        def persistent_id(self, part: Any) -> int | None:
            if not isinstance(part, Tensor | Travelling | torch.jit.ScriptModule):
                return None
            shared.append(part)
            return len(shared) - 1

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, index: Any) -> Any:
            return shared[index]

    if isinstance(value, Tensor):
        return value
    Pickler(data := io.BytesIO(), 5).dump(value)
    return Unpickler(io.BytesIO(data.getvalue())).load()


_spare: list[Packer] = []


def pack(
    value: Any, context: Any = None, devices: DeviceMap | None = None, for_operator: bool = False
) -> tuple[Parcel, bool]:
    """Also says whether any part is so large that it is lent to the link, and not copied."""
    try:
        packer = _spare.pop()
    except IndexError:
        packer = Packer()
    packer.context, packer.devices, packer.for_operator = context, devices, for_operator
    packer.dump(value)
    chunks, tensors, references = packer.chunks, packer.tensors, packer.references
    spans: list[int] = []
    large = False
    if tensors:
        layouts, spans = _tensors.flatten(tensors)
        chunks.append(tail := pickle.dumps(layouts, 5))
        chunks.append(len(tail).to_bytes(_TAIL, "little"))
        if large := max(spans[1::2]) >= _core.LARGE_BUFFER:
            tensors = [tensor.detach() for tensor in tensors]  # The program may swap their data.
    data = b"".join(chunks)
    chunks.clear()
    packer.tensors, packer.references, packer.context = [], [], None
    # Clearing takes as long as the memo has ever been.
    if len(data) < 4096:
        packer.clear_memo()
        _spare.append(packer)
    return (data, spans, references, tensors), large or len(data) >= _core.LARGE_BUFFER


def unpack(buffers: list[Any], references: list[_core.Reference]) -> Any:
    data = buffers[0]
    outer = None
    try:
        if len(buffers) == 1 and not references:
            return pickle.loads(data)
        tensors = None
        if len(buffers) > 1:
            size = int.from_bytes(data[-_TAIL:], "little")
            tensors = _tensors.rebuild(pickle.loads(data[-_TAIL - size : -_TAIL]), buffers)
        outer = (thread.attachments,)
        thread.attachments = (tensors, references)
        return pickle.loads(data)
    except (AttributeError, ImportError) as error:
        raise Error(
            f"{error}. The RPC pickler does not serialize the code of a function or a class, only "
            "its name: both workers must be able to import it"
        ) from error
    finally:
        if outer:
            thread.attachments = outer[0]
