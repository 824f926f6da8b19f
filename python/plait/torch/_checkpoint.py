"""The tensors in safetensors files."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from plait._errors import ArgumentError


class Stored(NamedTuple):
    file: Path
    key: str
    shape: tuple[int, ...]
    dtype: str  # As the format spells it, like "F8_E4M3".

    def read(self) -> Tensor:
        # Opened for each, since the pages of a mapped file stay with this process until then.
        with _open(self.file) as opened:
            tensor: Tensor = opened.get_tensor(self.key)
        return tensor

    def equals(self, other: "Stored") -> bool:
        return self.dtype == other.dtype and torch.equal(
            *(it.read().reshape(-1).view(torch.uint8) for it in (self, other))
        )


def untied(a: Stored, b: Stored, how: str) -> ArgumentError:
    return ArgumentError(
        f"{a.key} and {b.key} differ in {how}, but the module ties them: build it without the tie"
    )


def _open(file: Path) -> Any:
    from safetensors import SafetensorError, safe_open

    try:
        return safe_open(file, framework="pt")  # type: ignore[no-untyped-call, unused-ignore]
    except (OSError, SafetensorError) as error:
        raise ArgumentError(f"cannot read {file} as safetensors: {error}") from None


def _files(path: Path) -> list[Path]:
    if path.is_dir():
        indices = sorted(path.glob("*.safetensors.index.json"))
        found = _files(indices[0]) if len(indices) == 1 else sorted(path.glob("*.safetensors"))
        if not found:
            raise ArgumentError(f"{path} holds no .safetensors file")
        return found
    if path.suffix != ".json":
        return [path]
    try:
        return sorted(
            {path.parent / n for n in json.loads(path.read_bytes())["weight_map"].values()}
        )
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise ArgumentError(f"cannot read {path} as an index of shards: {error!r}") from None


def catalogue(path: Path) -> dict[str, Stored]:
    stored: dict[str, Stored] = {}
    for file in _files(path):
        with _open(file) as opened:
            for key in opened.keys():  # noqa: SIM118, since it cannot be iterated
                if key in stored:
                    raise ArgumentError(f"{key} is in both {stored[key].file} and {file}")
                part = opened.get_slice(key)
                stored[key] = Stored(file, key, tuple(part.get_shape()), part.get_dtype())
    return stored


def quantization(path: Path) -> dict[str, Any]:
    """What a config.json beside the files says of that."""
    try:
        config = json.loads(((path if path.is_dir() else path.parent) / "config.json").read_bytes())
        return dict(config["quantization_config"])
    except (OSError, ValueError, KeyError, TypeError):
        return {}
