"""Makes the backend object of one process group."""

import atexit
import functools
import os
from datetime import timedelta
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


def create_backend(
    store: dist.Store, rank: int, size: int, timeout: timedelta, name: str, alias: str = "plait"
) -> Any:
    adapter = _adapter()  # Before the deadline of joining starts.
    # A store outlives its groups, and a name comes back after destroy_process_group or a restart.
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    visit = store.add(f"plait/{attempt}/visits/{rank}", 1)
    fresh = dist.PrefixStore(f"{attempt}.{visit}", store)
    return adapter.join(
        fresh, rank, size, timeout, name if dist.is_initialized() else "world", alias
    )
