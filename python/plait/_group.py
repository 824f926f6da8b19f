"""Groups of ranks, and their collectives."""

import contextlib
import operator
import weakref
from collections.abc import Callable, Sequence
from types import TracebackType
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from plait import _core
from plait._arrays import rows_like
from plait._exit import on_exit, reason_for, reason_in_flight
from plait._future import Future
from plait._time import Time

Op = Literal["sum", "mean", "prod", "min", "max", "band", "bor", "bxor"]
Algorithm = Literal[
    "auto", "ring", "direct", "one_shot", "recursive_doubling", "tree", "hierarchical"
]
Compression = Literal["none", "bfloat16", "int8"]

Splits = Sequence[int] | NDArray[np.integer[Any]] | None

_open_groups: "weakref.WeakSet[Group]" = weakref.WeakSet()


def _rows(splits: Any, of_rank: int | None = None) -> int:
    """Those of all ranks, or of one. The type of an array may be too narrow for their sum."""
    with contextlib.suppress(TypeError, LookupError):
        rows = [operator.index(splits[rank]) for rank in range(len(splits))]
        if all(0 <= count < 2**48 for count in rows):
            return sum(rows) if of_rank is None else rows[of_rank]
    raise ValueError(f"splits is {splits!r:.80}, but must have a whole number for each rank")


