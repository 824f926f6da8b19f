"""Groups of ranks, and their collectives."""

import atexit
import weakref
from collections.abc import Sequence
from types import TracebackType
from typing import Any, Literal

from plait import _core
from plait._arrays import joined_like
from plait._exit import reason_at_exit, reason_for
from plait._future import Future

Op = Literal["sum", "mean", "prod", "min", "max", "band", "bor", "bxor"]
Algorithm = Literal["auto", "ring", "direct", "one_shot", "recursive_doubling", "tree"]

_open_groups: "weakref.WeakSet[Group]" = weakref.WeakSet()


class Group:
    """One rank's handle on a group. Get one from `plait.init`.

    Arrays are anything with the buffer protocol or DLPack, in any layout. Every collective takes:

    - `key`: calls with a key match by it, in any order. Those without match by their order.
    - `wait`: if false, returns a `Future` at once.
    - `timeout`: the seconds after which the call is aborted on every rank.
    - `algorithm`: forces one. The default chooses by size and topology.

    A failure raises on every rank, and names the rank at fault. It ends the group or, if the call
    had a key, that key. A call that is invalid on every rank ends nothing.
    """

    __module__ = "plait"

    def __init__(self, native: _core.Group) -> None:
        self._native = native
        self.rank = native.rank
        self.size = native.size
        _open_groups.add(self)

    def __repr__(self) -> str:
        return f"<plait.Group {self._native.name!r}: rank {self.rank} of {self.size}>"

    def __enter__(self) -> "Group":
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._native.close(reason_for(error))

    def all_reduce(
        self,
        x: Any,
        op: Op = "sum",
        *,
        key: str | None = None,
        wait: bool = True,
        timeout: float | None = None,
        algorithm: Algorithm | None = None,
        subdivisions: int | Sequence[int] | None = None,
    ) -> Any:
        """Reduces `x` in place, and returns it. All ranks get the same bits, on every run.

        `subdivisions` selects the ring algorithm, with that many rings or with these offsets.
        """
        future = self._native.all_reduce(x, op, subdivisions, key, timeout, algorithm, wait)
        return x if future is None else Future(future, x, self)

    def broadcast(
        self,
        x: Any,
        root: int = 0,
        *,
        key: str | None = None,
        wait: bool = True,
        timeout: float | None = None,
        algorithm: Algorithm | None = None,
    ) -> Any:
        """Overwrites `x` with that of `root`, and returns it."""
        future = self._native.broadcast(x, root, key, timeout, algorithm, wait)
        return x if future is None else Future(future, x, self)

    def all_gather(
        self,
        x: Any,
        *,
        out: Any = None,
        key: str | None = None,
        wait: bool = True,
        timeout: float | None = None,
        algorithm: Algorithm | None = None,
    ) -> Any:
        """Returns every rank's `x`, joined along the first axis in rank order.

        The result is `out` if given, a tensor for a PyTorch tensor, and otherwise a NumPy array.
        """
        if out is None:
            out = self._output("all_gather", key, x, self.size)
        future = self._native.all_gather(x, out, key, timeout, algorithm, wait)
        return out if future is None else Future(future, out, self)

    def barrier(
        self, *, key: str | None = None, wait: bool = True, timeout: float | None = None
    ) -> Any:
        """Returns once every rank has called it."""
        future = self._native.barrier(key, timeout, wait)
        return None if future is None else Future(future, None, self)

    def abort(self, reason: str = "") -> None:
        """Ends the group on every rank. Their calls raise `CancelledError`, with `reason`."""
        self._native.abort(str(reason))

    def close(self) -> None:
        """Leaves the group, aborting calls in flight. It also happens at exit."""
        self._native.close("")

    def _output(self, call: str, key: object, x: object, parts: int) -> Any:
        try:
            return joined_like(x, parts)
        except Exception as error:
            cause = str(error) or type(error).__name__
        self._native.refuse(call, cause, key if isinstance(key, str) else "")


def init(timeout: float = 1800) -> Group:
    """Waits for every rank of the job, and returns the group of them all.

    `plait run` and torchrun describe the job in RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT. A
    process without those is a group of one. `timeout` is the deadline, in seconds, of start-up and
    of each call.
    """
    return init_devices(1, timeout)[0]


def init_devices(devices: int, timeout: float = 1800) -> list[Group]:
    """Like `init`, for a process that holds several members of the group.

    Their ranks are adjacent. Give each handle a thread of its own, or call with `wait=False`.
    """
    return [Group(native) for native in _core.join(devices, timeout)]


@atexit.register
def _close_groups() -> None:
    for group in list(_open_groups):
        group._native.close(reason_at_exit())
