"""A training step in micro-batches, which the stages of a split model work on at the same time."""

from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten

from plait._errors import ArgumentError
from plait.torch import _accumulation, _device

_IGNORED_LABEL = -100


def _cut(batch: tuple[Any, ...], count: int) -> tuple[list[tuple[Any, ...]], list[int]]:
    leaves, structure = tree_flatten(
        tuple(dict(it) if isinstance(it, Mapping) else it for it in batch)
    )
    cut = [n for n, it in enumerate(leaves) if isinstance(it, Tensor) and it.ndim > 0]
    rows = {len(leaves[n]) for n in cut}
    if len(rows) != 1 or 0 in rows:
        raise ArgumentError(
            f"the batch is cut along the first axis of its tensors, but they have {sorted(rows)} "
            "rows. Let the loss function capture a tensor that is not to be cut"
        )
    parts, sizes = [], []
    for pieces in zip(*(leaves[n].tensor_split(min(count, *rows)) for n in cut), strict=True):
        own = dict(zip(cut, pieces, strict=True))
        parts.append(tree_unflatten([own.get(n, it) for n, it in enumerate(leaves)], structure))
        sizes.append(len(pieces[0]))
    return parts, sizes


def _check(model: nn.Module, batch: object, weighted: bool) -> None:
    for name, part in model.named_modules():
        if isinstance(part, nn.modules.batchnorm._BatchNorm) and part.training:
            raise ArgumentError(
                f"{name} normalizes over the batch, so micro-batches would give other gradients: "
                "put it in eval() mode"
            )
    for it in () if weighted else tree_flatten(batch)[0]:
        if isinstance(it, Tensor) and it.dtype == torch.int64 and (it == _IGNORED_LABEL).any():
            raise ArgumentError(
                "the batch has labels of -100, so a micro-batch's share of the loss is not its "
                "share of the rows: pass a `weight` that counts the labels which the loss uses"
            )


class _Backward:
    """No stage waits for a weight's gradient, so those are issued some micro-batches late."""

    def __init__(self, lag: int) -> None:
        self._lag = lag
        self._deferred: deque[_accumulation.Deferred] = deque()

    def __call__(self, loss: Tensor) -> None:
        self._deferred.append(_accumulation.backward(loss))
        self.flush(self._lag)

    def flush(self, but: int = 0) -> None:
        while len(self._deferred) > but:
            for add in self._deferred.popleft():
                add()


def pipelined_backward(
    model: nn.Module,
    loss_of: Callable[..., Tensor],
    *batch: Any,
    micro_batches: int = 4,
    weight: Callable[..., Any] | None = None,
) -> Tensor:
    """Does `loss_of(*batch).backward()` in micro-batches, and returns the loss, detached.

    The tensors of `batch`, which may be in dicts, are cut along their first axis. `loss_of` calls
    `model` on one part, and gives its mean loss. The gradients are those of the whole batch: each
    part counts by its rows, or by `weight(*part)` if the mean is over something else, like labels.
    """
    if not isinstance(micro_batches, int) or micro_batches < 1:
        raise ArgumentError(
            f"micro_batches is {micro_batches!r}, but must be a whole number from 1"
        )
    parts, rows = _cut(batch, micro_batches)
    _check(model, parts, weight is not None)
    weights = [float(it) for it in (rows if weight is None else (weight(*it) for it in parts))]
    if min(weights) < 0 or not sum(weights) > 0:
        raise ArgumentError(f"the weights are {weights}: none may be negative, and not all zero")
    stages = len({it.device for it in model.parameters() if _device.is_remote(it)})
    # With a generator of its own, a part's dropout need not wait for that of the one before it.
    seeds = torch.randint(2**62, (len(parts),), device="cpu").tolist()
    losses: list[Tensor] = []
    pending: deque[Tensor] = deque()
    backward = _Backward(stages)
    for part, share, seed in zip(parts, weights, seeds, strict=True):
        if share == 0:  # Its mean is of nothing.
            continue
        if stages:
            _device.native().set_state(torch.Generator().manual_seed(seed).get_state())
        pending.append(loss_of(*part) * (share / sum(weights)))
        losses.append(pending[-1].detach())
        if len(pending) >= stages:
            backward(pending.popleft())
    for loss in pending:
        backward(loss)
    backward.flush()
    if stages:
        _device.native().drop_state()
    return torch.stack(losses).sum()
