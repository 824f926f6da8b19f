"""The setting PLAIT_AS_GLOO. Python may import this as it starts, so it imports no PyTorch."""

import functools
import os
import sys

_YES = ("1", "true", "yes", "on")
_NO = ("", "0", "false", "no", "off")


def _value() -> str:
    return os.environ.get("PLAIT_AS_GLOO", "").strip().lower()


def as_gloo() -> bool:
    """A value that is neither yes nor no counts, so that it is refused when Gloo is asked for."""
    return _value() not in _NO


def is_valid() -> bool:
    return _value() in _YES + _NO


@functools.cache
def warn_if_ignored() -> None:
    """For plait-as-gloo.pth: without autoloading, nothing else of Plait would ever run."""
    if as_gloo() and (autoload := os.getenv("TORCH_DEVICE_BACKEND_AUTOLOAD", "1")) != "1":
        print(
            f"plait: since TORCH_DEVICE_BACKEND_AUTOLOAD={autoload}, PLAIT_AS_GLOO has no effect "
            "until the program imports plait.torch",
            file=sys.stderr,
        )
