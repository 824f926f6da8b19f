"""Runs a test's body in real processes, each started by hand so that each can be watched."""

import contextlib
import inspect
import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import textwrap
import time
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
PLAIT = str(Path(sys.executable).with_name("plait"))
PATIENCE = 240  # Seconds: only ever to tell a hang.


@dataclass
class Outcome:
    code: int
    out: str
    err: str


def run(*command, env=None, **options):
    result = subprocess.run(
        [str(word) for word in command],
        capture_output=True,
        text=True,
        timeout=PATIENCE,
        env={**os.environ, **(env or {})},
        check=False,
        **options,
    )
    return Outcome(result.returncode, result.stdout, result.stderr)


def script_for(function, *arguments):
    """A program that runs `function`, with the imports of its module.

    Collecting garbage among what those make would take a third of the time of a short run.
    """
    module = inspect.getmodule(function)
    return (
        f"import gc, json, sys; sys.path.insert(0, {str(Path(__file__).parent)!r}); gc.disable()\n"
        f"from {module.__name__} import *; gc.freeze(); gc.enable()\n"
        f"{textwrap.dedent(inspect.getsource(function))}\n"
        f"{function.__name__}(*json.loads({json.dumps(arguments)!r}))\n"
    )


def launch(ranks, function, *arguments, env=None, prefix=lambda rank: [], wait_for=None):
    """Returns the outcome of each rank in `wait_for`, by default all. The rest are then killed."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        script = folder / "rank.py"
        script.write_text(script_for(function, *arguments))
        reserved = stack.enter_context(socket.socket())
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        processes = []
        for rank in range(ranks):
            variables = {
                **os.environ,
                "RANK": str(rank),
                "WORLD_SIZE": str(ranks),
                "MASTER_ADDR": "127.0.0.1",
                "MASTER_PORT": str(reserved.getsockname()[1]),
                "OMP_NUM_THREADS": "1",
                **(env or {}),
            }
            with open(folder / f"{rank}.out", "w") as out, open(folder / f"{rank}.err", "w") as err:
                command = [*prefix(rank), sys.executable, str(script)]
                process = subprocess.Popen(
                    command, env=variables, stdout=out, stderr=err, cwd=folder
                )
            stack.callback(process.wait)
            stack.callback(process.kill)
            processes.append(process)

        def outcome(rank):
            try:
                code = processes[rank].wait(PATIENCE)
            except subprocess.TimeoutExpired:
                logs = "".join(file.read_text() for file in sorted(folder.glob("*.err")))
                raise AssertionError(f"rank {rank} hangs\n{logs}") from None
            return Outcome(code, *((folder / f"{rank}.{s}").read_text() for s in ("out", "err")))

        return [outcome(rank) for rank in (range(ranks) if wait_for is None else wait_for)]


def succeed(ranks, function, *arguments, **options):
    outcomes = launch(ranks, function, *arguments, **options)
    failures = [f"code {o.code}:\n{o.out}{o.err}" for o in outcomes if o.code != 0]
    assert not failures, "\n".join(failures)
    return outcomes


def wait_until(condition):
    """For an event in another process."""
    give_up = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < give_up, "the event never came"
        time.sleep(0.01)
    return result


def logged(rank, pattern):
    """Inside a job: waits until a rank's standard error has a match, and returns that."""
    return wait_until(lambda: re.search(pattern, Path(f"{rank}.err").read_text()))


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def resources():
    """This process's count of descriptors, and whether it maps the memory of a link."""
    return len(os.listdir("/proc/self/fd")), "plait-links" in Path("/proc/self/maps").read_text()


def open_sockets():
    """This process's, each like "socket:[1234]"."""
    names = set()
    for fd in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):  # It has just been closed.
            names.add(os.readlink(fd))
    return {name for name in names if name.startswith("socket:")}


def listening_addresses():
    sockets = open_sockets()
    tables = [Path("/proc/net", name) for name in ("tcp", "tcp6")]
    rows = [line.split() for t in tables if t.exists() for line in t.read_text().splitlines()[1:]]
    return [row[1] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in sockets]
