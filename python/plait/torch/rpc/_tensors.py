"""Dense tensors as spans of memory, and back.

A view sends what lies between its first and its last element, and keeps its strides. If most of
that is gaps, it sends a copy. Tensors of one message that overlap share a span, and so overlap on
the other side too.
"""

from collections.abc import Sequence
from typing import Any

import torch

from plait._core import LARGE_BUFFER
from plait._errors import ArgumentError

# The index of its span, its type, shape and strides, and its offset in the span.
Layout = tuple[int, str, tuple[int, ...], tuple[int, ...], int]

_CHEAPER_THAN_A_COPY = 8 << 10
_DTYPES = {str(it)[6:]: it for it in vars(torch).values() if isinstance(it, torch.dtype)}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


def _extent(tensor: torch.Tensor) -> int:
    if tensor.is_contiguous():
        return tensor.nbytes
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.itemsize


def _needs_copy(tensor: torch.Tensor, extent: int) -> bool:
    if tensor._is_zerotensor():  # It has no memory.
        return True
    held = tensor.untyped_storage().nbytes()
    if held < tensor.storage_offset() * tensor.itemsize + extent:
        raise ArgumentError(
            f"a tensor of shape {tuple(tensor.shape)} has a storage of {held} bytes"
        )
    # A small tensor must not be lent, since the program may change it at once.
    return extent > _CHEAPER_THAN_A_COPY and (
        extent >= 2 * tensor.nbytes or tensor.nbytes < LARGE_BUFFER <= extent
    )


def flatten(tensors: list[torch.Tensor]) -> tuple[list[Layout], list[int]]:
    """Gives the layouts, and the address and size of each span. It puts copies into `tensors`."""
    pieces = []
    for index, tensor in enumerate(tensors):
        size = _extent(tensor)
        if size and _needs_copy(tensor, size):
            tensor = tensors[index] = tensor.clone()
            size = tensor.nbytes
        pieces.append((_NAMES[tensor.dtype], tensor.data_ptr(), size, index))
    pieces.sort()
    layouts: list[Any] = [None] * len(tensors)
    spans: list[int] = []
    latest, start, end = "", 0, 0
    for dtype, address, size, index in pieces:
        tensor = tensors[index]
        offset, misaligned = divmod(address - start, tensor.itemsize)
        if dtype != latest or address >= end or misaligned or size == 0:
            latest, start, end, offset = dtype, address, address, 0
            spans += (start, 0)
        end = max(end, address + size)
        spans[-1] = end - start
        layouts[index] = (len(spans) // 2, dtype, tuple(tensor.shape), tensor.stride(), offset)
    return layouts, spans


def rebuild(layouts: list[Layout], buffers: Sequence[Any]) -> list[torch.Tensor]:
    """None of them is a view in autograd's sense, which would forbid some uses."""
    tensors = []
    first: dict[int, torch.Tensor] = {}
    for span, name, shape, strides, offset in layouts:
        if len(buffers[span]) == 0:
            tensor = torch.empty_strided(shape, strides, dtype=_DTYPES[name], device="cpu")
        elif span in first:
            storage = first[span].untyped_storage()
            tensor = first[span].new_empty(0).set_(storage, offset, shape, strides)
        else:
            tensor = first[span] = torch.frombuffer(buffers[span], dtype=_DTYPES[name])
            if strides != (1,) or shape != tensor.shape:
                tensor.as_strided_(shape, strides, offset)
        tensors.append(tensor)
    return tensors
