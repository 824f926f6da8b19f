"""Python calls, remote objects and distributed autograd, with the names of torch.distributed.rpc.

A worker runs whatever function another sends it. Read "Trust" in docs/rpc.md before using it
between hosts.
"""

from plait.torch.rpc import api, autograd, backend_registry, constants, functions, internal, options
from plait.torch.rpc._agent import Agent as TensorPipeAgent
from plait.torch.rpc._rref import RRef
from plait.torch.rpc._state import current_agent as _get_current_rpc_agent
from plait.torch.rpc._workers import WorkerInfo
from plait.torch.rpc.api import (
    _get_debug_info,
    _is_current_rpc_agent_set,
    _rref_context_get_debug_info,
    _set_rpc_timeout,
    get_rpc_timeout,
    get_worker_info,
    init_rpc,
    remote,
    rpc_async,
    rpc_sync,
    shutdown,
)
from plait.torch.rpc.backend_registry import BackendType, construct_rpc_backend_options
from plait.torch.rpc.optimizer import DistributedOptimizer
from plait.torch.rpc.options import RpcBackendOptions, TensorPipeRpcBackendOptions
from plait.torch.rpc.remote_module import RemoteModule

PyRRef = RRef


def is_available() -> bool:
    return True


__all__ = [
    "BackendType",
    "DistributedOptimizer",
    "PyRRef",
    "RRef",
    "RemoteModule",
    "RpcBackendOptions",
    "TensorPipeAgent",
    "TensorPipeRpcBackendOptions",
    "WorkerInfo",
    "_get_current_rpc_agent",
    "_get_debug_info",
    "_is_current_rpc_agent_set",
    "_rref_context_get_debug_info",
    "_set_rpc_timeout",
    "api",
    "autograd",
    "backend_registry",
    "constants",
    "construct_rpc_backend_options",
    "functions",
    "get_rpc_timeout",
    "get_worker_info",
    "init_rpc",
    "internal",
    "is_available",
    "options",
    "remote",
    "rpc_async",
    "rpc_sync",
    "shutdown",
]
