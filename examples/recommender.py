"""Trains a click model whose 200 embedding tables are sharded over two parameter servers.

The clicks are synthetic, and seeded: a hidden model of the same form makes them. Two workers each
take half of a batch. A step moves some 1,200 small tensors, which is what fusion is for.

    python recommender.py [STEPS]
"""

import sys
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

import plait
from plait import ops

TABLES, ROWS, WIDTH, BATCH, RATE = 200, 20, 4, 64, 0.5
WORKERS = ["/job:worker/task:0", "/job:worker/task:1"]


def clicks(steps: int) -> Iterator[tuple[Any, Any]]:
    """For each step: a row of every table for each example, and whether it was clicked."""
    random = np.random.default_rng(0)
    appeal = random.normal(size=(TABLES, ROWS)) * (np.arange(TABLES)[:, None] % 20 == 0)
    for _ in range(steps):
        rows = random.integers(ROWS, size=(len(WORKERS), TABLES, BATCH), dtype="int32")
        logits = appeal[np.arange(TABLES)[:, None], rows].sum(axis=1)
        yield rows, (random.logistic(size=logits.shape) < logits).astype("float32")


def train(steps: int, sharded: bool, fuse: bool = True) -> tuple[list[float], float, int]:
    """The loss of each step, the steps a second, and the messages between workers in one."""
    random = np.random.default_rng(1)
    tables = []
    for number in range(TABLES):
        with plait.device(f"/job:ps/task:{number % 2}" if sharded else ""):
            tables.append(plait.Variable(random.normal(0, 0.01, (ROWS, WIDTH)), "float32"))
    with plait.device("/job:ps/task:0" if sharded else ""):
        head = plait.Variable(np.full(TABLES * WIDTH, 0.5), "float32")

    @plait.function(fuse=fuse)
    def step(rows: Any, clicked: Any) -> Any:
        losses, updates, head_steps = [], [], []
        for half, worker in enumerate(WORKERS):
            with plait.device(worker if sharded else ""):
                mine = rows[half]
                picks = [mine[number] for number in range(TABLES)]
                looked_up = [table[pick] for table, pick in zip(tables, picks, strict=True)]
                features = ops.concat(looked_up, axis=1)
                weights = ops.identity(head)
                chance = ops.sigmoid(features @ weights)
                truth = clicked[half]
                losses.append(-ops.log(ops.where(truth > 0, chance, 1 - chance)).mean())
                downhill = (truth - chance) * (RATE / BATCH)
                head_steps.append(downhill @ features)
                moves = downhill[:, None] * weights
                updates += [
                    (table, pick, moves[:, n * WIDTH : (n + 1) * WIDTH])
                    for n, (table, pick) in enumerate(zip(tables, picks, strict=True))
                ]
        for table, pick, move in updates:
            table.scatter_add(pick, move)
        head.assign_add(head_steps[0] + head_steps[1])
        return (losses[0] + losses[1]) / 2

    first, *rest = clicks(steps)
    loss, stats = step.profile(*first)
    began = time.perf_counter()
    pending = [step(*batch) for batch in rest]  # None of these waits for the one before.
    losses = [float(it) for it in [loss, *pending]]
    return losses, len(rest) / (time.perf_counter() - began), stats.messages


def main() -> None:
    steps = int(sys.argv[1]) if len(sys.argv) > 1 else 300
    with plait.in_process():
        runs = {"one process": train(steps, sharded=False)}
    with plait.local_cluster(worker=2, ps=2):
        runs["sharded, fused"] = train(steps, sharded=True)
        runs["sharded, unfused"] = train(steps, sharded=True, fuse=False)
    for name, (losses, speed, messages) in runs.items():
        print(
            f"{name:17} loss {np.mean(losses[:10]):.4f} -> {np.mean(losses[-10:]):.4f},",
            f"{speed:.0f} steps a second, {messages} messages a step",
        )
    same = all(losses == runs["one process"][0] for losses, _, _ in runs.values())
    print("every step's loss is the same in all three" if same else "THE LOSSES DIFFER")


if __name__ == "__main__":
    main()
