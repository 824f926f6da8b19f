"""Settings that are yes or no. Python may import this as it starts, so it imports no PyTorch."""

import functools
import os
import sys

_YES = ("1", "true", "yes", "on")
_NO = ("", "0", "false", "no", "off")


def _value(name: str) -> str:
    return os.environ.get(name, "").strip().lower()


def is_on(name: str) -> bool:
    """A value that is neither yes nor no counts, so that it is refused when it comes to matter."""
    return _value(name) not in _NO


def is_valid(name: str) -> bool:
    return _value(name) in _YES + _NO


def as_gloo() -> bool:
    return is_on("PLAIT_AS_GLOO")


@functools.cache
def warn_if_ignored() -> None:
    """For plait-as-gloo.pth: without autoloading, nothing else of Plait would ever run."""
    autoload = os.getenv("TORCH_DEVICE_BACKEND_AUTOLOAD", "1")
    for name in ("PLAIT_AS_GLOO", "PLAIT_AS_RPC"):
        if is_on(name) and autoload != "1":
            print(
                f"plait: since TORCH_DEVICE_BACKEND_AUTOLOAD={autoload}, {name} has no effect "
                "until the program imports plait.torch",
                file=sys.stderr,
            )
