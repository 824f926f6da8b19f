"""Start-up: the workers exchange their cards through PyTorch's store. Nothing there is a pickle."""

import contextlib
import functools
import math
import os
import sys
import time
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from plait import _core
from plait._errors import ArgumentError, DeadlineError, Error, MismatchError, PeerError
from plait.torch._tcp_store import opening_stores
from plait.torch.rpc._agent import Agent, checked_seconds, log
from plait.torch.rpc._workers import MOST_RANKS
from plait.torch.rpc.options import TensorPipeRpcBackendOptions
from plait_autoload import setting

_A_YEAR = 365 * 86400.0
# It outlasts the group: another rank may begin the next one before rank 0 has ended this one.
_latest_store: list[dist.Store] = []


def _check_rank(rank: int) -> None:
    if not 0 <= rank < MOST_RANKS:
        raise ArgumentError(f"rank is {rank}, but must be from 0 to {MOST_RANKS - 1}")


def join(name: str, rank: int, size: int | None, options: TensorPipeRpcBackendOptions) -> Agent:
    """Without a `size`, workers come and go."""
    for variable in ("PLAIT_AS_RPC", "PLAIT_RPC_INSECURE"):
        if not setting.is_valid(variable):
            raise ArgumentError(f'{variable} is "{os.environ[variable]}", but must be 1 or 0')
    if size and size > 0 and rank >= size:
        raise ArgumentError(f"rank is {rank}, but must be below the world_size of {size}")
    patience = min(checked_seconds("init_timeout", options.init_timeout) or _A_YEAR, _A_YEAR)
    deadline = time.monotonic() + patience
    rendezvous = sys.modules["torch.distributed.rendezvous"]._rendezvous_helper
    if rank != -1:  # Otherwise the environment has it.
        _check_rank(rank)
    with opening_stores():
        found = rendezvous(options.init_method, rank, size, timeout=timedelta(seconds=patience))
        base, rank, given_size = next(found)
    _check_rank(rank)
    size = given_size if size else 0
    host = base.host if isinstance(base, dist.TCPStore) else ""
    insecure = setting.is_on("PLAIT_RPC_INSECURE")
    native = _core.Agent(name, rank, size, options.num_worker_threads, host, insecure)
    store = dist.PrefixStore("plait/rpc", base)
    _latest_store[:] = [store]
    try:
        if size:
            _Room(store, peer := rank, size, deadline).join(native)
        else:
            peer, cards = _line_up(store, native)
            native.join(cards, peer)
            native.await_joined(math.inf)  # Each step has the timeout of a peer.
    except BaseException as error:
        native.close(f"it could not join: {error}")
        if isinstance(error, dist.DistError):
            keeper = "PyTorch's store, which rank 0 or the launcher keeps,"
            raise PeerError(f"{keeper} failed during start-up: {error}", [0]) from None
        raise
    agent = Agent(native, peer, bool(size), options)

    if size and rank == 0:
        agent.on_close.append(functools.partial(_end_fixed_group, store))
    return agent


def _end_fixed_group(store: dist.Store) -> None:
    with contextlib.suppress(RuntimeError):
        store.set("fixed", "")


def _line_up(store: dist.Store, native: _core.Agent) -> tuple[int, list[bytes]]:
    """Takes the first place that is free."""
    if store.check(["fixed"]) and store.get("fixed"):
        raise MismatchError(
            "RPC group mixes statically and dynamically initialized members which is not "
            "supported. Give world_size to all workers or to none"
        )
    cards: list[bytes] = []
    while store.check([key := f"place/{len(cards)}"]):
        cards.append(store.get(key))
    native.check(cards)
    native.listen_to_other_hosts(cards)
    own: Any = native.card()
    while (card := store.compare_set(f"place/{len(cards)}", "", own)) != own:
        native.check([card])
        cards.append(card)
    return len(cards), [*cards, own]


