"""The exceptions that Plait raises."""

from collections.abc import Iterable
from typing import NoReturn


class Error(RuntimeError):
    """The base of all of Plait's errors.

    `ranks` lists the ranks at fault, if any are, and `task` a worker, like "/job:ps/task:0".
    `derived` says that the error only reports an abort whose cause lies elsewhere.
    """

    task: str | None = None
    __module__ = "plait"

    def __init__(self, message: str = "", ranks: Iterable[int] = (), derived: bool = False) -> None:
        super().__init__(message)
        self.ranks = list(ranks)
        self.derived = derived

    def __init_subclass__(cls) -> None:
        if cls.__module__ == __name__:
            cls.__module__ = "plait"  # Tracebacks show the public name.


class ArgumentError(Error, ValueError):
    """An argument or a setting is not valid."""


class PeerError(Error):
    """Another rank or a worker died, left or went silent."""


class MismatchError(Error):
    """The ranks disagree about a call, or about the job."""


class DeadlineError(Error):
    """A call or start-up ran past its deadline, and was aborted."""


class WaitTimeoutError(DeadlineError, TimeoutError):
    """`Future.wait` ran out of time. The call itself goes on."""


class CancelledError(Error):
    """A rank cancelled the call, was interrupted, or aborted the group."""


class OpError(Error):
    """An op failed, as for its shapes or for want of memory."""


class TraceError(ArgumentError, TypeError):
    """A function cannot be turned into a graph."""


_BY_CODE: dict[str, type[Error]] = {
    "invalid argument": ArgumentError,
    "mismatch": MismatchError,
    "peer failed": PeerError,
    "deadline exceeded": DeadlineError,
    "cancelled": CancelledError,
    "resource exhausted": OpError,
}


# What is not the fault of a peer or the clock, by what the caller was doing.
_OTHERWISE: dict[str, type[Error]] = {"op": OpError, "trace": TraceError}


def error_for(
    code: str,
    message: bytes,
    ranks: list[int],
    derived: bool = False,
    task: str = "",
    doing: str = "",
) -> Error:
    """The exception for a status of the C++ library."""
    kind = _BY_CODE.get(code, Error)
    if kind in (ArgumentError, Error) and code != "failed precondition":
        kind = _OTHERWISE.get(doing, kind)
    error = kind(message.decode(errors="replace"), ranks, derived)
    error.task = task or None
    return error


def raise_error(
    code: str, message: bytes, ranks: list[int], derived: bool, task: str = "", doing: str = ""
) -> NoReturn:
    raise error_for(code, message, ranks, derived, task, doing)
