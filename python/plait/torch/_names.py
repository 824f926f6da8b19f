"""The names of submodules, for errors and timelines."""

from typing import Any

from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

_suffixes: Any = WeakIdKeyDictionary()  # A module need not be hashable.


def remember(root: nn.Module) -> None:
    """A part that is moved by itself keeps the name that it has in the whole."""
    own = _suffixes.get(root, b"").decode().removeprefix(" in ")
    for name, part in root.named_modules(prefix=own):
        if name:
            _suffixes[part] = f" in {name}".encode(errors="replace")


def suffix_of(part: nn.Module) -> bytes:
    """What follows an op's name, like " in encoder.fc". Nothing for a whole model."""
    suffix: bytes = _suffixes.get(part, b"")
    return suffix
