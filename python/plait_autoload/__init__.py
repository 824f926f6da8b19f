"""Makes "plait" a backend name whenever PyTorch is imported.

This is apart from the `plait` package so that it loads no native code: a program that does not ask
for the backend must notice nothing.
"""

import functools
import logging
from typing import Any


def _create_backend(options: Any, backend_options: Any) -> Any:
    from plait.torch._backend import create_backend

    return create_backend(options)


@functools.cache
def register() -> None:
    """The `torch.backends` entry point. An exception from here would fail `import torch`."""
    try:
        import torch.distributed as dist

        if dist.is_available():
            dist.Backend.register_backend(
                "plait", _create_backend, extended_api=True, devices=["cpu", "cuda"]
            )
            from plait_autoload import patches

            patches.apply()
    except Exception:
        logging.getLogger("plait").warning("cannot register the backend", exc_info=True)


_rpc_registered = False


def register_rpc() -> None:
    """Another entry point. It imports plait.torch, which calls it again."""
    global _rpc_registered
    from plait_autoload import rpc, setting

    if setting.is_on("PLAIT_AS_RPC") and not _rpc_registered:
        _rpc_registered = True
        rpc.replace_pytorchs()
