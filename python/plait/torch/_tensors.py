"""Tensors in memory that local peers map."""

from collections.abc import Sequence

import torch

import plait


def empty(*size: int | Sequence[int], dtype: torch.dtype | None = None) -> torch.Tensor:
    """Like `torch.empty`, in the memory of `plait.empty`: collectives read it in place."""
    like = torch.empty(*size, dtype=dtype, device="meta")  # type: ignore[arg-type]
    memory = torch.from_numpy(plait.empty(max(like.numel(), 1) * like.itemsize, "uint8"))
    return memory.view(like.dtype)[: like.numel()].view(like.shape)
