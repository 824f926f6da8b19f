"""What `with` blocks say about the ops inside them. Each thread and asyncio task has its own."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol

from plait import _core
from plait._errors import ArgumentError
from plait._time import Time


class Tracing(Protocol):
    """The function that is being traced, which takes the ops instead of a cluster."""

    name: str
    depth: int
    builder: _core.Builder

    def add(
        self, op: str, inputs: Sequence[Any], attributes: dict[str, object] | None, device: str
    ) -> Any: ...
    def lower(self, value: Any) -> object: ...
    def lower_all(self, values: Sequence[Any]) -> list[object]: ...
    def wrap(self, natives: Sequence[_core.Symbol]) -> list[Any]: ...


class Scope(NamedTuple):
    device: str = ""
    deadline: float | None = None
    trace: Tracing | None = None


_NONE = Scope()
current = ContextVar("plait scope", default=_NONE)


@contextmanager
def entered(scope: Scope) -> Iterator[None]:
    token = current.set(scope)
    try:
        yield
    finally:
        current.reset(token)


@contextmanager
def device(name: str) -> Iterator[None]:
    """Puts the ops inside on a device, like "/job:worker/task:1/device:CPU:0".

    What a name leaves out comes from the enclosing block, then from the op's first input, and then
    from the first device that matches. An op that uses a variable runs where that is.
    """
    scope = current.get()
    with entered(scope._replace(device=_core.within(name, scope.device))):
        yield


def deadline(seconds: Time) -> AbstractContextManager[None]:
    """Gives each op inside so long from when it is issued, instead of `op_timeout`."""
    limit = _core.seconds("the deadline", seconds)
    if limit == 0:
        raise ArgumentError(f"a deadline must be a number of seconds above zero, not {seconds!r}")
    return entered(current.get()._replace(deadline=limit))
