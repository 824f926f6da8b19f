"""The handle on a call that was started with `wait=False`."""

from typing import Generic, TypeVar, cast

from plait import _core
from plait._errors import WaitTimeoutError
from plait._time import Time, describe

T = TypeVar("T")


class Future(Generic[T]):
    """A call in flight. Leave its arrays alone until it is done; dropping it does not stop it."""

    __module__ = "plait"
    __slots__ = ("_group", "_native", "_result")

    def __init__(self, native: _core.Future | _core.Receive, result: T, group: object) -> None:
        self._native = native
        self._result = result
        self._group = group  # A group closes with its last reference.

    def wait(self, timeout: Time | None = None) -> T:
        """Returns what the blocking call would, or raises its error.

        After `timeout` seconds it raises `WaitTimeoutError`, and the call goes on.
        """
        if not self._native.wait(timeout):
            raise WaitTimeoutError(f"the call has not ended in {describe(timeout)}, and goes on")
        if isinstance(self._native, _core.Receive):
            return cast(T, self._native.source())
        return self._result

    def done(self) -> bool:
        """Whether the call has ended, well or not. It gets there without being waited for."""
        return self._native.ready()

    def cancel(self) -> None:
        """Aborts the call on every rank, unless it has already ended."""
        self._native.cancel()
