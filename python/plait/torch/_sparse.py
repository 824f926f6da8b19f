"""Sparse gradients of remote embeddings: COO tensors whose indices and values are remote.

They have the ops that autograd and PyTorch's optimisers use on them, and no others.
"""

import functools
import operator
from typing import Any

import torch
from torch import Tensor

from plait.torch import _device

_KEY = "SparsePrivateUse1"

# Their kernels for the CPU only arrange indices and values, or run other ops on those.
_AS_ON_CPU = [
    *("_sparse_coo_tensor_with_dims", "_sparse_coo_tensor_with_dims_and_tensors"),
    *("empty.memory_format", "empty_like", "zero_", "sparse_resize_", "sparse_resize_and_clear_"),
    *("resize_as_sparse_", "clone", "copy_", "copy_sparse_to_sparse_"),
    *("_indices", "_values", "indices", "values", "_nnz", "sparse_dim", "dense_dim"),
    *("is_coalesced", "_coalesced_", "neg", "neg_", "neg.out", "div.Tensor", "div_.Tensor"),
    *("div.out", "isnan"),
]


def _as_on_cpu(op: Any, *args: Any, **kwargs: Any) -> Any:
    """A new sparse tensor takes the thread's current device, whatever it is asked for."""
    device = kwargs.get("device") or next(x.device for x in args if isinstance(x, Tensor))
    work = functools.partial(op._op_dk, torch.DispatchKey.SparseCPU, *args, **kwargs)
    return _device.native().on_device(device, work)


def _like(x: Tensor, indices: Tensor, values: Tensor, coalesced: bool = False) -> Tensor:
    made: Tensor = torch.ops.aten._sparse_coo_tensor_unsafe(
        indices, values, x.shape, dtype=values.dtype, layout=x.layout, device=values.device
    )
    return made._coalesced_(coalesced)


def _coalesce(x: Tensor) -> Tensor:
    indices, values = x._indices(), x._values()
    if x.sparse_dim() == 1:  # Much the quicker.
        rows, places = indices[0].unique(return_inverse=True)
        unique = rows[None]
    else:
        unique, places = indices.unique(return_inverse=True, dim=1)
    sums = values.new_zeros((unique.shape[1], *values.shape[1:])).index_add_(0, places, values)
    return _like(x, unique, sums, True)


def _add_(x: Tensor, other: Tensor, *, alpha: Any = 1) -> Tensor:
    if x.is_sparse:
        return x.copy_(_add(x, other, alpha=alpha))
    if x.shape != other.shape:
        raise RuntimeError(f"a sparse tensor of {other.shape} cannot be added to one of {x.shape}")
    indices, values = other._indices().to(x.device), other._values().to(x.device, x.dtype)
    if other.sparse_dim() == 1:
        return x.index_add_(0, indices[0], values, alpha=alpha)
    return x.index_put_(tuple(indices), values * alpha, accumulate=True)


def _add(x: Tensor, other: Tensor, *, alpha: Any = 1) -> Tensor:
    if not x.is_sparse:
        return _add_(x.to(torch.result_type(x, other), copy=True), other, alpha=alpha)
    if not isinstance(other, Tensor) or not other.is_sparse or other.shape != x.shape:
        raise RuntimeError("only a sparse tensor of its shape can be added to a sparse one")
    indices = torch.cat([x._indices(), other._indices().to(x.device)], 1)
    both = _like(x, indices, torch.cat([x._values(), other._values().to(x.device) * alpha]))
    # Or a momentum would grow with each step.
    return both.coalesce() if both._nnz() > x.shape[: x.sparse_dim()].numel() else both


def _mul(x: Any, other: Any) -> Tensor:
    x, other = (x, other) if isinstance(x, Tensor) and x.is_sparse else (other, x)
    if isinstance(other, Tensor) and other.ndim:
        raise NotImplementedError("a remote sparse tensor can only be multiplied by a number")
    return _like(x, x._indices().clone(), x._values() * other, x.is_coalesced())


def _mask(x: Tensor, mask: Tensor) -> Tensor:
    if x.is_sparse or x.shape != mask.shape:
        raise NotImplementedError("only a dense remote tensor of the mask's shape can be masked")
    indices = mask._indices().to(x.device, copy=True)
    return _like(mask, indices, x[tuple(indices)], mask.is_coalesced())


def _refuse(op: Any, *_: object, **__: object) -> None:
    raise NotImplementedError(
        f"{op} cannot be used on remote tensors that are sparse: those serve only as the gradients "
        "of embeddings"
    )


_others = torch.library.Library("_", "IMPL")


def register(library: torch.library.Library) -> None:
    for key in (_KEY, "SparseCsrPrivateUse1"):
        _others.fallback(_refuse, key)
    for name in _AS_ON_CPU:
        op = operator.attrgetter(name if "." in name else f"{name}.default")(torch.ops.aten)
        library.impl(name, functools.partial(_as_on_cpu, op), _KEY)
    library.impl("_coalesce", _coalesce, _KEY)
    library.impl("add.Tensor", _add, _KEY)
    library.impl("add_.Tensor", _add_, _KEY)
    library.impl("mul.Tensor", _mul, _KEY)
    library.impl("mul_.Tensor", lambda x, other: x.copy_(_mul(x, other)), _KEY)
    library.impl("mul.out", lambda x, other, *, out: out.copy_(_mul(x, other)), _KEY)
    library.impl("sparse_mask", _mask, _KEY)
    library.impl("_to_dense", lambda x, *_, **__: _add_(x._values().new_zeros(x.shape), x), _KEY)
