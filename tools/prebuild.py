"""Adds prebuilt parts for PyTorch's releases to a wheel, and tests it on each in a new environment.

It runs with the Python of .venv, whose Plait is the one in the wheel.
"""

import argparse
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import venv
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from plait import _torch_build
from plait._torch_build import BACKEND, PROVIDER, REMOTE, Installed

ROOT = Path(__file__).parents[1]
TESTS = ROOT / "tests/python"
RELEASES = ["2.9.0", "2.9.1", "2.10.0", "2.11.0", "2.12.0", "2.12.1", "2.13.0", "2.14.0", "2.14.1"]
RELEASES += ["2.15.0", "2.16.0"]
ALIASES = {"oldest": RELEASES[0], "newest": RELEASES[-1]}
OWN = "installed"

# The tests that reach what differs between releases.
BACKEND_TESTS = ["", "_against_gloo", "_as_gloo", "_buckets", "_calls", "_everyday", "_faults"]
BACKEND_TESTS += ["_restarts", "_signals", "_training"]
REMOTE_TESTS = ["_against_local", "_captures", "_function", "_modes", "_remote"]
SAMPLE = "prebuilt or (every_call and tcp) or (_the_store and shm) or training or unless_asked"
SAMPLE += " or pytorchs_own_split or pytorchs_own_shrink"
SAMPLE += " or torch_buckets or store_of_rank_0 or as_gloo or sparse_sum"
SAMPLE += " or torch_remote or torch_function or torch_captures or torch_modes"


def say(text: str) -> None:
    print(f"==> {text}", file=sys.stderr, flush=True)


def run(*command: str | Path) -> None:
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


class Environment:
    """A virtual environment with one release of PyTorch, at first without what that needs."""

    def __init__(self, folder: Path, release: str) -> None:
        self.folder, self.release = folder, release
        self.python = folder / "bin/python"
        venv.create(folder, symlinks=True)
        self.packages = Path(sysconfig.get_path("platlib", "venv", {"platbase": str(folder)}))
        self.torch = self._get_torch()

    def _get_torch(self) -> Installed:
        self._install_torch("--no-deps")
        return Installed.at(self.packages / "torch")

    def _complete(self, wheel: Path) -> None:
        self._install_torch()
        self._install(wheel, "expecttest", "hypothesis", "pytest")

    def _install(self, *arguments: str | Path) -> None:
        pip = [sys.executable, "-m", "pip", "--python", str(self.python)]
        run(*pip, "install", "--quiet", "--no-compile", *arguments)

    def _install_torch(self, *flags: str) -> None:
        index = os.getenv("TORCH_INDEX_URL")
        self._install(*flags, *(["--index-url", index] if index else []), f"torch=={self.release}")

    def test(self, wheel: Path, which: str) -> bool:
        self._complete(wheel)
        names = BACKEND_TESTS + (REMOTE_TESTS if self.torch.suits(REMOTE) else [])
        files = [TESTS / "prebuilt_parts.py", *(TESTS / f"test_torch{name}.py" for name in names)]
        cache = self.folder / "cache"
        command = [str(self.python), "-I", "-m", "pytest", "-q", *map(str, files), "-k", which]
        env = {**os.environ, "PLAIT_CACHE": str(cache)}
        env.pop("PYTHONDONTWRITEBYTECODE", None)  # Or every rank would compile PyTorch's Python.
        passed = subprocess.run(command, env=env, cwd=ROOT, check=False).returncode == 0
        if cache.exists():
            say(f"PyTorch {self.release} did not use the parts in the wheel")
        return passed and not cache.exists()


class Borrowing(Environment):
    """Has only the wheel of its own, and takes all else from .venv."""

    def _get_torch(self) -> Installed:
        torch = _torch_build.installed()
        folders = [sysconfig.get_path("platlib"), torch.folder.parent]
        (self.packages / "borrowed.pth").write_text("".join(f"{it}\n" for it in folders))
        return torch

    def _complete(self, wheel: Path) -> None:
        self._install("--ignore-installed", "--no-deps", wheel)


def compile_parts(torch: Installed, own: Installed, package: Path) -> None:
    folder = package / _torch_build.PREBUILT / torch.release
    folder.mkdir(parents=True, exist_ok=True)
    for part in filter(torch.suits, (BACKEND, REMOTE, PROVIDER)):
        if own.release == torch.release:  # ./dev setup has compiled it.
            shutil.copy(_torch_build.build(part), folder)
        else:
            with tempfile.TemporaryDirectory() as scratch:
                _torch_build.compile_part(part, torch, built := Path(scratch, part.file))
                shutil.copy(built, folder)


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev wheel", description=__doc__)
    parser.add_argument("--wheel", type=Path, required=True, help=argparse.SUPPRESS)
    kinds = f'like 2.9.1, oldest or newest, or "{OWN}" for the one in .venv; by default all'
    parser.add_argument("releases", nargs="*", help=kinds)
    parser.add_argument("-k", help='the tests, as for pytest: "" is all, and the default a sample')
    options = parser.parse_args()
    releases = list(dict.fromkeys(ALIASES.get(it, it) for it in options.releases or RELEASES))
    wheel: Path = options.wheel
    own = _torch_build.installed()

    with tempfile.TemporaryDirectory(prefix="wheel-", dir=ROOT / "build") as work:
        run(sys.executable, "-m", "wheel", "unpack", "--dest", Path(work, "unpacked"), wheel)
        [unpacked] = Path(work, "unpacked").iterdir()

        def prepare(release: str) -> Environment:
            say(f"making an environment for PyTorch {release}")
            environment = (Borrowing if release == OWN else Environment)(
                Path(work, release), release
            )
            compile_parts(environment.torch, own, unpacked / "plait")
            return environment

        with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), 4)) as pool:
            environments = list(pool.map(prepare, releases))
        run(sys.executable, "-m", "wheel", "pack", "--dest-dir", work, unpacked)
        [packed] = Path(work).glob("*.whl")
        shutil.move(packed, wheel)

        failed = []
        for environment in environments:
            say(f"testing the wheel on PyTorch {environment.release}")
            # `./dev test` runs all the others on the PyTorch of .venv.
            sample = "prebuilt" if environment.torch.release == own.release else SAMPLE
            if not environment.test(wheel, sample if options.k is None else options.k):
                failed.append(environment.release)
            shutil.rmtree(environment.folder)
    if failed:
        sys.exit(f"the wheel fails on PyTorch {', '.join(failed)}")
    say(f"the wheel works without a compiler on PyTorch {', '.join(releases)}")


if __name__ == "__main__":
    main()
