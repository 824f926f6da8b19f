"""Plait under torchft, which must be installed."""

from typing import Any

import torch
import torch.distributed as dist
from torchft.process_group import ProcessGroupWrapper

from plait_autoload import process_group


class ProcessGroupPlait(ProcessGroupWrapper):  # type: ignore[misc]
    """Takes the place of `torchft.ProcessGroupGloo`, with the same arguments."""

    def _create_pg(self, store: dist.Store, rank: int, world_size: int) -> dist.ProcessGroup:
        group: Any = dist.ProcessGroup(store, rank, world_size)
        backend = process_group.ProcessGroupPlait(store, rank, world_size, self._timeout)
        custom = dist.ProcessGroup.BackendType.CUSTOM
        group._set_default_backend(custom)
        for device in ("cpu", "cuda"):
            group._register_backend(torch.device(device), custom, backend)
        return group  # type: ignore[no-any-return]

    def getBackendName(self) -> str:
        return "torchft-plait"
