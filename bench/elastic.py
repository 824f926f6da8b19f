"""The cases of compare.py in which ranks die and return."""

import itertools
import json
import os
import shlex
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import peers
from collectives import python_ranks
from launches import (
    HERE,
    PLAIT,
    Command,
    by_turns,
    output_of,
    print_head,
    print_row,
    print_times,
    rounded,
)

LIGHTHOUSE = "127.0.0.1:29510"


class Step(NamedTuple):
    number: int
    rank: int
    size: int
    began: float
    applied: float
    ended: float
    descriptors: int
    threads: int
    pages: int


@dataclass
class Record:
    kills: list[float]
    processes: list[list[Step]]
    ends: list[dict[str, Any]]

    def recoveries(self) -> list[float]:
        """For each kill, the milliseconds until the slowest survivor had applied a step."""
        times = []
        for kill in self.kills:
            survivors = [it for it in self.processes if it[0].began < kill < it[-1].applied - 0.1]
            nexts = (next(s for s in it if s.applied > kill and s.size < 4) for it in survivors)
            if survivors:  # It may have come as the job ended.
                times.append(1000 * (max(step.applied for step in nexts) - kill))
        return times

    def pauses(self) -> list[float]:
        """For each admission, the longest milliseconds that a member spent between two steps."""
        longest: dict[int, float] = {}
        for steps in self.processes:
            for a, b in itertools.pairwise(steps):
                if b.size > a.size:
                    longest[b.number] = max(longest.get(b.number, 0), 1000 * (b.began - a.ended))
        return list(longest.values())

    def growth(self, of: str) -> int:
        """The most by which a process's median had risen, from its first steps to its last."""
        rises = [0]
        for steps, keeps_store in itertools.product(self.processes, (False, True)):
            held = [
                getattr(it, of) for it in steps if it.size == 4 and (it.rank == 0) == keeps_store
            ]
            if len(held) >= 40:
                rises.append(statistics.median_low(held[-20:]) - statistics.median_low(held[:20]))
        return max(rises)


def _on_torchft(rank: Command) -> None:
    """Its lighthouse looks every 10 ms, and takes a rank for dead after 100 ms and not 5 s."""
    env = {**os.environ, "PYTHONPATH": str(peers.torchft()), "OMP_NUM_THREADS": "1"}
    env |= {"TORCHFT_LIGHTHOUSE": f"http://{LIGHTHOUSE}", "GLOO_SOCKET_IFNAME": "lo"}
    serve = (
        "import time; from torchft.coordination import LighthouseServer;"
        f"it = LighthouseServer({LIGHTHOUSE!r}, 3, 5000, 10, 100);"
        "print(flush=True); time.sleep(900)"
    )
    quiet: dict[str, Any] = {"env": env, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, "-c", serve], stdout=subprocess.PIPE, **quiet) as keeper:
        try:
            assert keeper.stdout is not None
            keeper.stdout.readline()
            again = f"for life in $(seq 20); do {shlex.join(rank)} && break; done"
            subprocess.run(
                [PLAIT, "run", "-n", "4", "--", "sh", "-c", again], check=True, timeout=600, **quiet
            )
        finally:
            keeper.kill()


def train(system: str, kills: int, fewest: int = 4, steps_as_for: int = 0) -> Record:
    import torch
    from sklearn.datasets import load_digits

    from elastic_rank import steps_for

    digits = load_digits()
    order = torch.randperm(len(digits.data), generator=torch.Generator().manual_seed(0))
    data = torch.tensor(digits.data).float()[order] / 16, torch.tensor(digits.target)[order]
    with tempfile.TemporaryDirectory() as name:
        torch.save(data, (folder := Path(name)) / "digits")
        rank = [sys.executable, str(HERE / "elastic_rank.py"), system, name, str(kills)]
        rank += [str(fewest), str(steps_for(steps_as_for or kills))]
        if system == "torchft":
            _on_torchft(rank)
        else:
            flags = ["--respawn", "--respawn-delay", "0", "--max-respawns", str(kills + 1)]
            output_of([PLAIT, "run", "-n", "4", *flags, "--", *rank], seconds=240 + 10 * kills)
        logs = [file.read_text().splitlines() for file in folder.glob("steps*")]
        return Record(
            sorted(float(file.read_text()) for file in folder.glob("kill*")),
            [[Step(*json.loads(line)) for line in log] for log in logs if log],
            [json.loads(file.read_text()) for file in folder.glob("end*")],
        )


def rejoining(launches: int) -> None:
    def measure(system: Command) -> list[float]:
        record = train(system[0], 4)
        return [statistics.median(record.recoveries()), statistics.median(record.pauses())]

    times = by_turns(
        "rejoining", {"Plait": ["plait"], "torchft on Gloo": ["torchft"]}, launches, measure
    )
    print_times(
        "4 ranks (ms)", ["from a kill to the next step", "the pause to admit a rank"], times
    )


def idle_growing(launches: int) -> None:
    jobs = {
        f"{ranks} ranks, {link}": [
            "env",
            f"PLAIT_TRANSPORT={link}",
            "PLAIT_IFNAME=lo",
            *python_ranks(ranks, "grow_rank.py"),
        ]
        for ranks in (2, 4)
        for link in ("shm", "tcp")
    }
    print_head("with nobody waiting (µs)", "`grow()`", "an all-reduce of 8 B")
    for name, figures in by_turns("growing", jobs, launches).items():
        print_row(name, *map(rounded, figures))
    print()


def many_kills(_: int) -> None:
    print_head(
        "the digits on 4 ranks", "kills", "accuracy", "ranks at the end", "different states",
        "descriptors gained", "threads gained", "MiB gained",
    )  # fmt: skip
    for name, kills in (("undisturbed", 0), ("disturbed", 200)):
        record = train("plait", kills, 3, 200)
        states = {end["state"] for end in record.ends}
        figures = [
            len(record.kills),
            f"{record.ends[0]['accuracy']:.1f}%",
            len(record.ends),
            len(states),
        ]
        figures += [record.growth("descriptors"), record.growth("threads")]
        figures += [f"{record.growth('pages') * os.sysconf('SC_PAGESIZE') / 2**20:.1f}"]
        print_row(name, *map(str, figures))
    print()
