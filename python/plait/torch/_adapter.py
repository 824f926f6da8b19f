"""Compiles the C++ adapter for the installed PyTorch, once, into a cache.

PyTorch's C++ interface changes with every release, so the wheel carries the adapter as source.
"""

import fcntl
import functools
import hashlib
import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from types import ModuleType

import torch

from plait import _core
from plait._errors import Error

OLDEST_TORCH = (2, 13)

_PACKAGE = Path(_core.__file__).parent
_SOURCES = _PACKAGE / "torch" / "adapter"
_TORCH = Path(torch.__file__).parent
_MODULE = "plait_torch_adapter"


def _torch_release() -> tuple[int, int]:
    major, minor = torch.__version__.split(".")[:2]
    return int(major), int(minor)


def compile_flags() -> list[str]:
    """What the adapter's sources need, apart from Plait's own headers."""
    # conda keeps PyTorch's headers with those of the environment.
    folders = [_TORCH / "include", *(p / "include" for p in _TORCH.parents[3:4])]
    folders += [folder / "torch/csrc/api/include" for folder in folders]
    folders.append(Path(sysconfig.get_path("include")))
    abi = int(torch.compiled_with_cxx11_abi())
    return [
        "-std=c++20",
        f"-D_GLIBCXX_USE_CXX11_ABI={abi}",
        *(f"-isystem{folder}" for folder in folders if folder.is_dir()),
    ]


def _cached_path() -> Path:
    digest = hashlib.sha256(f"{torch.__version__} {torch.version.git_version} {_TORCH}".encode())
    for file in sorted([*_SOURCES.iterdir(), *(_PACKAGE / "include/plait").iterdir()]):
        digest.update(file.read_bytes())
    user_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    cache = Path(os.environ.get("PLAIT_CACHE") or Path(user_cache, "plait"))
    name = f"{_MODULE}{sysconfig.get_config_var('EXT_SUFFIX')}"
    return cache / f"torch-{torch.__version__}-{digest.hexdigest()[:16]}" / name


def _compile(target: Path) -> None:
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    if shutil.which(compiler[0]) is None:
        raise Error(
            f"Plait compiles a small adapter once for each PyTorch, but there is no C++ compiler "
            f'"{compiler[0]}". Install one (on Debian or Ubuntu: apt-get install g++), or set CXX.'
        )
    print(
        f"plait: compiling the adapter for PyTorch {torch.__version__} into {target.parent}; "
        "this takes about a minute, once",
        file=sys.stderr,
        flush=True,
    )
    # As one unit, since PyTorch's headers take most of the time.
    unit = target.with_name("unit.cc")
    unit.write_text("".join(f'#include "{file}"\n' for file in sorted(_SOURCES.glob("*.cc"))))
    unfinished = target.with_suffix(".part")
    command = [
        *compiler,
        *("-O2", "-shared", "-fPIC", "-w", "-DNDEBUG"),
        *compile_flags(),
        f"-I{_PACKAGE / 'include'}",
        *(str(unit), "-o", str(unfinished)),
        # These are all loaded by the time the adapter is, so it needs no search path.
        *(f"-L{_PACKAGE / 'lib'}", "-lplait_core"),
        *(f"-L{_TORCH / 'lib'}", "-lc10", "-ltorch_cpu", "-ltorch_python"),
    ]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if result.returncode != 0:
        log = target.with_name("build.log")
        log.write_text(f"{shlex.join(command)}\n{result.stdout}{result.stderr}")
        first = next((line for line in result.stderr.splitlines() if "error" in line), "")
        raise Error(
            f"Plait {_core.version} cannot compile its adapter for PyTorch {torch.__version__}: "
            f"{first}\nIt needs a C++20 compiler (set CXX to choose one) and Python's headers "
            f"(python3-dev). If this PyTorch is newer than Plait, upgrade Plait. The log is {log}."
        )
    unfinished.replace(target)


def build_adapter() -> Path:
    """Compiles the adapter unless it is in the cache, and returns its path.

    The first use of the backend does this by itself. Call it ahead, as when building an image.
    """
    if _torch_release() < OLDEST_TORCH or not torch.distributed.is_available():
        oldest = "{}.{}".format(*OLDEST_TORCH)
        raise Error(
            f"Plait needs PyTorch {oldest} or later with torch.distributed, but "
            f'{torch.__version__} is installed: run pip install "torch>={oldest}"'
        )
    target = _cached_path()
    if target.exists():
        return target
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with target.with_name("lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # One rank compiles, and the others wait for it.
            if not target.exists():
                _compile(target)
    except OSError as error:
        raise Error(
            f"cannot build the PyTorch adapter in {target.parent}: {error}. "
            "Set PLAIT_CACHE to a folder that can be written."
        ) from None
    return target


@functools.cache
def load_adapter() -> ModuleType:
    spec = importlib.util.spec_from_file_location(_MODULE, build_adapter())
    assert spec is not None
    assert spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
