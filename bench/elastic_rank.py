"""One rank that trains on the digits while ranks kill themselves, on Plait or on torchft.

Its arguments are the system, a folder, the count of kills, the fewest ranks among which one may
die, and the count of steps. It writes a line after each step, and a summary at the end.
"""

import copy
import hashlib
import itertools
import json
import os
import random
import signal
import sys
import threading
import time
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

RANKS, BATCH, TRAINING_IMAGES, STEPS_A_KILL = 4, 96, 1472, 20
SLOT = int(os.environ.get("RANK", 0))

# Gives the step, this rank and the size, the model to call, and what applies the step.
Loop = Iterator[tuple[int, int, int, Any, Any]]


def steps_for(kills: int) -> int:
    return STEPS_A_KILL * (kills + 3)


class Reaper:
    """Each kill is drawn from its number. The last slot is spared at first, to show any leak."""

    def __init__(self, folder: Path, kills: int, fewest: int) -> None:
        self._folder, self._kills, self._fewest = folder, kills, fewest
        self._next = 0
        self._armed = False

    def visit(self, step: int, size: int) -> None:
        while (self._folder / f"kill{self._next}").exists():
            self._next += 1
        draw = random.Random(self._next)
        slots = RANKS - 1 if self._next < self._kills // 2 else RANKS
        victim = 0 if self._next == 0 else draw.randrange(slots)
        early = STEPS_A_KILL - 2 if draw.random() < 0.2 else 0  # While the last one is away.
        due = self._next < self._kills and step >= STEPS_A_KILL * (self._next + 1) - early
        if due and victim == SLOT and size >= self._fewest and not self._armed:
            self._armed = True
            threading.Timer(draw.uniform(0, 0.01), self._die).start()

    def _die(self) -> None:
        (self._folder / f"kill{self._next}").write_text(str(time.monotonic()))
        os.kill(os.getpid(), signal.SIGKILL)


def on_plait(network: nn.Module, optimizer: torch.optim.Optimizer, steps: int) -> Loop:
    import plait.torch

    def apply() -> bool:
        applied = optimizer.param_groups[0]["params"][0]._version
        optimizer.step()
        return bool(optimizer.param_groups[0]["params"][0]._version > applied)

    dist.init_process_group("plait")
    model = plait.torch.Elastic(network)
    for step in model.steps(steps, optimizer):
        optimizer.zero_grad()
        yield step, dist.get_rank(), dist.get_world_size(), model, apply


def on_torchft(network: nn.Module, optimizer: torch.optim.Optimizer, steps: int) -> Loop:
    import torchft

    def load(states: Any) -> None:
        network.load_state_dict(states[0])
        optimizer.load_state_dict(states[1])

    def apply() -> bool:
        step = manager.current_step()
        guarded.step()
        return bool(manager.current_step() > step)

    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    manager = torchft.Manager(
        torchft.ProcessGroupGloo(timedelta(seconds=0.5)),
        load,
        lambda: copy.deepcopy((network.state_dict(), optimizer.state_dict())),
        min_replica_size=RANKS - 1,
        use_async_quorum=False,
        rank=0,
        world_size=1,
        store_addr="127.0.0.1",
        store_port=store.port,
        hostname="127.0.0.1",
        replica_id=f"replica{SLOT}",
        heartbeat_interval=timedelta(milliseconds=20),
    )
    model = torchft.DistributedDataParallel(manager, network)
    guarded = torchft.Optimizer(manager, optimizer)
    while manager.current_step() < steps:
        guarded.zero_grad()
        place = manager.participating_rank() or 0, manager.num_participants()
        yield manager.current_step(), *place, model, apply
    manager.shutdown(wait=False)


def main(system: str, folder: Path, kills: int, fewest: int, steps: int) -> None:
    images, labels = torch.load(folder / "digits")
    torch.manual_seed(len(list(folder.glob("kill*"))))  # A newcomer has only what it is given.
    network = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
    optimizer = torch.optim.SGD(network.parameters(), lr=0.05, momentum=0.9)
    reaper = Reaper(folder, kills, fewest)
    loop = {"plait": on_plait, "torchft": on_torchft}[system](network, optimizer, steps)
    with (folder / f"steps{os.getpid()}").open("w", buffering=1) as log:
        for step, rank, size, model, apply in loop:
            began = time.monotonic()
            reaper.visit(step, size)
            draw = torch.Generator().manual_seed(step)
            share = torch.randint(TRAINING_IMAGES, (BATCH,), generator=draw).chunk(size)[rank]
            nn.functional.cross_entropy(model(images[share]), labels[share]).backward()
            if not apply():
                continue
            ended = time.monotonic()
            held = [len(os.listdir(f"/proc/self/{kind}")) for kind in ("fd", "task")]
            pages = int(Path("/proc/self/statm").read_text().split()[1])
            if size < RANKS:
                time.sleep(0.5)  # Or the job would be over before the rank is back.
            print(
                json.dumps([step, rank, size, began, ended, time.monotonic(), *held, pages]),
                file=log,
            )

    guesses = network(images[TRAINING_IMAGES:]).argmax(dim=1)
    moments = (it["momentum_buffer"] for it in optimizer.state.values())
    state = torch.cat(
        [it.detach().flatten() for it in itertools.chain(network.parameters(), moments)]
    )
    summary = {
        "accuracy": 100 * float((guesses == labels[TRAINING_IMAGES:]).float().mean()),
        "state": hashlib.sha256(state.numpy().tobytes()).hexdigest(),
    }
    (folder / f"end{SLOT}").write_text(json.dumps(summary))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), *map(int, sys.argv[3:]))
