"""Compiles the parts of Plait that use PyTorch's C++ interface, once, into a cache.

That interface changes with every release, so the wheel carries them as source. This module does not
import PyTorch, which takes a worker seconds and which it has no use for.
"""

import fcntl
import hashlib
import importlib.util
import os
import runpy
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import NamedTuple

from plait import _core
from plait._errors import Error

OLDEST_TORCH = (2, 13)

_PACKAGE = Path(_core.__file__).parent
_SOURCES = _PACKAGE / "torch" / "adapter"
# Parts are built in threads, and before Python 3.12 a second one finds sysconfig half filled.
_SUFFIX = sysconfig.get_config_var("EXT_SUFFIX")
_PYTHON_HEADERS = Path(sysconfig.get_path("include"))


class Part(NamedTuple):
    name: str
    what: str
    folder: str
    in_python: bool = True


BACKEND = Part("plait_torch_adapter", "the adapter", ".")
REMOTE = Part("plait_torch_remote", "remote tensors", "remote")
PROVIDER = Part("plait_torch_provider", "the workers' kernels", "provider", in_python=False)


class Installed(NamedTuple):
    folder: Path
    version: str
    commit: str


def installed() -> Installed:
    """The PyTorch that this interpreter has, or would import."""
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        raise Error("PyTorch is not installed")
    folder = Path(spec.origin).parent
    facts = runpy.run_path(str(folder / "version.py"))
    version = str(getattr(sys.modules.get("torch"), "__version__", facts["__version__"]))
    if tuple(map(int, version.split(".")[:2])) < OLDEST_TORCH:
        oldest = "{}.{}".format(*OLDEST_TORCH)
        raise Error(
            f"Plait needs PyTorch {oldest} or later, but "
            f'{version} is installed: run pip install "torch>={oldest}"'
        )
    return Installed(folder, version, facts["git_version"])


def compile_flags() -> list[str]:
    """What the sources need, apart from Plait's own headers."""
    torch = installed().folder
    # conda keeps PyTorch's headers with those of the environment.
    folders = [torch / "include", *(p / "include" for p in torch.parents[3:4])]
    folders += [folder / "torch/csrc/api/include" for folder in folders]
    folders.append(_PYTHON_HEADERS)
    return ["-std=c++20", *(f"-isystem{folder}" for folder in folders if folder.is_dir())]


def cached_path(part: Part, torch: Installed) -> Path:
    digest = hashlib.sha256(repr(torch).encode())
    own = (_SOURCES / part.folder).glob("*.*")
    shared = (_SOURCES / name for name in ("gpu_cache.h", "interpreter.h", "provider/format.h"))
    for file in sorted([*own, *shared, *(_PACKAGE / "include/plait").iterdir()]):
        digest.update(file.read_bytes())
    name = part.name + (_SUFFIX if part.in_python else ".so")
    inside = Path(f"torch-{torch.version}-{digest.hexdigest()[:16]}", name)
    if chosen := os.environ.get("PLAIT_CACHE", "").strip():
        return chosen / inside
    path = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "plait", inside)
    nearest = next(folder for folder in path.absolute().parents if os.path.exists(folder))
    usable = os.path.exists(path) or (nearest.is_dir() and os.access(nearest, os.W_OK))
    return path if usable else _temporary_cache() / inside


def _temporary_cache() -> Path:
    """Its name is one that all ranks can guess, and so a stranger could too."""
    try:
        folder = Path(tempfile.gettempdir(), f"plait-{os.geteuid()}")
        folder.mkdir(mode=0o700, exist_ok=True)
        facts = folder.lstat()
        if facts.st_uid != os.geteuid() or facts.st_mode & 0o022:
            raise PermissionError(f"other users can change {folder}")
    except OSError as error:
        raise Error(
            f"there is no folder for compiled parts: {error}. Set PLAIT_CACHE to one."
        ) from None
    return folder


def find_compiler(part: Part) -> list[str]:
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    if shutil.which(compiler[0]) is None:
        raise Error(
            f"Plait compiles {part.what} once for each PyTorch, but there is no C++ compiler "
            f'"{compiler[0]}". Install one (on Debian or Ubuntu: apt-get install g++), or set CXX.'
        )
    return compiler


def _compile(part: Part, torch: Installed, target: Path) -> None:
    compiler = find_compiler(part)
    print(
        f"plait: compiling {part.what} for PyTorch {torch.version} into {target.parent}; "
        "this takes about a minute, once",
        file=sys.stderr,
        flush=True,
    )
    # As one unit, since PyTorch's headers take most of the time.
    unit = target.with_name("unit.cc")
    sources = sorted((_SOURCES / part.folder).glob("*.cc"))
    unit.write_text("".join(f'#include "{file}"\n' for file in sources))
    unfinished = target.with_suffix(".part")
    libraries = torch.folder / "lib"
    real = (libraries / "libtorch_cpu.so").resolve().parent  # With conda, what it needs is there.
    command = [
        *compiler,
        *("-O2", "-shared", "-fPIC", "-w", "-DNDEBUG"),
        *compile_flags(),
        f"-I{_PACKAGE / 'include'}",
        *(str(unit), "-o", str(unfinished)),
        *(f"-L{_PACKAGE / 'lib'}", "-lplait_core"),
        *(f"-L{libraries}", "-lc10", "-ltorch_cpu"),
        # In Python these are all loaded by then, but a worker has to find PyTorch's.
        *(["-ltorch_python"] if part.in_python else ["-Xlinker", f"-rpath={real}"]),
    ]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if result.returncode != 0:
        log = target.with_name("build.log")
        log.write_text(f"{shlex.join(command)}\n{result.stdout}{result.stderr}")
        first = next((line for line in result.stderr.splitlines() if "error" in line), "")
        raise Error(
            f"Plait {_core.version} cannot compile {part.what} for PyTorch {torch.version}: "
            f"{first}\nIt needs a C++20 compiler (set CXX to choose one) and Python's headers "
            f"(python3-dev). If this PyTorch is newer than Plait, upgrade Plait. The log is {log}."
        )
    unfinished.replace(target)


def build(part: Part) -> Path:
    """Compiles the part unless it is in the cache, and returns its path."""
    torch = installed()
    target = cached_path(part, torch)
    if target.exists():
        return target
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with target.with_name("lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # One process compiles, and the others wait for it.
            if not target.exists():
                _compile(part, torch, target)
    except OSError as error:
        raise Error(
            f"cannot build {part.what} for PyTorch in {target.parent}: {error}. "
            "Set PLAIT_CACHE to a folder that can be written."
        ) from None
    return target


def tell_provider() -> None:
    """For a worker: prints "+" and the path of its kernels, or why there are none."""
    try:
        print(f"+{build(PROVIDER)}")
    except Error as error:
        print(" ".join(str(error).split()).rstrip("."))
