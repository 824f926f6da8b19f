"""Weights that are stored in eight bits, with scales to multiply them by."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from plait._errors import ArgumentError
from plait.torch._checkpoint import Stored

_USUAL_BLOCK = 128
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
    fitting = [block for block in likely if -(-size // block) == count]
    return fitting[0] if len(fitting) == 1 else None


def _blocks(weight: Stored, scale: Stored, config: Mapping[str, Any]) -> tuple[int, ...]:
    axes, counts = len(weight.shape), scale.shape
    if all(count == 1 for count in counts):
        counts = (1,) * axes
    elif counts == weight.shape[:1]:  # One for each output channel.
        counts += (1,) * (axes - 1)
    declared = config.get("weight_block_size") or ()
    declared = declared if len(declared) <= axes else ()
    declared = [None] * (axes - len(declared)) + list(declared)
    blocks = [_block(*it) for it in zip(weight.shape, counts, declared, strict=False)]
    if len(counts) != axes or None in blocks:
        raise _refusal(
            weight,
            f"it is not clear how the {scale.shape} scales of {scale.key} cover its shape "
            f"{weight.shape}: a config.json can give quantization_config.weight_block_size",
        )
    return tuple(block or 1 for block in blocks)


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
    found: Mapping[Tensor, Stored], unused: Mapping[str, Stored], config: Mapping[str, Any]
) -> dict[Tensor, Scale]:
    """They are among the tensors that the module has no name for. What is unclear is refused."""
    narrow = {
        target: weight
        for target, weight in found.items()
        if weight.dtype not in (*_FLOATS, "C64", "BOOL")
        if target.is_floating_point() or weight.dtype in ("I8", "U8")
    }
    scales = {
        target: _checked(weight, target, unused[name], config)
        for target, weight in narrow.items()
        for name in _scale_names(weight.key)
        if name in unused
    }
    applied = {scale.stored.key for scale in scales.values()}
    left = [key for key in unused if key not in applied and not key.endswith(_OTHER_SCALES)]
    stray = [key for key in left if "scale" in key.lower()]
    for target, weight in narrow.items():
        layer = "".join(weight.key.rpartition(".")[:2])
        suspects = [key for key in left if key.startswith(layer)]
        if target not in scales and isinstance(target, nn.Parameter):
            suspects += stray
        if suspects:
            raise _refusal(weight, f"Plait cannot tell what {suspects[0]} does to it")
    return scales
