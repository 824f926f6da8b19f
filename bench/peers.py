"""Installs Open MPI, MPICH and TensorFlow, and says how to launch each at its best."""

import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[1]
FOLDER = ROOT / "build" / "peers"
SOURCES = [ROOT / "bench" / "mpi_peer.cc", ROOT / "cli" / "measure.h"]


@dataclass
class Mpi:
    name: str
    launcher: str
    program: Path

    def version(self) -> str:
        text = subprocess.check_output([self.launcher, "--version"], text=True)
        return next(word for word in text.split() if word[0].isdigit())

    def command(self, ranks: int, tcp: bool = False) -> list[str]:
        crowded = ranks > len(os.sched_getaffinity(0))
        if self.name == "mpich":
            flags = ["-bind-to", "none" if crowded else "core"]
        else:
            flags = ["--allow-run-as-root", "--mca", "pml", "ob1"]
            flags += ["--mca", "btl", "self,tcp" if tcp else "^tcp"]
            flags += ["--mca", "btl_tcp_if_include", "lo"]
            # With more ranks than cores it must yield, and ranks that stay put do so best.
            flags += ["--bind-to", "core:overload-allowed" if crowded else "core"]
            if crowded:
                flags += ["--map-by", "core:oversubscribe", "--mca", "mpi_yield_when_idle", "1"]
        return [self.launcher, "-n", str(ranks), *flags, str(self.program)]


def _from_conda_forge(name: str) -> tuple[str, list[str]]:
    prefix = FOLDER / name
    if not (prefix / "bin" / "mpiexec").exists():
        print(f"installing {name} from conda-forge", file=sys.stderr)
        command = ["micromamba", "create", "-qy", "-p", str(prefix), "-c", "conda-forge", name]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    flags = [f"-I{prefix}/include", f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib", "-lmpi"]
    return str(prefix / "bin" / "mpiexec"), ["c++", *flags]


def _from_debian(name: str) -> tuple[str, list[str]]:
    if not (shutil.which(f"mpiexec.{name}") and shutil.which(f"mpicxx.{name}")):
        packages = ["openmpi-bin" if name == "openmpi" else "mpich", f"lib{name}-dev"]
        as_root = ["sudo"] if os.geteuid() else []
        subprocess.run([*as_root, "apt-get", "install", "-qy", *packages], check=True)
    return f"mpiexec.{name}", [f"mpicxx.{name}"]


def install(name: str) -> Mpi:
    """Takes conda-forge's newer build if micromamba is there, and else the distribution's."""
    FOLDER.mkdir(parents=True, exist_ok=True)
    conda = shutil.which("micromamba") is not None
    launcher, (compiler, *flags) = (_from_conda_forge if conda else _from_debian)(name)
    program = FOLDER / f"{name}-{'conda' if conda else 'system'}-peer"
    if not program.exists() or any(s.stat().st_mtime > program.stat().st_mtime for s in SOURCES):
        build = [compiler, "-std=c++20", "-O3", str(SOURCES[0]), *flags, "-o", str(program)]
        subprocess.run(build, check=True)
    return Mpi(name, launcher, program)


def tensorflow_python() -> str:
    """In an environment of its own, since its protobuf cannot share a process with Plait's."""
    prefix = FOLDER / "tensorflow"
    if not list(prefix.glob("lib/*/site-packages/tensorflow")):
        print("installing tensorflow-cpu", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", prefix], check=True)
        subprocess.run([prefix / "bin" / "pip", "install", "-q", "tensorflow-cpu"], check=True)
    return str(prefix / "bin" / "python")
