"""Loading weights from safetensors files straight to workers."""

import os
import re
import sys
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor, nn

from plait import _core
from plait._errors import ArgumentError, Error
from plait.torch import _device, _stages
from plait.torch._checkpoint import Stored, catalogue, quantization, untied
from plait.torch._moving import move_weight, own_weights
from plait.torch._scales import find_scales

_Module = TypeVar("_Module", bound=nn.Module)


def _some(names: Iterable[str]) -> str:
    listed = list(names)
    return ", ".join(listed[:5]) + (f" and {len(listed) - 5} more" if len(listed) > 5 else "")


def _is_hollow(weight: Tensor) -> bool:
    return weight.is_meta or (_device.is_remote(weight) and _device.native().is_unloaded(weight))


def _renamed(module: nn.Module, stored: dict[str, Stored]) -> dict[str, Stored]:
    """Also under the names that Transformers would give them, which differ from those in files."""
    try:
        mappings = sys.modules["transformers.conversion_mapping"]
        loading = sys.modules["transformers.core_model_loading"]
        changes = mappings.get_model_conversion_mapping(module)
        renamings = [it for it in changes if isinstance(it, loading.WeightRenaming)]
        names = {key: loading.rename_source_key(key, renamings, [])[0] for key in stored}
    except (KeyError, AttributeError):
        return stored
    return {names[key]: entry for key, entry in stored.items()} | stored


def _restore_ties(module: nn.Module) -> None:
    """`init_empty_weights` replaces each parameter as it is assigned, which undoes ties."""
    for target, source in getattr(module, "all_tied_weights_keys", {}).items():
        owner, _, name = target.rpartition(".")
        if module.get_parameter(target).is_meta:
            setattr(module.get_submodule(owner), name, module.get_parameter(source))


def _keys_for(module: nn.Module, name: str, stored: dict[str, Stored]) -> list[str]:
    """Transformers saves a model with or without the prefix that its head gives it."""
    prefix = f"{getattr(module, 'base_model_prefix', '')}."
    return [key for key in (name, name.removeprefix(prefix), prefix + name) if key in stored]


def absent_parts(module: nn.Module, path: Path) -> list[str]:
    """The submodules for whose own parameters the files have nothing."""
    _restore_ties(module)
    stored = _renamed(module, catalogue(path))
    named = module.named_parameters(remove_duplicate=False)
    found = {weight for name, weight in named if _keys_for(module, name, stored)}
    owned = ((name, set(part.parameters(recurse=False))) for name, part in module.named_modules())
    return [name for name, own in owned if own and own.isdisjoint(found)]


def _new_parts(module: nn.Module, names: Sequence[str] | str) -> dict[nn.Module, list[Tensor]]:
    """With their own weights, but for those that are tied to the rest, which are loaded."""
    known = dict(module.named_modules(remove_duplicate=False))
    names = [names] if isinstance(names, str) else names
    for name in names:
        if name not in known:
            hint = _core.suggest(str(name), list(known))
            raise ArgumentError(f'{type(module).__name__} has no submodule "{name}"{hint}')
    parts = dict.fromkeys(part for name in names for part in known[name].modules())
    old = {weight for part in known.values() if part not in parts for weight in own_weights(part)}
    for name in names:
        if (weights := set(known[name].parameters())) and weights <= old:
            raise ArgumentError(
                f"{name} cannot be new, since it is tied to weights that are loaded"
            )
    return {part: [it for it in own_weights(part) if it not in old] for part in parts}


def _initialize(
    module: nn.Module, part: nn.Module, weights: list[Tensor], device: torch.device
) -> None:
    """One that was built with values keeps them. The others get theirs in this process."""
    hollow = list(filter(_is_hollow, weights))
    for weight in hollow:
        move_weight(weight, device)  # It cannot go from the meta device straight to the CPU.
        weight.data = torch.full(
            weight.shape,
            torch.nan if weight.is_floating_point() else 0,
            dtype=weight.dtype,
            device="cpu",
        )
    if hollow and hasattr(part, "reset_parameters"):
        part.reset_parameters()  # type: ignore[operator]
    if hollow and hasattr(module, "_init_weights"):
        module._init_weights(part)  # type: ignore[operator]
    if any(weight.isnan().any() for weight in hollow):
        raise ArgumentError(f"{type(part).__name__} cannot initialize itself: build it with values")
    for weight in hollow:
        move_weight(weight, device)


