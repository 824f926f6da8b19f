"""A model of Transformers, from its name or folder straight to the workers."""

import os
import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from plait._errors import ArgumentError, Error
from plait.torch import _device, _stages
from plait.torch._function import function
from plait.torch._loading import absent_parts, load


def _folder_of(name: str | os.PathLike[str], revision: str | None) -> Path:
    import huggingface_hub

    if Path(name).is_dir():
        return Path(name)
    try:
        wanted = ["*config.json", "model*.safetensors", "model.safetensors.index.json"]
        return Path(
            huggingface_hub.snapshot_download(str(name), revision=revision, allow_patterns=wanted)
        )
    except (OSError, ValueError) as error:
        raise ArgumentError(f"{name} is no folder, and cannot be downloaded: {error}") from None


def _is_head(model: Any, name: str) -> bool:
    """A pooler serves only the heads of classifiers, and other checkpoints lack it."""
    in_base = model.base_model is model or name.startswith(f"{model.base_model_prefix}.")
    return not in_base or "pooler" in name.split(".")


def _keep_in_float32(model: Any) -> None:
    """Transformers lists the weights that would overflow in a half type."""
    kept = [*(model._keep_in_fp32_modules_strict or ())] if model.dtype.itemsize == 2 else []
    kept += (model._keep_in_fp32_modules or ()) if model.dtype == torch.float16 else []
    for name, weight in (*model.named_parameters(), *model.named_buffers()):
        if weight.is_floating_point() and any(
            re.search(it.replace("*", ".*"), name) for it in kept
        ):
            weight.data = weight.data.float()


def from_pretrained(
    name: str | os.PathLike[str],
    model_class: Any = None,
    *,
    devices: _stages.Devices = "auto",
    dtype: torch.dtype | str | None = None,
    new: Sequence[str] | str = (),
    partitioned: bool = True,
    revision: str | None = None,
    progress: bool = True,
    **settings: Any,
) -> Any:
    """Gives a model of Transformers, split over the workers and in eval() mode.

    `name` is a folder or a model on the Hub. The client holds one tensor at a time.
    `model_class` is like `AutoModelForCausalLM`, by default the class that was saved. `settings`
    change the configuration, like `num_labels=3`. A head that the files lack is initialized, with a
    warning; `new` names others, as for `load`. With `partitioned`, it is as `function` gives it.
    """
    try:
        import accelerate
        import transformers
    except ImportError as error:
        raise Error(f'{error.name} is missing: run pip install "plait[models]"') from None
    folder = _folder_of(name, revision)
    config, unknown = transformers.AutoConfig.from_pretrained(
        folder, return_unused_kwargs=True, **settings
    )
    if unknown := unknown.keys() & settings.keys():
        raise ArgumentError(
            f"{type(config).__name__} has no setting {', '.join(sorted(unknown))}. Of the "
            "options of Transformers' loader, this takes only dtype and revision. "
            "For device_map, pass `devices`"
        )
    model_class = model_class or getattr(transformers, (config.architectures or ["AutoModel"])[0])
    build = getattr(model_class, "from_config", None) or model_class._from_config
    with accelerate.init_empty_weights():
        model = build(
            config, dtype=(None if dtype == "auto" else dtype) or config.dtype or torch.float32
        )
    _keep_in_float32(model)
    if (folder / "generation_config.json").exists() and model.can_generate():
        model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    model.name_or_path = model.config.name_or_path = str(name)
    named = [new] if isinstance(new, str) else list(new)
    heads = [it for it in absent_parts(model, folder) if _is_head(model, it) and it not in named]
    load(model.eval(), folder, devices, new=named + heads, progress=progress)
    if heads:
        warnings.warn(
            f"{name} has no weights for {', '.join(heads)}: they are new, and need training",
            stacklevel=_device.user_level(),
        )
    return function(model, devices) if partitioned else model
