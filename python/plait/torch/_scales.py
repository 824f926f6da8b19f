"""Weights that are stored in eight bits, with scales to multiply them by."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from plait._errors import ArgumentError
from plait.torch._checkpoint import Stored, untied

_USUAL_BLOCK = 128
_POSSIBLE_BLOCKS = tuple(1 << n for n in range(3, 13))
_FLOATS = ("F64", "F32", "F16", "BF16", "F8_E8M0")
_FLOAT8 = ("F8_E4M3", "F8_E5M2")
# They are for activations, which a module that is not quantized leaves in full precision.
_OTHER_SCALES = ("input_scale", "activation_scale", "scale_input", ".k_scale", ".v_scale")


class Scale(NamedTuple):
    stored: Stored
    blocks: tuple[int, ...]  # For each axis of the weight, how many elements share a scale.

    def applied(self, weight: Tensor, dtype: torch.dtype) -> Tensor:
        wide = torch.promote_types(dtype, torch.float32)
        counts = [-(-n // block) for n, block in zip(weight.shape, self.blocks, strict=True)]
        scales = self.stored.read().to(wide).reshape(counts)
        for axis, block in enumerate(self.blocks):
            if counts[axis] > 1:
                scales = scales.index_select(axis, torch.arange(weight.shape[axis]) // block)
        return weight.to(wide).mul_(scales).to(dtype)


def _refusal(weight: Stored, why: str) -> ArgumentError:
    return ArgumentError(
        f"{weight.key} in {weight.file} is quantized to {weight.dtype}, and {why}. Dequantize the "
        "checkpoint first, or load it into a module that has these tensors itself"
    )


def _block(size: int, count: int, declared: int | None) -> int | None:
    """None unless just one size of block is likely."""
    if count in (1, size):
        return max(size, 1) if count == 1 else 1
    likely = {declared} if declared else {_USUAL_BLOCK}
    if not declared and count and size % count == 0:
        likely.add(size // count)
    possible = likely if declared else likely.union(_POSSIBLE_BLOCKS)
    fitting = [block for block in possible if -(-size // block) == count]
    return fitting[0] if len(fitting) == 1 and fitting[0] in likely else None


def _sizes(weight: Stored, name: str, given: object) -> list[int]:
    sizes = given
    if isinstance(given, str) and re.fullmatch(r"[0-9]+x[0-9]+", given):
        sizes = list(map(int, given.split("x")))
    if not isinstance(sizes, list) or not all(type(n) is int and n > 0 for n in sizes):
        raise _refusal(
            weight, f"config.json gives {name} as {given!r}, not as sizes like [128, 128]"
        )
    return sizes


def _declared(weight: Stored, config: Mapping[str, Any]) -> list[list[int]]:
    """The shapes of blocks in the config. With compressed-tensors each group of layers has one."""
    named = [("weight_block_size", config.get("weight_block_size"))]
    groups = config.get("config_groups")
    for group in groups.values() if isinstance(groups, dict) else ():
        if isinstance(group, dict) and isinstance(scheme := group.get("weights"), dict):
            named.append(("block_structure", scheme.get("block_structure")))
            if (size := scheme.get("group_size")) not in (None, 0, -1):
                named.append(("group_size", [1, size]))
    return [_sizes(weight, name, given) for name, given in named if given not in (None, [])]


def _blocks(weight: Stored, scale: Stored, config: Mapping[str, Any]) -> tuple[int, ...]:
    axes, counts = len(weight.shape), scale.shape
    if all(count == 1 for count in counts):
        counts = (1,) * axes
    elif counts == weight.shape[:1]:  # One for each output channel.
        counts += (1,) * (axes - 1)
    fitting = set()
    for sizes in [it for it in _declared(weight, config) if len(it) <= axes] or [[]]:
        declared = [None] * (axes - len(sizes)) + sizes
        blocks = [_block(*it) for it in zip(weight.shape, counts, declared, strict=False)]
        if None not in blocks:
            fitting.add(tuple(block or 1 for block in blocks))
    if len(counts) != axes or len(fitting) != 1:
        raise _refusal(
            weight,
            f"it is not clear how the {scale.shape} scales of {scale.key} cover its shape "
            f"{weight.shape}: a config.json can give quantization_config.weight_block_size",
        )
    return fitting.pop()


def _scale_names(key: str) -> list[str]:
    layer, dot, name = key.rpartition(".")
    return [f"{key}_scale_inv", f"{key}_scale", f"{layer}{dot}scale_{name}"]


def _checked(weight: Stored, target: Tensor, scale: Stored, config: Mapping[str, Any]) -> Scale:
    # Only for float8 is it agreed that a "scale_inv" multiplies too.
    plain_int8 = weight.dtype == "I8" and not scale.key.endswith("_inv")
    if not (weight.dtype.startswith(_FLOAT8) or plain_int8) or scale.dtype not in _FLOATS:
        raise _refusal(weight, f"Plait cannot apply {scale.key}, of {scale.dtype}, to it")
    if target.itemsize == 1:
        raise _refusal(weight, f"the module's {target.dtype} has no room for {scale.key}")
    return Scale(scale, _blocks(weight, scale, config))


def find_scales(
    found: Mapping[Tensor, Sequence[Stored]],
    unused: Mapping[str, Stored],
    config: Mapping[str, Any],
) -> dict[Stored, Scale]:
    """They are among the tensors that the module has no name for. What is unclear is refused."""
    narrow = {
        weight: target
        for target, entries in found.items()
        for weight in entries
        if weight.dtype not in (*_FLOATS, "C64", "BOOL")
        if target.is_floating_point() or weight.dtype in ("I8", "U8")
    }
    scales = {
        weight: _checked(weight, target, unused[name], config)
        for weight, target in narrow.items()
        for name in _scale_names(weight.key)
        if name in unused
    }
    applied = {scale.stored.key for scale in scales.values()}
    left = [key for key in unused if key not in applied and not key.endswith(_OTHER_SCALES)]
    stray = [key for key in left if "scale" in key.lower()]
    for weight, target in narrow.items():
        layer = "".join(weight.key.rpartition(".")[:2])
        suspects = [key for key in left if key.startswith(layer)]
        if weight not in scales and isinstance(target, nn.Parameter):
            suspects += stray
        if suspects:
            raise _refusal(weight, f"Plait cannot tell what {suspects[0]} does to it")
    for first, *others in found.values():
        for other in others:
            a, b = scales.get(first), scales.get(other)
            if a != b and not (a and b and a.blocks == b.blocks and a.stored.equals(b.stored)):
                raise untied(first, other, f"their scales in {other.file}")
    return scales
