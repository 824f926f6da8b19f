"""Plait runs tensor programs across processes and machines.

with plait.init() as world:
    world.all_reduce(x)
"""

from plait import ops
from plait._arrays import empty
from plait._cluster import Cluster, connect, in_process, local_cluster
from plait._control_flow import cond, while_loop
from plait._core import version as __version__
from plait._errors import (
    ArgumentError,
    CancelledError,
    DeadlineError,
    Error,
    MismatchError,
    OpError,
    PeerError,
    TraceError,
    WaitTimeoutError,
)
from plait._function import Function, function
from plait._future import Future
from plait._group import Group, init, init_devices, join
from plait._handle import Handle, Variable, tensor
from plait._operand import Operand
from plait._scope import deadline, device
from plait._table import Feature, Table, lookup, update

__all__ = [
    "ArgumentError",
    "CancelledError",
    "Cluster",
    "DeadlineError",
    "Error",
    "Feature",
    "Function",
    "Future",
    "Group",
    "Handle",
    "MismatchError",
    "OpError",
    "Operand",
    "PeerError",
    "Table",
    "TraceError",
    "Variable",
    "WaitTimeoutError",
    "__version__",
    "cond",
    "connect",
    "deadline",
    "device",
    "empty",
    "function",
    "in_process",
    "init",
    "init_devices",
    "join",
    "local_cluster",
    "lookup",
    "ops",
    "tensor",
    "update",
    "while_loop",
]