class _Room:
    """The part of a store in which one start-up of a fixed group meets.

    A store may outlive a group. So each rank draws a ticket, and rank 0 calls out its own as the
    room's name, with the latest that it has seen. A call that covers a rank's ticket is no old one.
    """

    def __init__(self, store: dist.Store, rank: int, size: int, deadline: float) -> None:
        self._store = store
        self._rank = rank
        self._size = size
        self._deadline = deadline
        self._ticket = store.add("tickets", 1)
        self._name = self._ticket
        self._called = 0

    def join(self, native: _core.Agent) -> None:
        self._enter()
        try:
            if self._rank == 0:
                self._store.set("fixed", "yes")
            cards = self._all_gather("card", native.card())
            if native.check(cards):
                native.listen_to_other_hosts(cards)
                cards = self._all_gather("address", native.card())
            native.join(cards, self._rank)
            while not native.await_joined(0.1):
                with contextlib.suppress(dist.DistError):  # Rank 0 may be done with all this.
                    self._check_others()
        except (Error, KeyboardInterrupt) as error:
            with contextlib.suppress(RuntimeError):
                self._give_up(str(error) or "it was interrupted")
            raise

    def _check_others(self) -> None:
        if self._store.check([failure := f"{self._name}/failure"]):
            rank, why = self._store.get(failure).decode().split(" ", 1)
            raise PeerError(f"rank {rank} gave up on joining: {why}", [int(rank)])

    def _polls(self, missing: list[int]) -> Iterator[None]:
        pause = 0.0005
        stall = _core.seconds(
            "PLAIT_STALL_WARNING", os.getenv("PLAIT_STALL_WARNING", "").strip() or 30
        )
        warn_at = time.monotonic() + stall
        while True:
            yield
            if (now := time.monotonic()) >= self._deadline:
                what = f"{_name_ranks(missing)} of {self._size}"
                raise DeadlineError(f"{what} did not join before the init_timeout", missing)
            if now >= warn_at:
                warn_at = math.inf
                log.warning("init_rpc on rank %d waits for %s", self._rank, _name_ranks(missing))
            time.sleep(pause := min(1.25 * pause, 0.02))

    def _enter(self) -> None:
        for _ in self._polls([0]) if self._rank > 0 else ():
            if self._store.check(["call"]):
                self._name, latest = map(int, self._store.get("call").split())
                if latest >= self._ticket:
                    return

    def _all_gather(self, topic: str, own: Any) -> list[bytes]:
        store = self._store
        keys = [f"{self._name}/{topic}/{rank}" for rank in range(self._size)]
        if store.compare_set(keys[self._rank], "", own) != own:
            raise MismatchError(f"two processes claim to be rank {self._rank}", [self._rank])
        missing = list(range(self._size))
        for poll, _ in enumerate(self._polls(missing)):
            if self._rank == 0 and (latest := store.add("tickets", 0)) != self._called:
                store.set("call", f"{self._name} {latest}")
                self._called = latest
            # Most polls stop at the first gap, to spare the store.
            while missing and store.check([keys[missing[0]]]):
                del missing[0]
            if poll % 32 == 0 or time.monotonic() + 0.1 >= self._deadline:
                missing[:] = [rank for rank in missing if not store.check([keys[rank]])]
            if not missing:
                break
            self._check_others()
        return [store.get(key) for key in keys]

    def _give_up(self, why: str) -> None:
        """The store may end with rank 0, so that waits a moment for the others to learn why."""
        self._store.compare_set(f"{self._name}/failure", "", f"{self._rank} {why}")
        if self._rank == 0:
            _end_fixed_group(self._store)
        end, step = time.monotonic() + 1, 1
        while self._store.add(f"{self._name}/gone", step) < self._size and self._rank == 0:
            if time.monotonic() > end:
                break
            step = 0
            time.sleep(0.01)


def _name_ranks(ranks: list[int]) -> str:
    more = f" and {len(ranks) - 8} more" if len(ranks) > 8 else ""
    return ", ".join(f"rank {rank}" for rank in ranks[:8]) + more
