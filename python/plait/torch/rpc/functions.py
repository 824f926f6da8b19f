"""Decorators for functions that are called remotely."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

_P = ParamSpec("_P")
_R = TypeVar("_R")


def async_execution(fn: Callable[_P, _R]) -> Callable[_P, _R]:
    """Marks a function that returns a future, whose value is then the result of the call.

    No thread is kept waiting for it. Put this below `@staticmethod` or `@classmethod`.
    """

    @functools.wraps(fn)
    def marked(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        return fn(*args, **kwargs)

    vars(marked)["_wrapped_async_rpc_function"] = fn  # PyTorch's decorator sets the same.
    return marked
