"""Makes a folder in which `./dev bench` needs no network, compiler or Python package."""

import importlib.util
import re
import shutil
import subprocess
from pathlib import Path

import peers
from launches import HERE, ROOT

# These must be those of the machine that runs them.
GLIBC = re.compile(r"(ld-linux.*|lib(c|m|dl|rt|pthread|resolv))\.so")
UNNEEDED = shutil.ignore_patterns("__pycache__", "*.a", "include", "man", "doc", "conda-meta")


def _pack_plait(folder: Path) -> None:
    package = importlib.util.find_spec("plait")
    assert package is not None
    assert package.origin is not None
    program = Path(package.origin).parent / "bin" / "plait"
    for part in ("bin", "lib"):
        (folder / part).mkdir(parents=True)
    shutil.copy(program, folder / "bin")
    needed = subprocess.check_output(["ldd", program], text=True)
    for name, path in re.findall(r"(\S+) => (/.*) \(0x", needed):
        if not GLIBC.match(name):
            shutil.copy(path, folder / "lib" / name)


def pack(folder: Path) -> None:
    if folder.exists():
        raise SystemExit(f"{folder} exists: name a folder that --pack may make")
    mpis = peers.mpis()
    _pack_plait(folder / "packed")
    shutil.copy(ROOT / "dev", folder)
    shutil.copytree(HERE, folder / "bench", ignore=UNNEEDED)
    for mpi in mpis:
        if (mpi.prefix / "lib").exists():
            place = folder / mpi.prefix.relative_to(ROOT)
            shutil.copytree(mpi.prefix, place, symlinks=True, ignore=UNNEEDED)
        else:
            print(f"{mpi.title} is the distribution's, and is left out")
    print(f"copy {folder} to the other machine, and run ./dev bench in it")
