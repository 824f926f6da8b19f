"""The cases of compare.py that stand for real clusters."""

import shlex
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import peers
from certificates import Authority
from hosts import Hosts, hosts
from launches import (
    BUILD,
    HERE,
    PLAIT,
    Command,
    by_turns,
    name_size,
    print_head,
    print_row,
    print_times,
    rounded,
    rows_of,
)
from remote import contender, timed

SIZES = [8, 4 << 10, 64 << 10, 1 << 20, 16 << 20, 64 << 20]
BITS_A_SECOND = 1e9
SECONDS = "0.5"
COMPRESSIONS = ("bfloat16", "int8")


def _bench(*flags: str) -> Command:
    sizes = ",".join(map(str, SIZES))
    return [PLAIT, "bench", "all_reduce", "--sizes", sizes, "--seconds", SECONDS, "--json", *flags]


def _four_ranks(two: Hosts, command: Command) -> Command:
    job = [
        "WORLD_SIZE=4",
        f"MASTER_ADDR={two.addresses[0]}",
        "MASTER_PORT=29500",
        "OMP_NUM_THREADS=1",
    ]
    ranks = [[*two.enter(n // 2), "env", f"RANK={n}", *job, *command] for n in range(4)]
    return ["sh", "-c", " & ".join(map(shlex.join, ranks[::-1])) + " && wait"]


def slow_link(launches: int) -> None:
    mpi = peers.install("openmpi")
    with hosts() as two:
        two.limit(f"{BITS_A_SECOND:.0f}bit")
        mpirun = [
            *two.enter(0),
            mpi.launcher,
            "--allow-run-as-root",
            "-n",
            "4",
            "--bind-to",
            "none",
        ]
        mpirun += ["--host", ",".join(f"{address}:2" for address in two.addresses)]
        settings = {"plm_rsh_agent": two.remote_shell(), "pml": "ob1", "mpi_yield_when_idle": "1"}
        mpirun += [word for setting in settings.items() for word in ("--mca", *setting)]
        program = [mpi.program, "all_reduce", SECONDS, "0", *map(str, SIZES)]
        gloo = ["env", "GLOO_SOCKET_IFNAME=eth0", "TORCH_FR_BUFFER_SIZE=0", "chrt", "--batch", "0"]
        gloo += [sys.executable, str(HERE / "torch_rank.py"), "gloo", "all_reduce", SECONDS]
        contenders = {
            "Plait": _four_ranks(two, _bench()),
            **{
                f"Plait, {kind}": _four_ranks(two, _bench("--compress", kind))
                for kind in COMPRESSIONS
            },
            "Gloo": _four_ranks(two, [*gloo, *map(str, SIZES)]),
            mpi.title: [*mpirun, *program],
            # Its own hierarchical algorithms.
            "Open MPI with HAN": [*mpirun, "--mca", "coll_han_priority", "100", *program],
        }
        times = by_turns("a slow link", contenders, launches)
    columns = list(map(name_size, SIZES))
    compressed = {kind: times.pop(f"Plait, {kind}") for kind in COMPRESSIONS}
    print_times("two hosts of two ranks, 1 Gbit/s (µs)", columns, times)
    print_head("Plait", *columns)
    own = times["Plait"]
    print_row(
        "Gloo's time over its own",
        *(f"{a / b:.2f}" for a, b in zip(times["Gloo"], own, strict=True)),
    )
    shares = (8e6 * size / time / BITS_A_SECOND for size, time in zip(SIZES, own, strict=True))
    print_row("share of the link's rate", *(f"{share:.0%}" for share in shares))
    print()
    best = list(map(min, times[mpi.title], times["Open MPI with HAN"]))
    print_head("compressed (µs)", *columns)
    for kind, figures in compressed.items():
        print_row(kind, *map(rounded, figures))
        ratios = (f"**{a / b:.2f}**" for a, b in zip(best, figures, strict=True))
        print_row("**the better MPI's time over that**", *ratios)
    print()


def compressed_losses(two: Hosts, steps: int, *models: str) -> list[dict[str, Any]]:
    rank = [sys.executable, str(HERE / "compressed_rank.py"), str(steps), *models]
    return rows_of(_four_ranks(two, rank))


def compressed_training(_: int) -> None:
    print_head("the final loss, on two hosts of two ranks", "uncompressed", *COMPRESSIONS)
    with hosts() as two:
        for row in compressed_losses(two, 1000, "digits", "language"):
            others = (f"{row[it]:.5g} ({row[it] / row['none'] - 1:+.2%})" for it in COMPRESSIONS)
            print_row(row["model"], f"{row['none']:.5g}", *others)
    print()


def _print_costs(title: str, columns: list[str], times: dict[str, list[float]]) -> None:
    print_head(title, *columns)
    for name, figures in times.items():
        pairs = zip(figures, times["TCP"], strict=True)
        print_row(
            name, *(rounded(a) + ("" if name == "TCP" else f" ({a / b:.1f}x)") for a, b in pairs)
        )
    print()


def links(launches: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        tls = [
            f"{name}={file}" for name, file in Authority(Path(folder), "ca").settings("own").items()
        ]
        tcp = "PLAIT_TRANSPORT=tcp"
        kinds = {"TCP": [tcp], "TLS": [tcp, *tls], "UCX over TCP": ["PLAIT_TRANSPORT=ucx"]}
        ranks = {name: ["env", *settings, *_bench("-n", "2")] for name, settings in kinds.items()}
        times = by_turns("kinds of link", ranks, launches)
        _print_costs("all-reduce, 2 ranks (µs)", list(map(name_size, SIZES)), times)
        workers = {name: contender("plait", "eager", *settings) for name, settings in kinds.items()}
        _print_costs("remote ops (µs)", *timed("kinds of link", workers, launches))


def scale(_: int) -> None:
    subprocess.run(["cmake", "--build", BUILD, "-t", "sim_scale"], check=True, stdout=sys.stderr)
    subprocess.run([BUILD / "tests" / "sim_scale"], check=True)
