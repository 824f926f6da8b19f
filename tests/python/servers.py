"""Parameter servers for tests, and a model of what their tables must hold."""

import contextlib
import json
import os
import signal
import threading

import numpy as np

import plait
from jobs import PATIENCE, PLAIT
from workers import Fleet, started

PS0, PS1 = "/job:ps/task:0", "/job:ps/task:1"


class Servers:
    """`plait worker` processes of the job "ps", which any number of clients can join."""

    def __init__(self, folder, stack, count=2, flags=()):
        self.stack, self.folder, self.flags = stack, folder / "data", flags
        fleet = Fleet(folder, stack, count)
        self.file = fleet.file
        self.file.write_text(json.dumps({"ps": fleet.addresses}))
        self.processes, self._lives = {}, {}
        stack.callback(lambda: [life.close() for life in self._lives.values()])
        for task in range(count):
            self.start(task)

    def start(self, task, folder=None, prefix=()):
        command = [*prefix, PLAIT, "worker", "--cluster", self.file, "--job", "ps", "--task", task]
        life = self._lives[task] = contextlib.ExitStack()
        self.processes[task] = started(
            life, *command, "--data-dir", folder or self.folder, *self.flags
        )
        assert "listens at" in self.processes[task].stdout.readline()

    def restart(self, task, **how):
        self._lives[task].close()
        self.start(task, **how)

    def kill(self, task):
        os.kill(self.processes[task].pid, signal.SIGKILL)

    def connect(self, **options):
        return self.stack.enter_context(plait.connect(self.file, **options))


def rows_of(table, ids):
    return table.lookup(np.asarray(ids), read_only=True).numpy()


def ones(count, width=4):
    return np.ones((count, width), "float32")


def in_threads(*works):
    """Gives each one's result, or its error."""
    outcomes = [None] * len(works)

    def attempt(number):
        try:
            outcomes[number] = works[number]()
        except Exception as error:
            outcomes[number] = error

    threads = [threading.Thread(target=attempt, args=(n,)) for n in range(len(works))]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(PATIENCE)
        assert not thread.is_alive()
    return outcomes


class Model:
    """A table with SGD, in the plainest terms. `initial` gives the new rows of some ids."""

    def __init__(self, initial, lr, admit_after=1, forget_after=None):
        self.initial, self.lr, self.admit_after = initial, np.float32(lr), admit_after
        self.lifetime, self.step = forget_after or np.inf, 0
        self.rows, self.seen, self.used = {}, {}, {}

    def read(self, ids):
        return np.array(
            [self.rows.get(id, row) for id, row in zip(ids, self.initial(ids), strict=True)]
        )

    def lookup(self, ids):
        for id, row in zip(ids, self.initial(ids), strict=True):
            self.seen[id], self.used[id] = self.seen.get(id, 0) + 1, self.step
            if self.seen[id] >= self.admit_after:
                self.rows.setdefault(id, row)
        return self.read(ids)

    def update(self, ids, gradients):
        if self.admit_after == 1:
            self.lookup(ids)
        self.step += 1
        for id in self.rows.keys() & set(ids):
            self.rows[id] = self.rows[id] - self.lr * gradients[np.equal(ids, id)].sum(0)
            self.used[id] = self.step
        for id in [id for id, step in self.used.items() if self.step - step >= self.lifetime]:
            for of_id in (self.rows, self.seen, self.used):
                of_id.pop(id, None)
