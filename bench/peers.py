"""Installs the peers, and says how to launch each at its best."""

import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

from launches import PACKED, ROOT, Command

FOLDER = ROOT / "build" / "peers"
SOURCES = [ROOT / "bench" / "mpi_peer.cc", ROOT / "cli" / "measure.h"]
TITLES = {"intel": "Intel MPI", "openmpi": "Open MPI", "mpich": "MPICH"}


def crowded(ranks: int) -> bool:
    return ranks > len(os.sched_getaffinity(0))


@dataclass
class Mpi:
    name: str
    prefix: Path  # It has bin/mpiexec, and bin/peer, which is bench/mpi_peer.cc.

    @property
    def launcher(self) -> str:
        return str(self.prefix / "bin" / ("mpiexec.hydra" if self.name == "intel" else "mpiexec"))

    @property
    def program(self) -> str:
        return str(self.prefix / "bin" / "peer")

    @cached_property
    def title(self) -> str:
        command = ["env", *self._location(), self.launcher, "--version"]
        words = subprocess.check_output(command, text=True).split()
        return f"{TITLES[self.name]} {next(word for word in words if word[0].isdigit())}"

    def _location(self) -> list[str]:
        """Each has the folder in which it was installed built in, and a packed one has moved."""
        names = {"intel": ["I_MPI_ROOT"], "openmpi": ["OPAL_PREFIX", "PRTE_PREFIX", "PMIX_PREFIX"]}
        own = (self.prefix / "lib").exists()  # Otherwise it is the distribution's.
        settings = [f"{name}={self.prefix}" for name in names.get(self.name, [])]
        return [*settings, f"UCX_MODULE_DIR={self.prefix}/lib/ucx"] if own else []

    def can_run(self, ranks: int) -> bool:
        """MPICH never yields, so on a shared core each of its messages costs a time slice."""
        return self.name != "mpich" or not crowded(ranks)

    def command(self, ranks: int, tcp: bool = False) -> Command:
        choose = {"intel": self._intel, "openmpi": _open_mpi, "mpich": _mpich}[self.name]
        settings, flags = choose(crowded(ranks), tcp)
        launch = [self.launcher, "-n", str(ranks), *flags, self.program]
        return ["env", *self._location(), *settings, *launch]

    def _intel(self, shared_cores: bool, tcp: bool) -> tuple[list[str], list[str]]:
        tuning = self.prefix / "opt/mpi/etc" / f"tuning_generic_{'ofi' if tcp else 'shm'}.dat"
        settings = [f"I_MPI_FABRICS={'ofi' if tcp else 'shm'}", f"I_MPI_TUNING_BIN={tuning}"]
        if tcp:
            # Without the last, small collectives would go through shared memory all the same.
            settings += ["FI_PROVIDER=tcp", "FI_TCP_IFACE=lo", "I_MPI_COLL_INTRANODE=pt2pt"]
            settings += [f"FI_PROVIDER_PATH={self.prefix}/lib"]
            settings += [f"LD_LIBRARY_PATH={self.prefix}/lib"]
        if shared_cores:
            settings += ["I_MPI_THREAD_YIELD=2", "I_MPI_SPIN_COUNT=1"]
        return settings, ["-hosts", "127.0.0.1", "-launcher", "fork"]


def _open_mpi(shared_cores: bool, tcp: bool) -> tuple[list[str], list[str]]:
    flags = ["--allow-run-as-root", "--mca", "pml", "ob1"]
    flags += ["--mca", "btl", "self,tcp" if tcp else "^tcp", "--mca", "btl_tcp_if_include", "lo"]
    # With more ranks than cores it must yield, and ranks that stay put do so best.
    flags += ["--bind-to", "core:overload-allowed" if shared_cores else "core"]
    if shared_cores:
        flags += ["--map-by", "core:oversubscribe", "--mca", "mpi_yield_when_idle", "1"]
    return [], flags


def _mpich(_shared_cores: bool, tcp: bool) -> tuple[list[str], list[str]]:
    settings = ["MPIR_CVAR_NOLOCAL=1", "UCX_TLS=tcp,self", "UCX_NET_DEVICES=lo"] if tcp else []
    return settings, ["-bind-to", "core"]


def _fetch(name: str, prefix: Path) -> None:
    if name == "intel":
        print("installing impi-rt and impi-devel", file=sys.stderr)
        pip = [sys.executable, "-m", "pip", "install", "-q", "--ignore-installed"]
        subprocess.run([*pip, "--prefix", prefix, "impi-rt", "impi-devel"], check=True)
    elif shutil.which("micromamba"):
        print(f"installing {name} from conda-forge", file=sys.stderr)
        command = ["micromamba", "create", "-qy", "-p", str(prefix), "-c", "conda-forge", name]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    else:
        packages = ["openmpi-bin" if name == "openmpi" else "mpich", f"lib{name}-dev"]
        as_root = ["sudo"] if os.geteuid() else []
        subprocess.run([*as_root, "apt-get", "install", "-qy", *packages], check=True)
        (prefix / "bin").mkdir(parents=True)
        (prefix / "bin" / "mpiexec").symlink_to(f"/usr/bin/mpiexec.{name}")


def install(name: str) -> Mpi:
    """Intel MPI is its makers'. The others are conda-forge's if micromamba is there."""
    mpi = Mpi(name, FOLDER / name)
    if PACKED:
        return mpi
    if not Path(mpi.launcher).exists():
        _fetch(name, mpi.prefix)
    program = Path(mpi.program)
    if not program.exists() or any(s.stat().st_mtime > program.stat().st_mtime for s in SOURCES):
        flags = [f"-I{mpi.prefix}/include", f"-L{mpi.prefix}/lib", "-Wl,-rpath,$ORIGIN/../lib"]
        compiler = "c++" if (mpi.prefix / "lib").exists() else f"mpicxx.{name}"
        build = [compiler, "-std=c++20", "-O3", str(SOURCES[0]), "-o", mpi.program]
        subprocess.run([*build, *([*flags, "-lmpi"] if compiler == "c++" else [])], check=True)
    return mpi


@cache
def mpis() -> list[Mpi]:
    """All that this machine can have: those that were packed, and Intel's only on x86-64."""
    if PACKED:
        return [install(name) for name in TITLES if (FOLDER / name).exists()]
    return [install(name) for name in TITLES if name != "intel" or os.uname().machine == "x86_64"]


def python_with(package: str) -> str:
    """In an environment of its own, since its protobuf cannot share a process with Plait's."""
    prefix = FOLDER / package
    if not (prefix / "installed").exists():
        print(f"installing {package}", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", prefix], check=True)
        subprocess.run([prefix / "bin" / "pip", "install", "-q", package, "numpy"], check=True)
        (prefix / "installed").touch()
    return str(prefix / "bin" / "python")


def torchft() -> Path:
    """A folder for PYTHONPATH, so that it runs on the same PyTorch as Plait."""
    folder = FOLDER / "torchft"
    if not (folder / "torchft").exists():
        pip = [sys.executable, "-m", "pip", "install", "-q", "--target", str(folder)]
        telemetry = ["opentelemetry-sdk<1.45", "opentelemetry-exporter-otlp-proto-http"]
        subprocess.run([*pip, *telemetry], check=True)
        subprocess.run([*pip, "--no-deps", "torchft"], check=True)
    return folder
