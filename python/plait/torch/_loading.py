"""Loading weights from safetensors files straight to workers."""

import json
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from torch import Tensor, nn

from plait._errors import ArgumentError, Error
from plait.torch import _device, _stages

_Module = TypeVar("_Module", bound=nn.Module)


class _Stored(NamedTuple):
    file: Path
    key: str
    shape: tuple[int, ...]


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


def _catalogue(path: Path) -> dict[str, _Stored]:
    stored: dict[str, _Stored] = {}
    for file in _files(path):
        with _open(file) as opened:
            for key in opened.keys():  # noqa: SIM118, since it cannot be iterated
                if key in stored:
                    raise ArgumentError(f"{key} is in both {stored[key].file} and {file}")
                stored[key] = _Stored(file, key, tuple(opened.get_slice(key).get_shape()))
    return stored


def _some(names: Iterable[str]) -> str:
    listed = list(names)
    return ", ".join(listed[:5]) + (f" and {len(listed) - 5} more" if len(listed) > 5 else "")


def _is_hollow(weight: Tensor) -> bool:
    return weight.is_meta or (_device.is_remote(weight) and _device.native().is_unloaded(weight))


def _renamed(module: nn.Module, stored: dict[str, _Stored]) -> dict[str, _Stored]:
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


def _match(module: nn.Module, path: Path) -> dict[Tensor, _Stored]:
    stored = _renamed(module, _catalogue(path))
    # Transformers saves a model with or without the prefix that its head gives it.
    prefix = f"{getattr(module, 'base_model_prefix', '')}."
    weights = [
        *module.named_parameters(remove_duplicate=False),
        *module.named_buffers(remove_duplicate=False),
    ]
    found: dict[Tensor, _Stored] = {}
    for name, weight in weights:
        keys = [key for key in (name, name.removeprefix(prefix), prefix + name) if key in stored]
        if keys and found.setdefault(weight, stored[keys[0]]).shape != weight.shape:
            raise ArgumentError(
                f"{name} has the shape {tuple(weight.shape)}, but {found[weight].shape} in {path}"
            )
    saved = module.state_dict(keep_vars=True)
    if missing := [name for name, w in weights if w not in found and name in saved]:
        unused = sorted({it.key for it in set(stored.values()) - set(found.values())})
        instead = f". It has {_some(unused)}" if unused else ""
        raise ArgumentError(f"{path} lacks {_some(missing)}{instead}")
    if hollow := [name for name, w in weights if w not in found and _is_hollow(w)]:
        raise ArgumentError(
            f"the buffers {_some(hollow)} are never saved, and were built on the meta device. "
            "Build only the parameters there, as accelerate.init_empty_weights() does"
        )
    return found


def load(
    module: _Module,
    path: str | os.PathLike[str],
    devices: _stages.Devices = None,
    *,
    progress: bool = True,
) -> _Module:
    """Fills a module, which may be on the meta device, from safetensors, one tensor at a time.

    `path` is a file, an index of shards, or a folder with either. `devices` is as for `function`.
    Names and shapes are checked before anything is changed, and what else the files hold is
    ignored. Each weight keeps the type that the module gave it.
    """
    try:
        import safetensors  # noqa: F401
        from tqdm.auto import tqdm
    except ImportError as error:
        raise Error(f'{error.name} is missing: run pip install "plait[models]"') from None
    assigned = _stages.assign(module, devices)
    found = _match(module, Path(path))
    _stages.settle(assigned)
    total = sum(weight.nbytes for weight in found)
    with tqdm(total=total, desc="loading", unit="B", unit_scale=True, disable=not progress) as bar:
        for weight, (file, key, _) in found.items():
            # Opened for each, since the pages of a mapped file stay with this process until then.
            with _open(file) as opened:
                _device.native().load(weight.detach(), opened.get_tensor(key))
            bar.update(weight.nbytes)
    return module