def _match(
    module: nn.Module, path: Path, fresh: set[Tensor]
) -> tuple[dict[Tensor, list[Stored]], dict[str, Stored]]:
    """What is stored for each weight, under each of its names, and what is left over."""
    unused = catalogue(path)
    stored = _renamed(module, dict(unused))
    weights = [
        *module.named_parameters(remove_duplicate=False),
        *module.named_buffers(remove_duplicate=False),
    ]
    for name, _ in (it for it in weights if it[1] in fresh):
        for key in _keys_for(module, name, stored):
            unused.pop(stored[key].key, None)
    weights = [it for it in weights if it[1] not in fresh]
    found: dict[Tensor, list[Stored]] = {}
    for name, weight in weights:
        keys = _keys_for(module, name, stored)
        if not keys:
            continue
        entry = stored[keys[0]]
        if entry.shape != weight.shape:
            packed = entry.dtype[0] in "IU" and weight.is_floating_point()
            raise ArgumentError(
                f"{name} has the shape {tuple(weight.shape)}, but {entry.shape} in {path}"
                + (
                    ", where it seems to be packed: dequantize the checkpoint first"
                    if packed
                    else ". Name a new head in `new`"
                )
            )
        entries = found.setdefault(weight, [])
        if entry not in entries:
            if entries and not entries[0].equals(entry):
                raise untied(entries[0], entry, str(path))
            entries.append(entry)
        unused.pop(entry.key, None)
    saved = module.state_dict(keep_vars=True)
    if missing := [name for name, w in weights if w not in found and name in saved]:
        instead = f". It has {_some(sorted(unused))}" if unused else ""
        raise ArgumentError(f"{path} lacks {_some(missing)}{instead}. Name a new head in `new`")
    if hollow := [name for name, w in weights if w not in found and _is_hollow(w)]:
        raise ArgumentError(
            f"the buffers {_some(hollow)} are never saved, and were built on the meta device. "
            "Build only the parameters there, as accelerate.init_empty_weights() does"
        )
    return found, unused


def _report(module: nn.Module, path: Path, unused: Iterable[str]) -> None:
    # Transformers' models list what their old checkpoints hold to no purpose.
    obsolete = getattr(module, "_keys_to_ignore_on_load_unexpected", None) or ()
    if names := sorted(key for key in unused if not any(re.search(it, key) for it in obsolete)):
        warnings.warn(
            f"{path} holds tensors that {type(module).__name__} does not use: {_some(names)}. "
            "Check that the module is the one that was saved",
            stacklevel=3,
        )


def load(
    module: _Module,
    path: str | os.PathLike[str],
    devices: _stages.Devices = None,
    *,
    new: Sequence[str] | str = (),
    progress: bool = True,
) -> _Module:
    """Fills a module, which may be on the meta device, from safetensors, one tensor at a time.

    `path` is a file, an index of shards, or a folder with either. `devices` is as for `function`.
    Names and shapes are checked before anything is changed, and a warning names what else the files
    hold. Each weight keeps the type that the module gave it. One that is stored as float8 or int8
    is multiplied by its scales; other quantized forms are refused.

    `new` names submodules, like a new head, that are initialized and not loaded.
    """
    try:
        import safetensors  # noqa: F401
        from tqdm.auto import tqdm
    except ImportError as error:
        raise Error(f'{error.name} is missing: run pip install "plait[models]"') from None
    _restore_ties(module)
    assigned = _stages.assign(module, devices)
    parts = _new_parts(module, new)
    found, unused = _match(module, Path(path), {it for own in parts.values() for it in own})
    scales = find_scales(found, unused, quantization(Path(path)))
    _report(module, Path(path), unused.keys() - {scale.stored.key for scale in scales.values()})
    for part, own in parts.items():
        if own:
            _initialize(module, part, own, assigned[part])
    _stages.settle(assigned)
    total = sum(weight.nbytes for weight in found)
    with tqdm(total=total, desc="loading", unit="B", unit_scale=True, disable=not progress) as bar:
        for weight, (stored, *_) in found.items():
            values = stored.read()
            if stored in scales:
                values = scales[stored].applied(values, weight.dtype)
            _device.native().load(weight.detach(), values)
            del values
            bar.update(weight.nbytes)
    return module
