"""Loads the parts that are compiled for the installed PyTorch."""

import functools
import importlib.util
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import ModuleType

import torch

from plait._errors import Error
from plait._torch_build import BACKEND, PROVIDER, REMOTE, Part, build


def _build_backend() -> Path:
    if not torch.distributed.is_available():
        raise Error(f"the backend needs torch.distributed, which PyTorch {torch.__version__} lacks")
    return build(BACKEND)


def build_adapter(*, workers: bool = False) -> Path:
    """Compiles the backend's adapter unless the wheel or the cache has it. Returns its path.

    With `workers` it also compiles what remote tensors and their workers need. The first use of
    each does this by itself. Call it ahead, as when building an image.
    """
    with ThreadPoolExecutor(2) as pool:
        others = [pool.submit(build, part) for part in (REMOTE, PROVIDER) if workers]
        path = pool.submit(_build_backend)
        for other in others:
            other.result()
        return path.result()


def _load(part: Part, path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(part.name, path)
    assert spec is not None
    assert spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@functools.cache
def load_adapter() -> ModuleType:
    return _load(BACKEND, _build_backend())


def load_remote() -> ModuleType:
    # Workers on this host share the cache, and would want theirs next.
    with ThreadPoolExecutor(2) as pool:
        path, _ = pool.map(build, (REMOTE, PROVIDER))
    return _load(REMOTE, path)
