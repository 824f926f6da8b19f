"""Plait as a backend of torch.distributed.

Nothing needs importing: `init_process_group("plait")` works once Plait is installed.
"""

from plait.torch._adapter import build_adapter
from plait.torch._shrink import shrink
from plait.torch._tensors import empty

__all__ = ["build_adapter", "empty", "shrink"]
