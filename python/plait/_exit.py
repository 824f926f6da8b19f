"""What a rank tells the others when it leaves."""

import atexit
import contextlib
import sys
import threading
from collections.abc import Callable


def reason_for(error: BaseException | None) -> str:
    """Words the exception that makes this rank leave, if there is one."""
    if error is None or (isinstance(error, SystemExit) and not error.code):
        return ""
    text = f"it raised {type(error).__name__}: {error}".removesuffix(": ")
    return text.encode(errors="replace").decode()


def reason_in_flight() -> str:
    """The same for a rank that closes its group in a `finally` or an `except` block."""
    return reason_for(sys.exc_info()[1])


def on_exit(leave: Callable[[str], None]) -> None:
    """Calls `leave` when the program ends, with the words for an exception that nobody caught."""

    def reason() -> str:
        return reason_for(getattr(sys, "last_value", None))

    def leave_if_failed() -> None:
        if reason():
            leave(reason())

    atexit.register(lambda: leave(reason()))
    # Exit handlers run only after all threads have ended, and those may be waiting in a call.
    with contextlib.suppress(AttributeError, RuntimeError):
        threading._register_atexit(leave_if_failed)  # type: ignore[attr-defined]
