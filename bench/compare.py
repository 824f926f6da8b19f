"""Compares Plait with Open MPI, MPICH and Gloo, and prints Markdown tables.

The contenders are launched by turns, and each checks its results. A figure is the median, over the
launches, of a launch's median call; a ratio is the fastest peer's figure over Plait's.
"""

import argparse
import json
import statistics
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import peers

HERE = Path(__file__).parent
PLAIT = str(Path(sys.executable).with_name("plait"))
SIZES = [8, 4 << 10, 64 << 10, 1 << 20, 16 << 20, 128 << 20]
SECONDS = "0.2"

Command = list[str]


@dataclass
class Case:
    title: str
    sizes: list[int]
    plait: Command
    rivals: dict[str, Command]
    mean_from: int = 0  # The least size that counts in the geometric mean.


def native(ranks: int, sizes: list[int], *flags: str) -> Command:
    listed = ",".join(map(str, sizes))
    options = ["-n", str(ranks), "--sizes", listed, "--seconds", SECONDS, "--json", *flags]
    return [PLAIT, "bench", "all_reduce", *options]


def mpi(
    names: list[str], ranks: int, sizes: list[int], *, tcp: bool = False, rewrite: bool = False
) -> dict[str, Command]:
    arguments = ["all_reduce", SECONDS, str(int(rewrite)), *map(str, sizes)]
    titles = {"openmpi": "Open MPI", "mpich": "MPICH"}
    return {
        f"{titles[peer.name]} {peer.version()}": [*peer.command(ranks, tcp), *arguments]
        for peer in map(peers.install, names)
    }


def python_ranks(ranks: int, script: str, *arguments: str) -> Command:
    return [PLAIT, "run", "-n", str(ranks), "--", sys.executable, str(HERE / script), *arguments]


def through_torch(backend: str) -> Command:
    command = python_ranks(2, "torch_rank.py", backend, "all_reduce", SECONDS, *map(str, SIZES))
    # Without the flight recorder, which is also how Plait runs by default.
    return ["env", "GLOO_SOCKET_IFNAME=lo", "TORCH_FR_BUFFER_SIZE=0", *command]


BOTH = ["openmpi", "mpich"]
CASES: dict[str, Callable[[], Case]] = {
    "shm": lambda: Case("2 ranks, C++", SIZES, native(2, SIZES), mpi(BOTH, 2, SIZES), 64 << 10),
    "mapped": lambda: Case(
        "2 ranks, mapped buffers, inputs rewritten",
        SIZES[3:],
        native(2, SIZES[3:], "--mapped", "--rewrite"),
        mpi(BOTH, 2, SIZES[3:], rewrite=True),
    ),
    "tcp": lambda: Case(
        "2 ranks, TCP",
        SIZES,
        ["env", "PLAIT_TRANSPORT=tcp", *native(2, SIZES)],
        mpi(["openmpi"], 2, SIZES, tcp=True),
    ),
    "four": lambda: Case("4 ranks", SIZES, native(4, SIZES), mpi(["openmpi"], 4, SIZES)),
    "torch": lambda: Case(
        "2 ranks, `dist.all_reduce`",
        SIZES,
        through_torch("plait"),
        {
            "Gloo": through_torch("gloo"),
            # Its helper threads then do not preempt each other on every wake-up.
            "Gloo, `chrt --batch 0`": ["chrt", "--batch", "0", *through_torch("gloo")],
        },
    ),
}


def launch(command: Command) -> list[dict[str, Any]]:
    result = subprocess.run(command, capture_output=True, text=True, timeout=900, check=False)
    if result.returncode != 0:
        raise SystemExit(f"{' '.join(command)} failed:\n{result.stdout}{result.stderr}")
    lines = (line.removeprefix("[rank 0] ") for line in result.stdout.splitlines())
    return [json.loads(line) for line in lines if line.startswith("{")]


def name_size(size: int) -> str:
    shift, unit = next(pair for pair in ((20, "MiB"), (10, "KiB"), (0, "B")) if size >> pair[0])
    return f"{size >> shift} {unit}"


def print_row(*cells: str) -> None:
    print("|", " | ".join(cells), "|")


def compare(case: Case, launches: int) -> None:
    contenders = {"Plait": case.plait, **case.rivals}
    runs: dict[str, list[list[float]]] = {name: [] for name in contenders}
    for number in range(launches):
        print(f"{case.title}: launch {number + 1} of {launches}", file=sys.stderr)
        for name, command in contenders.items():
            runs[name].append([row["median_us"] for row in launch(command)])
    medians = {name: list(map(statistics.median, zip(*runs[name], strict=True))) for name in runs}
    ratios = [min(rivals) / own for own, *rivals in zip(*medians.values(), strict=True)]
    counted = {s: ratio for s, ratio in zip(case.sizes, ratios, strict=True) if s >= case.mean_from}

    print_row(f"{case.title} (µs)", *map(name_size, case.sizes))
    print_row("---", *["---:"] * len(case.sizes))
    for name, figures in medians.items():
        print_row(name, *(f"{us:,.0f}" if us >= 100 else f"{us:.3g}" for us in figures))
    print_row("**ratio**", *(f"**{ratio:.2f}**" for ratio in ratios))
    mean = statistics.geometric_mean(counted.values())
    print(f"\nGeometric mean from {name_size(min(counted))}: {mean:.2f}.\n", flush=True)


def footprint() -> None:
    print_row("4 ranks", "growth of a rank's peak memory (MiB)", "idle job (% of a core)")
    print_row("---", "---:", "---:")
    for link in ("shm", "tcp"):
        [row] = launch(["env", f"PLAIT_TRANSPORT={link}", *python_ranks(4, "footprint.py")])
        print_row(link, f"{row['mebibytes']:.1f}", f"{row['percent']:.2f}")


def main() -> None:
    names = [*CASES, "footprint"]
    parser = argparse.ArgumentParser(prog="./dev bench", description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(names)}; default all")
    parser.add_argument("--launches", type=int, default=7, help="of each contender (default 7)")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(names):
        parser.error(f"there is no case {unknown.pop()}; choose from {', '.join(names)}")
    if arguments.launches < 1:
        parser.error("--launches must be at least 1")
    for name in arguments.cases or names:
        if name == "footprint":
            footprint()
        else:
            compare(CASES[name](), arguments.launches)


if __name__ == "__main__":
    main()
