"""Workers for tests: started by hand, watched, and made to wait."""

import functools
import gc
import json
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import plait
from jobs import PATIENCE, PLAIT, ROOT, run, wait_until

W0, W1, PS = "/job:worker/task:0", "/job:worker/task:1", "/job:ps/task:0"
COUNTS = ["live_tensors", "live_bytes", "live_steps", "live_functions", "queue_depth"]
PACKAGE = Path(plait._core.__file__).parent

_built = tempfile.TemporaryDirectory()


@functools.cache
def plugin(source="tests/python/testing_ops.cc"):
    """Compiles it against the installed package, as examples/plugin.cc says."""
    library = Path(_built.name, Path(source).stem + ".so")
    flags = ["-std=c++20", "-shared", "-fPIC", f"-I{PACKAGE}/include", f"-L{PACKAGE}/lib"]
    outcome = run("c++", ROOT / source, *flags, "-lplait_core", "-o", library)
    assert outcome.code == 0, outcome.err
    return library


def on(device, value, dtype=None):
    with plait.device(device):
        return plait.tensor(value, dtype)


def variable_on(device, value, dtype=None):
    with plait.device(device):
        return plait.Variable(value, dtype)


def leftovers(cluster):
    stats = cluster.stats().items()
    return {(task, n): row[n] for task, row in stats for n in COUNTS if row.get(n)}


def becomes_empty(cluster, but=None):
    """What was given up ends a moment after the client has stopped waiting for it."""
    gc.collect()
    try:
        wait_until(lambda: all(count == but for _, count in leftovers(cluster)))
    except AssertionError:
        raise AssertionError(f"the workers still hold {leftovers(cluster)}") from None


class Latch:
    """Holds an op back until it is opened: asynchronously, or on its device's thread."""

    def __init__(self, path):
        self.path = path

    def gate(self, x):
        return plait.ops.run("gate", x, path=str(self.path))

    def hold(self, x):
        return plait.ops.run("hold", x, path=str(self.path))

    def reached(self):
        wait_until(Path(f"{self.path}.begun").exists)

    def open(self):
        self.path.touch()


class Fleet:
    """`plait worker` processes, with a cluster file."""

    def __init__(self, folder, stack, workers=2):
        self.stack = stack
        self.addresses = []
        for _ in range(workers):
            # Bound but not listening: it keeps others off the port, and lets the worker take it.
            reserved = stack.enter_context(socket.socket())
            reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            reserved.bind(("127.0.0.1", 0))
            self.addresses.append(f"127.0.0.1:{reserved.getsockname()[1]}")
        self.file = folder / "cluster.json"
        self.file.write_text(json.dumps({"worker": self.addresses}))
        self.processes = {}

    def start(self, task, *flags, env=None):
        command = [PLAIT, "worker", "--cluster", self.file, "--task", str(task), *flags]
        process = started(self.stack, *command, "--plugin", plugin(), env=env)
        assert f"listens at {self.addresses[task]}" in process.stdout.readline()
        self.processes[task] = process
        return process

    def start_all(self, *flags, env=None):
        for task in range(len(self.addresses)):
            self.start(task, *flags, env=env)

    def kill(self, task):
        self.processes[task].kill()
        self.processes[task].wait(PATIENCE)


def started(stack, *command, env=None):
    """A process whose output can be read, and which is killed in the end."""
    variables = {**os.environ, **(env or {})}
    process = subprocess.Popen(map(str, command), stdout=subprocess.PIPE, text=True, env=variables)
    stack.enter_context(process)
    stack.callback(process.kill)
    return process


def program(stack, code, *arguments):
    return started(stack, sys.executable, "-u", "-c", code, *arguments)
