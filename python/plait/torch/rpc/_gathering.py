"""The waits in which all workers take part: `_all_gather`, and the end of all calls."""

import contextlib
import math
import time
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

from plait._errors import ArgumentError, DeadlineError, error_for
from plait.torch.rpc._agent import Agent, log, opened
from plait.torch.rpc._pickling import pack


class _Deadline:
    def __init__(self, what: str, seconds: float) -> None:
        self._what = what
        self._seconds = seconds
        self._end = time.monotonic() + (seconds or math.inf)

    def left(self) -> float:
        return self._end - time.monotonic()

    def missed(self, agent: Agent, peers: Iterable[int], words: str = "") -> DeadlineError:
        late = [agent.workers[peer] for peer in sorted(peers)]
        awaited = words or ", ".join(worker.description for worker in late[:8])
        return DeadlineError(
            f"timed out in {self._what} after {self._seconds:.2f} seconds, waiting for {awaited}",
            [worker.info.id for worker in late],
        )


@contextlib.contextmanager
def _round(agent: Agent, title: str) -> Iterator[str]:
    with agent.lock:
        number = agent.rounds[title] = agent.rounds.get(title, 0) + 1
    agent.native.open_inbox(inbox := f"{title} #{number}")
    try:
        yield inbox
    finally:
        agent.native.close_inbox(inbox)


def _arrivals(
    agent: Agent, inbox: str, peers: Iterable[int], deadline: _Deadline, eager: bool
) -> Iterator[tuple[int, Any]]:
    """One for each of the peers. It is None for one that is lost without having sent its own."""
    missing = set(peers)
    # The inbox hears only of later losses. Those before have left what they sent in it.
    lost = {peer for peer in missing if agent.native.is_lost(peer)}
    while missing:
        if (left := deadline.left()) <= 0:
            raise deadline.missed(agent, missing)
        arrival = agent.native.receive(inbox, 0 if lost & missing else left, eager)
        if arrival is None and not lost & missing:
            raise deadline.missed(agent, missing)
        peer, error = (min(lost & missing), None) if arrival is None else (arrival[0], arrival[4])
        if error and peer == agent.peer:  # It has been shut down.
            raise error_for(*error)
        if peer in missing:
            missing.remove(peer)
            yield peer, None if error and error[0] == "peer failed" else arrival


def all_gather(
    agent: Agent, value: Any, names: Iterable[str] | None, timeout: float
) -> dict[str, Any]:
    workers = agent.workers
    peers = set(workers.members() if names is None else map(workers.peer_of, names))
    if agent.peer not in peers:
        raise ArgumentError(f"worker_names must include this worker, {agent.info.name!r}")
    deadline = _Deadline("_all_gather", timeout)
    members = zlib.crc32(repr(sorted(peers)).encode())
    values = {agent.peer: value}
    parcel, large = pack(value)
    with _round(agent, f"_all_gather of {len(peers)} ({members:08x})") as inbox:
        for peer in (others := sorted(peers - {agent.peer})):
            agent.native.post(peer, inbox, parcel, agent.lend(parcel) if large else 0, True)
        for peer, arrival in _arrivals(agent, inbox, others, deadline, True):
            if arrival is None:
                loss = workers[peer].loss()
                raise type(loss)(f"_all_gather failed: {loss}", loss.ranks)
            values[peer] = opened(arrival)
    return {workers[peer].info.name: values[peer] for peer in sorted(peers)}


def await_quiescence(agent: Agent, timeout: float) -> None:
    """Returns when every worker that lives has come here, and no call is left anywhere.

    In each round, a worker waits for its own calls and then says how many it has ever made. Two
    equal rounds show a moment at which none had a call open, and so none could be given more work.
    """
    deadline = _Deadline("shutdown", timeout)
    before = None
    while True:
        made = agent.native.await_idle(deadline.left(), not agent.fixed)
        if made is None:
            raise deadline.missed(agent, [], "this worker's calls")
        if not agent.fixed:
            return
        counts = {agent.peer: str(made)}
        others = agent.workers.members().keys() - {agent.peer}
        with _round(agent, "shutdown") as inbox:
            agent.native.announce(inbox, counts[agent.peer])
            for peer, arrival in _arrivals(agent, inbox, others, deadline, False):
                if arrival is not None:
                    counts[peer] = arrival[5]
        if before is not None and counts.items() <= before.items():
            break
        before = counts
    for peer in sorted(others - counts.keys()):
        if not str(loss := agent.workers[peer].loss()).endswith("has shut down"):
            log.warning("worker %r shuts down without another: %s", agent.info.name, loss)
