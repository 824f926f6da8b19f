"""Whose code a frame runs."""

import enum
import functools
import sys
import sysconfig
from types import FrameType


class Owner(enum.Enum):
    USER = enum.auto()  # The model's code, and that of libraries like Transformers.
    LAYERS = enum.auto()  # The parts of PyTorch that are written as a model is.
    HELPER = enum.auto()  # The standard library and NumPy, which act for whoever calls them.
    TRACER = enum.auto()  # Plait, and the rest of PyTorch.


_LAYERS = ("torch.nn.", "torch.ao.", "torch.distributions.", "torch.functional.", "torch.optim.")
_TRACERS = ("torch", "torchgen", "plait", "sympy", "mpmath", "optree")
_STANDARD = sysconfig.get_path("stdlib")


@functools.cache
def owner_of(module: object) -> Owner:
    """`module` is the name of one, if the code has any."""
    package = str(module).partition(".")[0]
    if module == "plait.torch._builtins":
        return Owner.HELPER
    if package in _TRACERS:
        return Owner.LAYERS if f"{module}.".startswith(_LAYERS) else Owner.TRACER
    if package in sys.stdlib_module_names:
        # A program's own file may have such a name.
        file = getattr(sys.modules.get(package), "__file__", None) or _STANDARD
        return Owner.HELPER if file.startswith(_STANDARD) else Owner.USER
    return Owner.HELPER if package in ("numpy", "typing_extensions") else Owner.USER


def principal(frame: FrameType | None) -> tuple[Owner, FrameType | None]:
    """This frame, or the one for which it is a helper."""
    while frame is not None:
        if (owner := owner_of(frame.f_globals.get("__name__"))) is not Owner.HELPER:
            return owner, frame
        frame = frame.f_back
    return Owner.TRACER, None


def is_model(frame: FrameType | None) -> bool:
    """Whether it runs for the model's own code or for a layer."""
    return principal(frame)[0] in (Owner.USER, Owner.LAYERS)
