"""Making arrays, and viewing those that the extension cannot read as they are."""

import math
import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any, SupportsIndex

import numpy as np
from numpy.typing import DTypeLike, NDArray

from plait import _core
from plait._errors import ArgumentError


def empty(shape: int | Sequence[int], dtype: DTypeLike = float) -> NDArray[Any]:
    """An uninitialised array in memory that the ranks on this host map.

    Collectives read it in place instead of copying it. A forked child shares it with its parent.
    """
    try:
        kind = np.dtype(dtype)
        sizes: Sequence[SupportsIndex] = (shape,) if np.ndim(shape) == 0 else shape  # type: ignore[assignment]
        axes = tuple(operator.index(size) for size in sizes)
    except (TypeError, ValueError) as error:
        raise ArgumentError(
            f"cannot make an array of {dtype!r} in shape {shape!r}: {error}"
        ) from None
    if kind.hasobject:
        raise ArgumentError(f"the type {kind} holds Python objects, which cannot be shared")
    size = math.prod(axes) * kind.itemsize
    if any(axis < 0 for axis in axes) or size >= 2**63:
        raise ArgumentError(f"the shape {axes} has a negative size, or is too large")
    return np.ndarray(axes, kind, buffer=_core.mapped_bytes(size))


def _is_torch(x: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(x, torch.Tensor)


def stream_of(x: Any) -> int:
    """The CUDA stream on which `x` is ready. DLPack orders all but PyTorch's before stream 0."""
    return (
        int(sys.modules["torch"].cuda.current_stream(x.device).cuda_stream) if _is_torch(x) else 0
    )


def adapt(x: Any) -> tuple[object, str | None]:
    """A view of `x` that the extension can read, and the name of its type if the view hides it."""
    if _is_torch(x):
        if x.device.type not in ("cpu", "cuda") or str(x.layout) != "torch.strided":
            raise ValueError(
                f"the tensor is {x.layout} on {x.device}, not a dense one on the CPU or on CUDA"
            )
        if x.is_conj() or x.is_neg():
            raise ValueError(
                "the tensor is a lazy view: call resolve_conj() or resolve_neg() first"
            )
        return x.detach(), None
    if not isinstance(x, np.ndarray):
        if hasattr(x, "__dlpack__"):
            return x, None
        try:
            x = np.asarray(memoryview(x))
        except (TypeError, ValueError, NotImplementedError):
            raise ValueError(
                f"expected an array with the buffer protocol or DLPack, but got {type(x).__name__}"
            ) from None
    if x.dtype.hasobject:
        raise ValueError(f"the type {x.dtype} holds Python objects, which cannot be sent")
    return x.view(f"V{x.dtype.itemsize}"), str(x.dtype)


def rows_like(x: Any, rows: Callable[[int], int]) -> Any:
    """An uninitialised array like `x`, with `rows(n)` along the first axis where that has n."""
    if isinstance(x, list | tuple):
        raise ValueError("a list of arrays needs out=")
    if not isinstance(x, np.ndarray) and not _is_torch(x):
        adapt(x)
        if hasattr(x, "__dlpack_device__") and x.__dlpack_device__()[0] != 1:
            raise ValueError("an array that is not on the CPU needs out=")
        x = np.from_dlpack(x) if hasattr(x, "__dlpack__") else np.asarray(memoryview(x))
    shape = (rows(x.shape[0] if x.ndim else 1), *x.shape[1:])
    return np.empty(shape, x.dtype) if isinstance(x, np.ndarray) else x.new_empty(shape)
