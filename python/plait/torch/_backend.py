"""Makes the backend object of one process group."""

import atexit
import functools
import os
from types import ModuleType
from typing import Any

import torch.distributed as dist

from plait._exit import reason_at_exit
from plait.torch._adapter import load_adapter


@functools.cache
def _adapter() -> ModuleType:
    adapter = load_adapter()
    # The library's threads must have ended before the interpreter does.
    atexit.register(lambda: adapter.close_all(reason_at_exit()))
    return adapter


def create_backend(options: Any) -> Any:
    adapter = _adapter()  # Before the deadline of joining starts.
    # A store outlives its groups, and a name comes back after destroy_process_group or a restart.
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    visit = options.store.add(f"plait/{attempt}/visits/{options.group_rank}", 1)
    store = dist.PrefixStore(f"{attempt}.{visit}", options.store)
    name = options.group_id if options.global_ranks_in_group else "world"
    return adapter.join(store, options.group_rank, options.group_size, options.timeout, name)