class Group:
    """One rank's handle on a group. Get one from `plait.init`.

    `rank` counts from 0 up to `size`. `global_ranks` gives, by rank, what each was in the group
    that the job began with. Newcomers count on from there.

    Arrays are anything with the buffer protocol or DLPack, in any layout. Every collective takes:

    - `key`: calls with a key match by it, in any order. Those without match by their order.
    - `wait`: if false, returns a `Future` at once.
    - `timeout`: the seconds after which the call is aborted on every rank, from when it is the
      first in its queue.
    - `algorithm`: forces one. The default chooses by size and topology.

    Where a call has a part for each rank, the parts lie along the first axis. They are equal unless
    `splits` lists their rows; a list of arrays serves as well. The result is `out` if given, a
    tensor for a PyTorch tensor, and otherwise a NumPy array.

    A failure raises on every rank, and names the rank at fault. It ends the group or, if the call
    had a key, that key. A call that is invalid on every rank ends nothing.
    """

    __module__ = "plait"

    def __init__(self, native: _core.Group) -> None:
        self._native = native
        self.rank = native.rank
        self.size = native.size
        self.global_ranks = native.global_ranks
        self._lineage = weakref.WeakSet([self])  # With the groups that it shrinks and grows to.
        _open_groups.add(self)

    def __repr__(self) -> str:
        return f"<plait.Group {self._native.name!r}: rank {self.rank} of {self.size}>"

    def __enter__(self) -> "Group":
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        for group in list(self._lineage):
            group._native.close(reason_for(error), False)

    def all_reduce(
        self,
        x: Any,
        op: Op = "sum",
        *,
        key: str | None = None,
        wait: bool = True,
        timeout: Time | None = None,
        algorithm: Algorithm | None = None,
        subdivisions: int | Sequence[int] | None = None,
        compress: Compression | None = None,
        residual: Any = None,
    ) -> Any:
        """Reduces `x` in place, and returns it. All ranks get the same bits, on every run.

        `subdivisions` selects the ring algorithm, with that many rings or with these offsets.

        `compress` sends a sum or a mean of float32 between hosts in fewer bits. `residual` is a
        float32 array as long as `x`, zero at first, which carries what that lost to the next call.
        """
        future = self._native.all_reduce(
            x, op, subdivisions, compress, residual, (key, timeout, algorithm, wait)
        )
        return x if future is None else Future(future, x, self)

    def reduce(
        self,
        x: Any,
        root: int = 0,
        op: Op = "sum",
        *,
        key: str | None = None,
        wait: bool = True,
        timeout: Time | None = None,
        algorithm: Algorithm | None = None,
    ) -> Any:
        """Reduces into the `x` of `root`, and returns `x`. Elsewhere it is only read."""
        future = self._native.reduce(x, root, op, (key, timeout, algorithm, wait))
        return x if future is None else Future(future, x, self)

    def reduce_scatter(
        self,
        x: Any,
        op: Op = "sum",
        *,
        splits: Splits = None,
        out: Any = None,
        key: str | None = None,
        wait: bool = True,
        timeout: Time | None = None,
        algorithm: Algorithm | None = None,
        compress: Compression | None = None,
    ) -> Any:
        """Returns this rank's part of the reduction. All ranks must split alike.

        `compress` is as for `all_reduce`.
        """
        if out is None:
            out = self._output("reduce_scatter", key, x, lambda rows: self._share(rows, splits))
        future = self._native.reduce_scatter(
            x, splits, out, op, compress, (key, timeout, algorithm, wait)
        )
        return out if future is None else Future(future, out, self)

    def broadcast(
        self,
        x: Any,
        root: int = 0,
        *,
        key: str | None = None,
        wait: bool = True,
        timeout: Time | None = None,
        algorithm: Algorithm | None = None,
    ) -> Any:
        """Overwrites `x` with that of `root`, and returns it."""
        future = self._native.broadcast(x, root, (key, timeout, algorithm, wait))
        return x if future is None else Future(future, x, self)

    def all_gather(
        self,
        x: Any,
        *,
        splits: Splits = None,
        out: Any = None,
        key: str | None = None,
        wait: bool = True,
        timeout: Time | None = None,
        algorithm: Algorithm | None = None,
    ) -> Any:
        """Returns every rank's `x`, joined in rank order. All ranks must split alike."""
        if out is None:
            out = self._output("all_gather", key, x, lambda rows: self._joined(rows, splits))
        future = self._native.all_gather(x, out, splits, (key, timeout, algorithm, wait))
        return out if future is None else Future(future, out, self)

    def gather(
        self,
        x: Any,
        root: int = 0,
        *,
        splits: Splits = None,
        out: Any = None,
        key: str | None = None,
        wait: bool = True,
        timeout: Time | None = None,
        algorithm: Algorithm | None = None,
    ) -> Any:
        """Like `all_gather` on `root`. The other ranks get None, and need no `splits`."""
        if root != self.rank:
            out = None
        elif out is None:
            out = self._output("gather", key, x, lambda rows: self._joined(rows, splits))
        future = self._native.gather(x, out, splits, root, (key, timeout, algorithm, wait))
        return out if future is None else Future(future, out, self)

    def scatter(
        self,
        x: Any,
        root: int = 0,
        *,
        splits: Splits = None,
        out: Any = None,
        key: str | None = None,
        wait: bool = True,
        timeout: Time | None = None,
        algorithm: Algorithm | None = None,
    ) -> Any:
        """Returns this rank's part of the `x` of `root`.

        Elsewhere `x` and `splits` only give the shape and type; with `out`, `x` may be None.
        """
        if out is None:
            out = self._output("scatter", key, x, lambda rows: self._share(rows, splits))
        future = self._native.scatter(x, splits, out, root, (key, timeout, algorithm, wait))
        return out if future is None else Future(future, out, self)

    def all_to_all(
        self,
        x: Any,
        *,
        splits: Splits = None,
        out_splits: Splits = None,
        out: Any = None,
        key: str | None = None,
        wait: bool = True,
        timeout: Time | None = None,
        algorithm: Algorithm | None = None,
    ) -> Any:
        """Sends part r of `x` to rank r, and returns what each rank sent here, joined.

        `out_splits` lists the rows that come from each rank, if they are uneven.
        """
        if out is None:
            out = self._output(
                "all_to_all",
                key,
                x,
                lambda rows: rows if out_splits is None else _rows(out_splits),
            )
        future = self._native.all_to_all(
            x, splits, out, out_splits, (key, timeout, algorithm, wait)
        )
        return out if future is None else Future(future, out, self)

    def barrier(
        self, *, key: str | None = None, wait: bool = True, timeout: Time | None = None
    ) -> Any:
        """Returns once every rank has called it."""
        future = self._native.barrier((key, timeout, None, wait))
        return None if future is None else Future(future, None, self)

    def send(
        self, x: Any, to: int, tag: int = 0, *, wait: bool = True, timeout: Time | None = None
    ) -> Any:
        """Sends `x` to a rank. Up to 64 KiB it ends once buffered; above, it waits for `recv`."""
        future = self._native.send(x, to, tag, timeout, bool(wait))
        return None if future is None else Future(future, None, self)

    def recv(
        self,
        x: Any,
        source: int | None = None,
        tag: int = 0,
        *,
        wait: bool = True,
        timeout: Time | None = None,
    ) -> Any:
        """Receives into `x`, from `source` or from any rank, and returns the rank that sent."""
        outcome = self._native.recv(x, source, tag, timeout, bool(wait))
        return outcome if isinstance(outcome, int) else Future(outcome, None, self)

    def split(self, color: int | None, order: int = 0) -> "Group | None":
        """Returns the group of all ranks that pass this `color`, ranked by `order`, then as here.

        Every rank must call it. One that passes None, or a negative color, gets None.
        """
        native = self._native.split(color, order)
        return None if native is None else Group(native)

    def shrink(self, timeout: Time | None = None) -> "Group":
        """Closes this group, and returns a new one of the ranks that remain, in their old order.

        All of them must call it, and get the same members. It needs a majority of the ranks not
        known to have exited. If it raises, this rank has left. A `with` block that this group
        began closes the new one too.
        """
        return self._succeeded_by(self._native.shrink(timeout))

    def grow(self, timeout: Time | None = None) -> "Group":
        """Admits whoever waits to join. All ranks must call it, between steps.

        If nobody waits, it returns this group. Otherwise it is `shrink`, and the newcomers come
        after the old ranks. If it raises because a rank has failed, the others can still shrink.
        """
        native = self._native.grow(timeout)
        return self if native is None else self._succeeded_by(native)

    @property
    def newcomers(self) -> list[int]:
        """The ranks that the latest `grow` admitted. A newcomer begins with itself among them."""
        return self._native.newcomers

    @property
    def address(self) -> str:
        """Where this rank lets newcomers wait, for `plait.join`, for as long as it is in the job.

        Other hosts can reach it only if the job has a token or TLS.
        """
        return self._native.address()

    def abort(self, reason: str = "") -> None:
        """Ends the group on every rank. Their calls raise `CancelledError`, with `reason`."""
        self._native.abort(str(reason))

    def close(self) -> None:
        """Leaves the group, aborting calls in flight. It also happens at exit."""
        self._native.close(reason_in_flight(), True)

    def _succeeded_by(self, native: _core.Group) -> "Group":
        group = Group(native)
        group._lineage = self._lineage
        self._lineage.add(group)
        return group

    def _joined(self, rows: int, splits: Splits) -> int:
        return rows * self.size if splits is None else _rows(splits)

    def _share(self, rows: int, splits: Splits) -> int:
        return rows // self.size if splits is None else _rows(splits, self.rank)

    def _output(self, call: str, key: object, x: object, rows: Callable[[int], int]) -> Any:
        try:
            return rows_like(x, rows)
        except Exception as error:
            cause = str(error) or type(error).__name__
        self._native.refuse(call, cause, key if isinstance(key, str) else "")


def init(timeout: Time = 1800) -> Group:
    """Waits for every rank of the job, and returns the group of them all.

    `plait run` and torchrun describe the job in RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT. A
    process without those is a group of one. `timeout` is the deadline, in seconds, of start-up and
    of each call. If PLAIT_JOIN names a job that is under way, this is `join`.
    """
    return init_devices(1, timeout)[0]


def join(address: str | None = None, timeout: Time = 1800) -> Group:
    """Waits until a running job admits this process with `grow`, and returns the grown group.

    `address` is a member's, or several with commas between. The default is PLAIT_JOIN. `timeout` is
    the deadline, in seconds, of the wait and of each call.
    """
    return Group(_core.join(address, timeout))


def init_devices(devices: int, timeout: Time = 1800) -> list[Group]:
    """Like `init`, for a process that holds several members of the group.

    Their ranks are adjacent. Give each handle a thread of its own, or call with `wait=False`.
    """
    return [Group(native) for native in _core.init(devices, timeout)]


@on_exit
def _close_groups(reason: str) -> None:
    for group in list(_open_groups):
        group._native.close(reason, False)
