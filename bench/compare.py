"""Compares Plait with Open MPI, MPICH, Gloo, torch RPC and TensorFlow, and prints Markdown tables.

The contenders are launched by turns, and each checks its results. A figure is the median, over the
launches, of a launch's median call; a ratio is the fastest peer's figure over Plait's.
"""

import argparse
import json
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from statistics import geometric_mean

import clusters
import models
import peers
import remote
from launches import (
    Command,
    by_turns,
    name_size,
    output_of,
    print_head,
    print_row,
    print_times,
    ratios_of,
    rounded,
    rows_of,
)

HERE = Path(__file__).parent
PLAIT = str(Path(sys.executable).with_name("plait"))
SIZES = [8, 4 << 10, 64 << 10, 1 << 20, 16 << 20, 128 << 20]
SECONDS = "0.2"
MOVES = ["broadcast", "all_gather", "gather", "scatter", "all_to_all", "send_recv"]
COLLECTIVES = ["all_reduce", "reduce", "reduce_scatter", *MOVES]

Contenders = dict[str, Command]


def native(ranks: int, sizes: list[int], *flags: str, calls: str = "all_reduce") -> Contenders:
    listed = ",".join(map(str, sizes))
    options = ["-n", str(ranks), "--sizes", listed, "--seconds", SECONDS, "--json", *flags]
    return {"Plait": [PLAIT, "bench", calls, *options]}


def mpi(
    names: list[str],
    ranks: int,
    sizes: list[int],
    *,
    calls: str = "all_reduce",
    tcp: bool = False,
    rewrite: bool = False,
) -> Contenders:
    arguments = [calls, SECONDS, str(int(rewrite)), *map(str, sizes)]
    titles = {"openmpi": "Open MPI", "mpich": "MPICH"}
    return {
        f"{titles[peer.name]} {peer.version()}": [*peer.command(ranks, tcp), *arguments]
        for peer in map(peers.install, names)
    }


def python_ranks(ranks: int, script: str, *arguments: str) -> Command:
    return [PLAIT, "run", "-n", str(ranks), "--", sys.executable, str(HERE / script), *arguments]


def backends(ranks: int, script: str, *arguments: str, plain_gloo: bool = True) -> Contenders:
    def command(backend: str) -> Command:
        # Without the flight recorder, which is also how Plait runs by default.
        settings = ["env", "GLOO_SOCKET_IFNAME=lo", "TORCH_FR_BUFFER_SIZE=0"]
        return [*settings, *python_ranks(ranks, script, backend, *arguments)]

    return {
        "Plait": command("plait"),
        **({"Gloo": command("gloo")} if plain_gloo else {}),
        # Its helper threads then do not preempt each other on every wake-up.
        "Gloo, `chrt --batch 0`": ["chrt", "--batch", "0", *command("gloo")],
    }


def keeping_the_heap(contenders: Contenders) -> Contenders:
    """Else page faults on freed memory depend on the luck of the heap's layout."""
    settings = ["env", "MALLOC_MMAP_MAX_=0", f"MALLOC_TRIM_THRESHOLD_={1 << 34}"]
    return {name: [*settings, *command] for name, command in contenders.items()}


def all_reduce(
    title: str, contenders: Contenders, launches: int, sizes: list[int] = SIZES, mean_from: int = 0
) -> None:
    times = by_turns(title, contenders, launches)
    print_times(f"{title} (µs)", list(map(name_size, sizes)), times)
    mean = geometric_mean(ratios_of(times)[mean_from:])
    print(f"Geometric mean from {name_size(sizes[mean_from])}: {mean:.2f}.\n", flush=True)


def shared_memory(launches: int) -> None:
    contenders = native(2, SIZES) | mpi(["openmpi", "mpich"], 2, SIZES)
    all_reduce("2 ranks, C++", contenders, launches, mean_from=2)


def mapped(launches: int) -> None:
    sizes = SIZES[3:]
    rivals = mpi(["openmpi", "mpich"], 2, sizes, rewrite=True)
    contenders = native(2, sizes, "--mapped", "--rewrite") | rivals
    all_reduce("2 ranks, mapped buffers, inputs rewritten", contenders, launches, sizes)


def tcp(launches: int) -> None:
    own = {"Plait": ["env", "PLAIT_TRANSPORT=tcp", *native(2, SIZES)["Plait"]]}
    all_reduce("2 ranks, TCP", own | mpi(["openmpi"], 2, SIZES, tcp=True), launches)


def four(launches: int) -> None:
    all_reduce("4 ranks", native(4, SIZES) | mpi(["openmpi"], 4, SIZES), launches)


def through_torch(launches: int) -> None:
    contenders = backends(2, "torch_rank.py", "all_reduce", SECONDS, *map(str, SIZES))
    all_reduce("2 ranks, `dist.all_reduce`", contenders, launches)


