"""There is one backend, which goes by the name of PyTorch's."""

import enum
from typing import Any

from plait.torch.rpc.options import TensorPipeRpcBackendOptions


class BackendType(enum.Enum):
    TENSORPIPE = "tensorpipe"


def backend_registered(backend_name: str) -> bool:
    return backend_name in BackendType.__members__


def construct_rpc_backend_options(
    backend: BackendType, **options: Any
) -> TensorPipeRpcBackendOptions:
    return TensorPipeRpcBackendOptions(**options)
