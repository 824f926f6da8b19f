"""Finds or compiles the parts of Plait that use PyTorch's C++ interface.

That interface changes with every release. A wheel from `./dev wheel` has the parts ready for the
releases that it knows, and every wheel has their source, which is compiled once into a cache. This
module does not import PyTorch, which takes a worker seconds and which it has no use for.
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

_PACKAGE = Path(_core.__file__).parent
_SOURCES = _PACKAGE / "torch" / "adapter"
PREBUILT = Path("torch", "prebuilt")  # Inside the package.
# Parts are built in threads, and before Python 3.12 a second one finds sysconfig half filled.
_SUFFIX = sysconfig.get_config_var("EXT_SUFFIX")
_PYTHON_HEADERS = Path(sysconfig.get_path("include"))


class Part(NamedTuple):
    name: str
    what: str
    folder: str
    oldest: tuple[int, int]  # The first release of PyTorch that it works with.
    in_python: bool = True

    @property
    def file(self) -> str:
        return self.name + (_SUFFIX if self.in_python else ".so")


BACKEND = Part("plait_torch_adapter", "the adapter", ".", (2, 9))
REMOTE = Part("plait_torch_remote", "remote tensors", "remote", (2, 13))
PROVIDER = Part("plait_torch_provider", "the workers' kernels", "provider", (2, 13), False)


class Installed(NamedTuple):
    folder: Path
    version: str
    commit: str

    @staticmethod
    def at(folder: Path) -> "Installed":
        facts = runpy.run_path(str(folder / "version.py"))
        return Installed(folder, facts["__version__"], facts["git_version"])

    @property
    def release(self) -> str:
        """The same for its builds for the CPU and for each CUDA, whose interface is the same."""
        return f"{self.version.partition('+')[0]}-{self.commit[:12]}"

    def suits(self, part: Part) -> bool:
        return tuple(map(int, self.version.split(".")[:2])) >= part.oldest


def installed(part: Part = BACKEND) -> Installed:
    """The PyTorch that this interpreter has, or would import. It must be new enough for `part`."""
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        raise Error("PyTorch is not installed")
    torch = Installed.at(Path(spec.origin).parent)
    if imported := getattr(sys.modules.get("torch"), "__version__", None):
        torch = torch._replace(version=str(imported))
    if not torch.suits(part):
        oldest = "{}.{}".format(*part.oldest)
        raise Error(
            f"Plait needs PyTorch {oldest} or later for {part.what}, but "
            f'{torch.version} is installed: run pip install "torch>={oldest}"'
        )
    return torch


def compile_flags(torch: Path) -> list[str]:
    """What the sources need, apart from Plait's own headers."""
    # conda keeps PyTorch's headers with those of the environment.
    folders = [torch / "include", *(p / "include" for p in torch.parents[3:4])]
    folders += [folder / "torch/csrc/api/include" for folder in folders]
    folders.append(_PYTHON_HEADERS)
    return ["-std=c++20", *(f"-isystem{folder}" for folder in folders if folder.is_dir())]


def prebuilt_path(part: Part, torch: Installed) -> Path:
    return _PACKAGE / PREBUILT / torch.release / part.file


def path_of(part: Part, torch: Installed) -> Path:
    """Where it is, or will be once it has been compiled."""
    prebuilt = prebuilt_path(part, torch)
    return prebuilt if prebuilt.exists() else cached_path(part, torch)


def cached_path(part: Part, torch: Installed) -> Path:
    digest = hashlib.sha256(repr(torch).encode())
    own = (_SOURCES / part.folder).glob("*.*")
    shared = (_SOURCES / name for name in ("gpu_cache.h", "interpreter.h", "provider/format.h"))
    for file in sorted([*own, *shared, *(_PACKAGE / "include/plait").iterdir()]):
        digest.update(file.read_bytes())
    inside = Path(f"torch-{torch.version}-{digest.hexdigest()[:16]}", part.file)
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


def _what_is_prebuilt(part: Part) -> str:
    folders = [file.parent.name for file in (_PACKAGE / PREBUILT).glob(f"*/{part.file}")]
    if not folders:
        return "A wheel from `./dev wheel` needs none."
    releases = sorted([int(n) for n in name.partition("-")[0].split(".")] for name in folders)
    listed = ", ".join(".".join(map(str, release)) for release in releases)
    return f"It needs none for PyTorch's own builds of {listed}."


def find_compiler(part: Part, torch: Installed) -> list[str]:
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    if shutil.which(compiler[0]) is None:
        raise Error(
            f"Plait has to compile {part.what} for PyTorch {torch.version}, but there is no C++ "
            f'compiler "{compiler[0]}". Install one (on Debian or Ubuntu: apt-get install g++), or '
            f"set CXX. {_what_is_prebuilt(part)}"
        )
    return compiler


def compile_part(part: Part, torch: Installed, target: Path) -> None:
    compiler = find_compiler(part, torch)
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
    command = [
        *compiler,
        *("-O2", "-shared", "-fPIC", "-w", "-DNDEBUG"),
        *compile_flags(torch.folder),
        f"-I{_PACKAGE / 'include'}",
        *(str(unit), "-o", str(unfinished)),
        *(f"-L{_PACKAGE / 'lib'}", "-lplait_core"),
        *(f"-L{libraries}", "-lc10", "-ltorch_cpu"),
        *(["-ltorch_python"] if part.in_python else []),  # All are loaded before the part is.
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


def build(part: Part, torch: Installed | None = None) -> Path:
    """Compiles the part unless it is in the wheel or the cache, and returns its path."""
    torch = torch or installed(part)
    target = path_of(part, torch)
    if target.exists():
        return target
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with target.with_name("lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # One process compiles, and the others wait for it.
            if not target.exists():
                compile_part(part, torch, target)
    except OSError as error:
        raise Error(
            f"cannot build {part.what} for PyTorch in {target.parent}: {error}. "
            "Set PLAIT_CACHE to a folder that can be written."
        ) from None
    return target


def tell_provider() -> None:
    """For a worker: prints "+" and the paths of its kernels and PyTorch's, or why not."""
    try:
        torch = installed(PROVIDER)
        # With conda it is a link, and what it needs lies beside the real file.
        print(f"+{build(PROVIDER, torch)}\0{(torch.folder / 'lib/libtorch_cpu.so').resolve()}")
    except Error as error:
        print(" ".join(str(error).split()).rstrip("."))
