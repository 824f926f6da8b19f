"""The cases of compare.py that have workers. remote_work.py says what is measured."""

import subprocess
import sys

import chart
import peers
from collectives import native
from launches import (
    BUILD,
    HERE,
    Command,
    by_turns,
    name_size,
    print_head,
    print_row,
    print_times,
    ratios_of,
    rounded,
    rows_of,
)


def contender(name: str, group: str, *settings: str, python: str = sys.executable) -> Command:
    python = peers.tensorflow_python() if name == "tensorflow" else python
    quiet = ["env", "TF_CPP_MIN_LOG_LEVEL=3", "OMP_NUM_THREADS=1", *settings]
    return [*quiet, python, str(HERE / "remote_work.py"), name, group]


def torch_rpc(group: str) -> dict[str, Command]:
    contenders = {"torch RPC": contender("torch", group)}
    # `./dev test` installs this release, whose TorchScript makes small calls quicker.
    for oldest in BUILD.parent.glob("torch-*/bin/python"):
        title = f"torch RPC, {oldest.parts[-3].removeprefix('torch-')} with TorchScript"
        contenders[title] = contender("torch", group, python=str(oldest))
    return contenders


def timed(
    title: str, contenders: dict[str, Command], launches: int
) -> tuple[list[str], dict[str, list[float]]]:
    """The names of the pieces of work, and each contender's times."""
    names: list[str] = []

    def times(command: Command) -> list[float]:
        rows = rows_of(command)
        names[:] = [row["work"] for row in rows]
        return [row["median_us"] for row in rows]

    return names, by_turns(title, contenders, launches, times)


def alone(title: str, command: Command, launches: int) -> None:
    names, times = timed(title, {"Plait": command}, launches)
    print_head(f"{title} (µs)", *names)
    print_row("Plait", *map(rounded, times["Plait"]))
    print()


def eager(launches: int) -> None:
    tcp = "PLAIT_TRANSPORT=tcp"
    contenders = {
        "Plait": contender("plait", "eager"),
        "Plait, TCP": contender("plait", "eager", tcp),
        **torch_rpc("eager"),
        "TensorFlow": contender("tensorflow", "eager"),
    }
    names, times = timed("remote ops", contenders, launches)
    forced = times.pop("Plait, TCP")
    print_times("remote ops (µs)", names, times)
    chart.note("remote ops and transfers", "torch RPC, TensorFlow", ratios_of(times))
    print_times("the same with Plait on TCP (µs)", names, {**times, "Plait": forced})
    subprocess.run(["cmake", "--build", BUILD, "-t", "remote_chain"], check=True, stdout=sys.stderr)
    alone("from C++", [str(BUILD / "tests" / "remote_chain")], launches)


def functions(launches: int) -> None:
    contenders = {
        "Plait": contender("plait", "functions"),
        "TensorFlow": contender("tensorflow", "functions"),
    }
    names, times = timed("functions", contenders, launches)
    print_times("functions (µs)", names, times)
    chart.note("partitioned functions", "torch RPC, TensorFlow", ratios_of(times))
    alone("fused and not", contender("plait", "fusion"), launches)
    alone("a first call", contender("plait", "instantiation"), launches)


def devices(launches: int) -> None:
    sizes = [8, 64 << 10, 1 << 20, 16 << 20, 128 << 20]
    print_head("all-reduce: µs (over a group's time)", *map(name_size, sizes))
    for workers in (2, 4):
        script = [sys.executable, str(HERE / "device_collectives.py"), str(workers)]
        contenders = {"devices": [*script, *map(str, sizes)], **native(workers, sizes)}
        own, group = by_turns(f"{workers} workers", contenders, launches).values()
        cells = [f"{rounded(a)} ({a / b:.1f})" for a, b in zip(own, group, strict=True)]
        print_row(f"{workers} workers", *cells)
    print()
