"""Has DistributedDataParallel take its buckets from memory that peers read in place.

It makes them twice: with its reducer, and after the first backward pass, in the order in which the
gradients came.
"""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

_SWITCH = "DDP_DISABLE_COMM_MEM"  # PyTorch reads it each time that it makes a bucket.


@contextlib.contextmanager
def _asking_the_backend() -> Iterator[None]:
    """A value that the user has given the switch stays."""
    if _SWITCH in os.environ:
        yield
        return
    os.environ[_SWITCH] = "0"
    try:
        yield
    finally:
        os.environ.pop(_SWITCH, None)


class _Reducer(dist.Reducer):
    rebuilds = True

    def __init__(self, *arguments: Any, **options: Any) -> None:
        with _asking_the_backend():
            super().__init__(*arguments, **options)

    @torch._disable_dynamo
    def _rebuild_buckets(self) -> bool:
        # It is asked in every step, and the environment is no thing to change that often.
        with _asking_the_backend() if self.rebuilds else contextlib.nullcontext():
            rebuilt = super()._rebuild_buckets()
        self.rebuilds &= not rebuilt
        return rebuilt


@contextlib.contextmanager
def mapping_buckets(model: Any) -> Iterator[None]:
    """For as long as `model` makes its reducer."""
    module: Any = dist
    plain, module.Reducer = module.Reducer, _Reducer
    try:
        yield
    finally:
        module.Reducer = plain
    model.reducer.rebuilds = model.static_graph or not model.find_unused_parameters
