"""What a rank tells the others when it leaves."""

import sys


def reason_for(error: BaseException | None) -> str:
    """Words the exception that makes this rank leave, if there is one."""
    if error is None or (isinstance(error, SystemExit) and not error.code):
        return ""
    text = f"it raised {type(error).__name__}: {error}".removesuffix(": ")
    return text.encode(errors="replace").decode()


def reason_at_exit() -> str:
    """The same for an exit handler, which sees the exception that nobody caught."""
    return reason_for(getattr(sys, "last_value", None))
