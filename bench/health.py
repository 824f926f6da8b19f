"""The cases of compare.py that time no single call: how soon a fault shows, and what a job uses."""

import json
import signal
import sys

from collectives import backends, python_ranks
from launches import (
    HERE,
    PLAIT,
    Command,
    by_turns,
    output_of,
    print_head,
    print_row,
    rounded,
    rows_of,
)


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


def growth(launches: int) -> None:
    from growth import COUNTS, KINDS  # A packed benchmark lacks what this imports.

    jobs = {
        link: ["env", f"PLAIT_TRANSPORT={link}", *python_ranks(2, "growth.py")]
        for link in ("shm", "tcp")
    }
    seconds = by_turns("growth", jobs, launches, lambda job: list(rows_of(job)[0]["seconds"]))
    print_head("CPU time (ms)", *(f"{count:,}, {link}" for link in jobs for count in COUNTS))
    for row, kind in enumerate(KINDS):
        own = slice(row * len(COUNTS), (row + 1) * len(COUNTS))
        print_row(kind, *(rounded(1000 * time) for link in jobs for time in seconds[link][own]))
    print()


def groups(launches: int) -> None:
    contenders = backends(4, "groups.py", plain_gloo=False)
    contenders = {
        "Plait": contenders["Plait"],
        "Plait, TCP": ["env", "PLAIT_TRANSPORT=tcp", *contenders["Plait"]],
    } | contenders
    figures = by_turns("groups", contenders, launches, lambda job: rows_of(job)[0]["figures"])
    print_head(
        "4 ranks, for each group",
        "descriptors",
        "threads",
        "KiB",
        "making it, and a call (µs)",
        "8 B beside a large call (µs)",
        "that call (µs)",
    )
    for name, row in figures.items():
        print_row(name, *map(rounded, row))
    print()


def start_up(launches: int) -> None:
    contenders = backends(2, "start_up.py")
    figures = by_turns("start-up", contenders, launches, lambda job: rows_of(job)[0]["figures"])
    print_head("2 ranks", "joining, and the first call (ms)")
    for name, row in figures.items():
        print_row(name, *map(rounded, row))
    print()
