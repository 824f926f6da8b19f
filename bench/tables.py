"""The cases of compare.py that have tables. table_work.py says what is measured."""

import contextlib
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import peers
from launches import (
    BUILD,
    HERE,
    PLAIT,
    Command,
    by_turns,
    print_head,
    print_row,
    rounded,
    rows_of,
    times_of,
)

SERVERS = "a cluster file"  # In a command, it stands for that of two new servers.


def with_servers(command: Command) -> list[float]:
    if SERVERS not in command:
        return times_of(command)
    with contextlib.ExitStack() as stack:
        addresses = []
        for task in "01":
            worker = [PLAIT, "worker", "--job", "ps", "--task", task]
            server = stack.enter_context(
                subprocess.Popen(worker, stdout=subprocess.PIPE, text=True)
            )
            stack.callback(server.terminate)
            addresses.append(next(iter(server.stdout or ())).split()[-1])
        file = Path(stack.enter_context(tempfile.TemporaryDirectory()), "cluster.json")
        file.write_text(json.dumps({"ps": addresses}))
        return times_of([str(file) if word == SERVERS else word for word in command])


def trainer(
    *arguments: str, threads: int = 1, ranks: int = 1, python: str = sys.executable
) -> Command:
    settings = ["env", f"OMP_NUM_THREADS={threads}", "GLOO_SOCKET_IFNAME=lo"]
    # Or each step's tensors would be mapped anew.
    settings += ["MALLOC_MMAP_THRESHOLD_=33554432", "MALLOC_TRIM_THRESHOLD_=1073741824"]
    launcher = [PLAIT, "run", "-n", str(ranks), "--"] if ranks > 1 else []
    return [*settings, *launcher, python, str(HERE / "table_torch.py"), *arguments]


def compare(title: str, contenders: dict[str, Command], launches: int) -> None:
    times = by_turns(title, contenders, launches, with_servers)
    best = min(figures[0] for name, figures in times.items() if name.startswith("Plait"))
    print_head(title, "a step (ms)", "over Plait's best")
    for name, [time] in times.items():
        print_row(name, rounded(time / 1e3), f"{time / best:.2f}")
    print()


def steps(launches: int) -> None:
    tensorflow = [peers.python_with("tensorflow-cpu"), str(HERE / "table_tensorflow.py")]
    contenders = {
        "Plait, 1 thread": trainer("plait", SERVERS),
        "Plait, 2 threads": trainer("plait", SERVERS, threads=2),
        "one PyTorch process, 1 thread": trainer("alone"),
        "one PyTorch process, 2 threads": trainer("alone", threads=2),
        "torch RPC": trainer("rpc"),
        "TensorFlow": ["env", "TF_CPP_MIN_LOG_LEVEL=3", *tensorflow],
    }
    compare("one trainer", contenders, launches)
    contenders = {"Plait": trainer("plait", SERVERS, ranks=2)}
    # `./dev test frameworks` installs it.
    for python in BUILD.parent.glob("frameworks/bin/python"):
        contenders["TorchRec on Gloo"] = trainer("torchrec", ranks=2, python=str(python))
    compare("two synchronous trainers", contenders, launches)


def large_table(launches: int) -> None:
    command = [sys.executable, str(HERE / "table_scale.py"), str(BUILD.parent)]
    found = by_turns("a large table", {"": command}, launches, lambda it: rows_of(it)[0]["figures"])
    titles = ["memory over values and state", "the most from 5M rows on"]
    titles += ["a step at 5M rows (ms)", "at 50M (ms)", "saving (s)", "writing as much (s)"]
    titles += ["restoring (s)", "reading as much (s)"]
    print_head("50M rows of width 16", "")
    for title, figure in zip(titles, found[""], strict=True):
        print_row(title, rounded(figure))
    print()
