"""The workers of a group, by the names that programs have for them."""

import dataclasses
import operator
import re
from typing import Any, NamedTuple

from plait import _core
from plait._errors import ArgumentError, Error, error_for

MOST_RANKS = 1 << 15  # So that the id of an autograd context fits into 63 bits.


@dataclasses.dataclass(frozen=True, repr=False)
class WorkerInfo:
    """A worker's name, and its rank as `id`."""

    name: str
    id: int

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not re.fullmatch(r"[\w:-]{1,127}", self.name, re.A):
            raise ArgumentError(
                "Worker name must match ^[A-Za-z0-9-_:]*$, and must be non-empty and shorter than "
                f"128 characters, but is {self.name!r}"
            )

    def __repr__(self) -> str:
        return f"WorkerInfo(id={self.id}, name={self.name})"


class Worker(NamedTuple):
    info: WorkerInfo
    description: str  # As errors name it.
    fate: Any  # The arguments of `error_for`, once it is lost.

    def loss(self) -> Error:
        return error_for(*self.fate)


class Workers:
    """A peer is the number of a worker in the order of joining, and is never used again."""

    def __init__(self, native: _core.Agent, fixed: bool) -> None:
        self._native = native
        self._fixed = fixed
        self._version = -1
        self._workers: dict[int, Worker] = {}
        self._peers: dict[object, int] = {}
        self._refresh()

    def _refresh(self) -> None:
        if (version := self._native.version()) == self._version:
            return
        workers = {}
        peers: dict[object, int] = {}
        # Of two with one name or rank, the one that lives counts, or else the later.
        listed = sorted(self._native.workers(), key=lambda it: it[5] is None)
        for peer, name, rank, description, member, fate in listed:
            if name:
                workers[peer] = Worker(info := WorkerInfo(name, rank), description, fate)
            if member:
                peers[name] = peers[rank] = peers[info] = peer
        self._workers, self._peers, self._version = workers, peers, version

    def peer_of(self, to: Any) -> int:
        if not self._fixed:
            self._refresh()
        try:
            return self._peers[to]
        except (KeyError, TypeError):
            pass
        if not isinstance(to, str | WorkerInfo):
            try:
                to = operator.index(to)
            except TypeError:
                raise ArgumentError(f"{to!r} is no worker's name, rank or WorkerInfo") from None
            if to in self._peers:
                return self._peers[to]
        names = sorted(name for name in self._peers if isinstance(name, str))
        known = ", ".join(names[:16] + ["..."] * (len(names) > 16))
        raise ArgumentError(f"could not find destination {to!r}: the workers are {known}")

    def __getitem__(self, peer: int) -> Worker:
        self._refresh()
        if peer not in self._workers:
            self._version = -1  # One that is still joining has not changed it.
            self._refresh()
        return self._workers[peer]

    def members(self) -> dict[int, Worker]:
        """All of a fixed group. Of another, those that are in it now."""
        self._refresh()
        workers = {peer: self._workers[peer] for peer in sorted(set(self._peers.values()))}
        return {peer: it for peer, it in workers.items() if self._fixed or it.fate is None}
