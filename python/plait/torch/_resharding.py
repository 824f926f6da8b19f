"""The rest of a DataLoader's epoch, shared among the ranks that there are now."""

import copy
import itertools
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from plait._errors import ArgumentError


def batches_from(loader: DataLoader[Any], epoch: int, offset: int) -> Iterator[tuple[int, Any]]:
    """Gives this rank's batches, each with the samples that all ranks have had after it.

    While the ranks stay the same, they are those that the loader itself would give.
    """
    batcher = getattr(loader, "batch_sampler", None)
    if not isinstance(batcher, BatchSampler) or not isinstance(batcher.sampler, DistributedSampler):
        raise ArgumentError(
            "batches() needs a DataLoader with a batch size and a DistributedSampler"
        )
    sampler, size = batcher.sampler, dist.get_world_size()
    whole: Any = copy.copy(sampler)
    whole.set_epoch(epoch)
    whole.rank, whole.num_replicas = 0, 1
    whole.num_samples = whole.total_size = len(whole.dataset)
    order = list(whole)
    rest = order[offset:]
    if sampler.drop_last:
        del rest[len(rest) - len(rest) % size :]
    else:
        rest += itertools.islice(itertools.cycle(order), -len(rest) % size)

    batcher.sampler = rest[dist.get_rank() :: size]
    try:
        for batch in loader:
            offset = min(offset + batcher.batch_size * size, len(order))
            yield offset, batch
    finally:
        batcher.sampler = sampler