def print_ratios(
    title: str, sizes: list[int], times: dict[str, list[float]], means: dict[str, slice]
) -> None:
    """A row for each collective: the ratio at each size, with Plait's time, and some means."""
    print_head(f"{title}: ratio (Plait's µs)", *map(name_size, sizes), *means)
    cells = list(zip(ratios_of(times), times["Plait"], strict=True))
    for number, name in enumerate([*COLLECTIVES, "barrier"]):
        if row := cells[number * len(sizes) :][: len(sizes)]:
            texts = [f"{ratio:.2f} ({rounded(us)})" for ratio, us in row]
            for span in means.values() if len(row) > 1 else ():
                texts.append(f"**{geometric_mean(ratio for ratio, _ in row[span]):.2f}**")
            print_row(name, *texts)
    print()


def against_mpi(launches: int) -> None:
    sizes, calls = SIZES[2:], ",".join(COLLECTIVES)
    for ranks in (2, 4):
        title = f"{ranks} ranks, C++, against Open MPI"
        contenders = native(ranks, sizes, calls=calls) | mpi(["openmpi"], ranks, sizes, calls=calls)
        print_ratios(title, sizes, by_turns(title, keeping_the_heap(contenders), launches), {})


def against_gloo(launches: int) -> None:
    arguments = [",".join([*COLLECTIVES, "barrier"]), "0.1", *map(str, SIZES)]
    means = {"mean up to 64 KiB": slice(3), "mean above": slice(3, None)}
    for ranks in (2, 4):
        title = f"{ranks} ranks, against Gloo"
        contenders = backends(ranks, "torch_rank.py", *arguments, plain_gloo=False)
        print_ratios(title, SIZES, by_turns(title, contenders, launches), means)


def training(launches: int) -> None:
    seen: dict[str, float] = {}

    def milliseconds(command: Command) -> list[float]:
        rows = rows_of(command)
        for row in rows:
            if abs(row["loss"] / seen.setdefault(row["step"], row["loss"]) - 1) > 1e-4:
                raise SystemExit(f"the backends reach different losses in {row['step']}")
        return [row["median_us"] / 1000 for row in rows]

    contenders = keeping_the_heap(backends(2, "torch_steps.py", plain_gloo=False))
    times = by_turns("training", contenders, launches, milliseconds)
    print_times("2 ranks, a training step (ms)", list(seen), times)


def generation(launches: int) -> None:
    def rate(command: Command) -> list[float]:
        return [float(output_of(command)[-1].split()[1])]

    print_head("2 ranks, distilgpt2", "tokens a second")
    contenders = backends(2, "../examples/generate_text.py")
    for name, [tokens] in by_turns("generation", contenders, launches, rate).items():
        print_row(name, rounded(tokens))
    print()


def faults(launches: int) -> None:
    def milliseconds(command: Command) -> list[float]:
        # The launcher passes on the end of the rank that is killed.
        [line] = output_of(command, 128 + signal.SIGKILL)
        return list(json.loads(line.split("]", 1)[1]))

    jobs = {
        f"{ranks} ranks, {link}": [
            *("env", f"PLAIT_TRANSPORT={link}", PLAIT, "run", "-n", str(ranks), "--keep-going"),
            *("--", sys.executable, str(HERE / "faults.py")),
        ]
        for ranks in (4, 16)
        for link in ("shm", "tcp")
    }
    print_head(
        "the slowest rank (ms)",
        "Ctrl-C",
        "`abort()`",
        "SIGKILL",
        "then `shrink()`",
        "SIGKILL, with another rank late",
    )
    for name, figures in by_turns("faults", jobs, launches, milliseconds).items():
        print_row(name, *map(rounded, figures))
    print()


def footprint(_: int) -> None:
    print_head("4 ranks", "growth of a rank's peak memory (MiB)", "idle job (% of a core)")
    for link in ("shm", "tcp"):
        [row] = rows_of(["env", f"PLAIT_TRANSPORT={link}", *python_ranks(4, "footprint.py")])
        print_row(link, f"{row['mebibytes']:.1f}", f"{row['percent']:.2f}")
    print()


CASES: dict[str, Callable[[int], None]] = {
    "shm": shared_memory,
    "mapped": mapped,
    "tcp": tcp,
    "four": four,
    "torch": through_torch,
    "mpi": against_mpi,
    "gloo": against_gloo,
    "training": training,
    "generation": generation,
    "faults": faults,
    "footprint": footprint,
    "eager": remote.eager,
    "functions": remote.functions,
    "chain": models.chain,
    "model": models.model,
    "slow": clusters.slow_link,
    "links": clusters.links,
    "scale": clusters.scale,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev bench", description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(CASES)}; default all")
    parser.add_argument("--launches", type=int, default=5, help="of each contender (default 5)")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(CASES):
        parser.error(f"there is no case {unknown.pop()}; choose from {', '.join(CASES)}")
    if arguments.launches < 1:
        parser.error("--launches must be at least 1")
    for name in arguments.cases or CASES:
        CASES[name](arguments.launches)


if __name__ == "__main__":
    main()
