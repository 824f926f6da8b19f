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

# For Ray, which listens on every interface, and looks around for a cloud.
WITHOUT_NETWORK = [
    "unshare",
    "-n",
    "--map-root-user",
    "sh",
    "-c",
    'ip link set lo up && "$@"',
    "sh",
]


def contender(name: str, group: str, *settings: str, python: str = sys.executable) -> Command:
    if package := {"tensorflow": "tensorflow-cpu", "ray": "ray"}.get(name):
        python = peers.python_with(package)
    quiet = ["env", "TF_CPP_MIN_LOG_LEVEL=3", "OMP_NUM_THREADS=1", *settings]
    return [
        *(WITHOUT_NETWORK if name == "ray" else []),
        *quiet,
        python,
        str(HERE / "remote_work.py"),
        name,
        group,
    ]


def torch_rpc(group: str) -> dict[str, Command]:
    contenders = {"torch RPC": contender("torch", group)}
    # `./dev test conda` installs this release, whose TorchScript makes small calls quicker.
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


TCP = "PLAIT_TRANSPORT=tcp"


def compare(title: str, contenders: dict[str, Command], launches: int) -> None:
    """Plait's links take shared memory, and then TCP. The peers keep their own choice."""
    names, times = timed(title, contenders, launches)
    print_head(f"{title} (µs)", *names)
    for name, figures in times.items():
        print_row(name, *map(rounded, figures))
    own = {"": times.pop("Plait"), " over TCP": times.pop("Plait, TCP")}
    for how, figures in own.items():
        ratios = ratios_of({"Plait": figures, **times})
        print_row(f"**ratio{how}**", *(f"**{ratio:.1f}**" for ratio in ratios))
        chart.note(title + how, "torch RPC, TensorFlow, Ray", ratios)
    print()


def eager(launches: int) -> None:
    contenders = {
        "Plait": contender("plait", "eager"),
        "Plait, TCP": contender("plait", "eager", TCP),
        **torch_rpc("eager"),
        "TensorFlow": contender("tensorflow", "eager"),
        "Ray": contender("ray", "eager"),
    }
    compare("remote ops", contenders, launches)
    subprocess.run(["cmake", "--build", BUILD, "-t", "remote_chain"], check=True, stdout=sys.stderr)
    alone("from C++", [str(BUILD / "tests" / "remote_chain")], launches)


def functions(launches: int) -> None:
    contenders = {
        "Plait": contender("plait", "functions"),
        "Plait, TCP": contender("plait", "functions", TCP),
        "TensorFlow": contender("tensorflow", "functions"),
    }
    compare("functions", contenders, launches)
    alone("fused and not", contender("plait", "fusion"), launches)
    alone("a first call", contender("plait", "instantiation"), launches)


def matmul(launches: int) -> None:
    contenders = {"Plait": contender("plait", "matmul"), "NumPy": contender("numpy", "matmul")}
    print_times("`matmul`, 1024 x 1024, one thread (µs)", *timed("matmul", contenders, launches))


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
