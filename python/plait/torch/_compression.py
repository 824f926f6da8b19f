"""A DDP hook that compresses gradients between hosts, with error feedback."""

import weakref
from collections.abc import Callable
from typing import Any, Literal

import torch
import torch.distributed as dist

from plait._errors import ArgumentError
from plait.torch._members import plait_backend


class CompressionState:
    """What compression has lost of each bucket so far, which the next step sends along."""

    def __init__(self, kind: str, group: dist.ProcessGroup | None) -> None:
        self.kind = kind
        self.group = group
        # Then a GradScaler skips the step and lowers its scale, so what that step lost must go too.
        self.overflowed = False
        self._made_for: weakref.ref[Any] | None = None
        self._residuals: dict[int, tuple[list[int], torch.Tensor]] = {}

    def begin_step(self) -> None:
        if self.overflowed:
            self.overflowed, self._residuals = False, {}

    def residual(self, group: Any, bucket: dist.GradBucket) -> torch.Tensor:
        """It starts anew if the ranks change, and when DDP rearranges its buckets."""
        if self._made_for is None or self._made_for() is not group:
            self._made_for, self._residuals = weakref.ref(group), {}
        layout = [id(parameter) for parameter in bucket.parameters()]
        if self._residuals.get(bucket.index(), [None])[0] != layout:
            zeros = torch.zeros(bucket.buffer().numel(), dtype=torch.float32, device="cpu")
            self._residuals[bucket.index()] = layout, zeros
        return self._residuals[bucket.index()][1]

    def __reduce__(self) -> tuple[Any, ...]:
        return CompressionState, (self.kind, self.group)


def compression_hook(
    state: CompressionState, bucket: dist.GradBucket
) -> torch.futures.Future[torch.Tensor]:
    group: Any = state.group or dist.group.WORLD
    gradients = bucket.buffer()
    if bucket.index() == 0:
        state.begin_step()
    if gradients.is_sparse:
        values, work = gradients, group.allreduce([gradients.div_(group.size())])
    else:
        values = gradients.to("cpu", torch.float32)
        residual = state.residual(group, bucket)
        work = plait_backend(group).compressed_mean(values, residual, state.kind)

    def finish(summed: torch.futures.Future[Any]) -> torch.Tensor:
        result: torch.Tensor = summed.value()[0]
        if not (result._values() if result.is_sparse else result).sum().isfinite():
            state.overflowed = True
        return result if values is gradients else gradients.copy_(result)

    future: torch.futures.Future[torch.Tensor] = work.get_future().then(finish)
    return future


def compression(
    kind: Literal["bfloat16", "int8"], group: dist.ProcessGroup | None = None
) -> tuple[CompressionState, Callable[..., torch.futures.Future[torch.Tensor]]]:
    """The arguments for DDP's `register_comm_hook`. Pass the `group` that DDP has, if any.

    Gradients then cross between hosts as `kind`, and are summed in float32. Each step sends along
    what the one before it lost, for which each rank keeps four bytes for each parameter.
    """
    if (name := str(kind).strip().lower()) not in ("bfloat16", "int8"):
        raise ArgumentError(f"the compression is {kind!r}, but must be one of: bfloat16, int8")
    return CompressionState(name, group), compression_hook
