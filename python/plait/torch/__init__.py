"""Plait for PyTorch: a backend of torch.distributed, and tensors and modules on workers.

The backend needs no import: `init_process_group("plait")` works once Plait is installed.
"""

from plait.torch._adapter import build_adapter
from plait.torch._compression import compression
from plait.torch._device import device_of
from plait.torch._elastic import Elastic
from plait.torch._embedding import Embedding, EmbeddingBags
from plait.torch._function import function
from plait.torch._handles import from_handle, to_handle
from plait.torch._loading import load
from plait.torch._members import address, grow, join, newcomers, shrink
from plait.torch._moving import to
from plait.torch._opening import device
from plait.torch._pipelining import pipelined_backward
from plait.torch._pretrained import from_pretrained
from plait.torch._tensors import empty
from plait_autoload import register, register_rpc
from plait_autoload.process_group import ProcessGroupPlait

# PyTorch has done both, unless TORCH_DEVICE_BACKEND_AUTOLOAD=0.
register()
register_rpc()

__all__ = [
    "Elastic",
    "Embedding",
    "EmbeddingBags",
    "ProcessGroupPlait",
    "address",
    "build_adapter",
    "compression",
    "device",
    "device_of",
    "empty",
    "from_handle",
    "from_pretrained",
    "function",
    "grow",
    "join",
    "load",
    "newcomers",
    "pipelined_backward",
    "shrink",
    "to",
    "to_handle",
]
