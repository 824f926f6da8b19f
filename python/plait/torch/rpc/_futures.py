"""PyTorch's futures, with waits that heed Ctrl-C and leave the pool's place to another thread."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from plait.torch.rpc._state import thread

_Native: Any = torch._C.Future
_PENDING: Any = object()
_waits = itertools.count()


class Future(torch.futures.Future[Any]):
    """Completed by whichever thread takes the response: one that waits for it, or the pool."""

    _result = _PENDING
    _error: Exception | None = None
    _hurried = False

    def __init__(self, agent: Any, call: int = 0) -> None:
        _Native.__init__(self, ())
        self._agent = agent
        self._call = call  # 0 once the response has been taken.

    def _claim(self, seconds: float) -> None:
        """Takes the response if it comes in time. Callbacks are for the pool's threads to run."""
        if self._call and not self._hurried:
            self._agent.settle(self._call, seconds)

    def _hurry(self) -> None:
        if self._call and not self._hurried:
            self._hurried = True
            self._agent.native.hurry(self._call)

    def _complete(self, result: Any, error: Exception | None) -> None:
        self._call = 0
        if _Native.done(self):  # The program has set it.
            return
        if error is not None:
            self._error = error.with_traceback(None)
            return self.set_exception(_copy_of(error))
        self._result = result
        _Native.set_result(self, result)

    def done(self) -> bool:
        self._claim(0)
        return bool(_Native.done(self))

    def wait(self) -> Any:
        if self._call and not self._hurried:
            self._agent.settle(self._call, math.inf)
        if self._result is not _PENDING:
            return self._result
        self._block()
        return self._outcome(_Native.wait)

    def _outcome(self, ask: Callable[[Any], Any]) -> Any:
        # The traceback of a kept exception would lead back here, in a cycle that no collector sees.
        if self._error is not None:
            raise _copy_of(self._error)
        return ask(self)

    def _block(self) -> None:
        if _Native.done(self):
            return
        native, inbox = self._agent.native, f".wait {next(_waits)}"
        native.open_inbox(inbox)
        try:
            _Native.add_done_callback(self, lambda _: native.close_inbox(inbox))
            while not _Native.done(self) and not self._agent.closed:
                native.receive(inbox, math.inf, True)
        finally:
            native.close_inbox(inbox)

    def value(self) -> Any:
        self._claim(0)
        return self._outcome(_Native.value)

    def then(self, callback: Callable[[Any], Any]) -> Any:
        self._hurry()
        return _Follower(self._agent, _Native.then(self._chained(), self._bound(callback)))

    def _chained(self) -> Any:
        return self

    def _bound(self, callback: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """The callback's own calls are part of the autograd context in which it was added."""
        context = thread.context

        def run(_: Any) -> Any:
            outer, thread.context = thread.context, context
            try:
                return callback(self)
            finally:
                thread.context = outer

        return run if callable(callback) else callback  # PyTorch refuses that.

    def add_done_callback(self, callback: Callable[[Any], None]) -> None:
        self._hurry()
        _Native.add_done_callback(self, self._bound(callback))


class _Follower(Future):
    """Stands for a future of PyTorch's own. That of a collection has the `members` as its value."""

    def __init__(self, agent: Any, leader: Any, members: list[Any] | None = None) -> None:
        super().__init__(agent)
        self._leader = leader
        self._members = members
        self._sources = [member for member in members or () if isinstance(member, Future)]
        leader.add_done_callback(self._follow)

    def _follow(self, leader: Any) -> None:
        self._sources = []
        try:
            result = leader.value()
        except Exception as error:
            self._complete(None, error)
        else:
            self._complete(result if self._members is None else self._members, None)

    def _chained(self) -> Any:
        return self._leader  # A long chain would otherwise recurse in Python.

    def _claim(self, seconds: float) -> None:
        for source in self._sources:
            source._claim(seconds)
            if source._call:
                break

    def value(self) -> Any:
        if self._leader.done():  # Another thread may be just about to follow it.
            return self.wait()
        return super().value()

    def _hurry(self) -> None:
        for source in self._sources:
            source._hurry()

    def wait(self) -> Any:
        # A source that is slow must not hide another's failure.
        self._claim(0.005)
        self._hurry()
        return super().wait()


def _copy_of(error: Exception) -> Exception:
    copy = type(error).__new__(type(error))
    copy.args = error.args
    vars(copy).update(vars(error))
    return copy


def wait_for_all(futures: Sequence[Future]) -> list[Any]:
    """Raises the first failure only when all have ended."""
    for future in futures:
        with contextlib.suppress(Exception):
            future.wait()
    return [future.wait() for future in futures]


@functools.cache
def extend_collect_all() -> None:
    """`torch.futures.collect_all` and `wait_all` go through this function."""
    module: Any = torch._C
    original = module._collect_all

    def collect_all(futures: Any) -> Any:
        collected = original(futures)
        own = next((future for future in futures if isinstance(future, Future)), None)
        return collected if own is None else _Follower(own._agent, collected, [*futures])

    module._collect_all = collect_all
