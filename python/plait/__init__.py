"""Plait runs tensor programs across processes and machines.

with plait.init() as world:
    world.all_reduce(x)
"""

from plait._arrays import empty
from plait._core import version as __version__
from plait._errors import (
    ArgumentError,
    CancelledError,
    DeadlineError,
    Error,
    MismatchError,
    OpError,
    PeerError,
    WaitTimeoutError,
)
from plait._future import Future
from plait._group import Group, init, init_devices

__all__ = [
    "ArgumentError",
    "CancelledError",
    "DeadlineError",
    "Error",
    "Future",
    "Group",
    "MismatchError",
    "OpError",
    "PeerError",
    "WaitTimeoutError",
    "__version__",
    "empty",
    "init",
    "init_devices",
]
