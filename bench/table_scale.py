"""One launch of the case "large_table": its memory, its step, and its checkpoint.

The table has width 16 and Adagrad, on two servers. Its files go into the folder that is given.
"""

import json
import os
import re
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import plait

WIDTH, SIZES, STEP_IDS, BLOCK = 16, (5_000_000, 50_000_000), 26 * 2048, 1 << 20
ROW_BYTES = 2 * 4 * WIDTH


def seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def peak_bytes(cluster: plait.Cluster) -> int:
    texts = [Path(f"/proc/{it['pid']}/status").read_text() for it in cluster.stats().values()]
    return sum(int(re.findall(r"VmHWM:\s*(\d+)", text)[0]) << 10 for text in texts)


def step_seconds(table: plait.Table, rows: int) -> float:
    """The ids are uniform, so that no cache helps."""
    draw, gradients = np.random.default_rng(0), np.ones((STEP_IDS, WIDTH), "float32")

    def step() -> None:
        ids = plait.tensor(draw.integers(rows, size=STEP_IDS))
        table.lookup(ids).numpy()
        table.update(ids, gradients).wait()

    return statistics.median(seconds(step) for _ in range(50))


def write(path: Path, size: int) -> None:
    block = os.urandom(BLOCK)
    with path.open("wb", buffering=0) as file:
        for _ in range(size // BLOCK):
            file.write(block)
        os.fsync(file.fileno())


def read(path: Path) -> None:
    block = bytearray(BLOCK)
    with path.open("rb", buffering=0) as file:
        while file.readinto(block):
            pass


def delete(paths: list[Path]) -> None:
    for path in paths:
        path.unlink()


def evict(paths: list[Path]) -> None:
    """From the page cache, so that they are read from the disk."""
    for path in paths:
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def measure(cluster: plait.Cluster, folder: Path) -> list[float]:
    table = plait.Table("large", WIDTH, optimizer="adagrad")
    steps, worst, rows = [], 0.0, 0
    for size in SIZES:
        for first in range(rows, size, 100_000):
            table.lookup(np.arange(first, rows := first + 100_000)).wait()
            if rows > SIZES[0]:
                worst = max(worst, peak_bytes(cluster) / (rows * ROW_BYTES))
        steps.append(1e3 * step_seconds(table, size))
    memory = peak_bytes(cluster) / (rows * ROW_BYTES)
    expected = table.lookup(some := np.arange(0, rows, 997)).numpy()

    # In a virtual machine, memory that has just been freed is far quicker to touch than the rest.
    # So each timed write follows the deletion of as many bytes, and each read their eviction.
    plain = [folder / "a", folder / "b"]
    with ThreadPoolExecutor(len(plain)) as pool:
        sizes = [rows * (ROW_BYTES + 8) // len(plain)] * len(plain)
        list(pool.map(write, plain, sizes))
        evict(plain)
        reading = seconds(lambda: list(pool.map(read, plain)))
        delete(plain)
        writing = seconds(lambda: list(pool.map(write, plain, sizes)))
    delete(plain)
    saving = seconds(lambda: cluster.save("c", progress=False))
    cluster.drop("large")
    evict(list(folder.glob("c/*.safetensors")))
    restoring = seconds(lambda: cluster.restore("c", progress=False))
    if len(table) != rows or (table.lookup(some).numpy() != expected).any():
        raise SystemExit("the restored table differs")
    return [memory, worst, *steps, saving, writing, restoring, reading]


def main() -> None:
    with (
        tempfile.TemporaryDirectory(dir=sys.argv[1]) as folder,
        plait.local_cluster(ps=2, data_dir=folder) as cluster,
    ):
        print(json.dumps({"figures": measure(cluster, Path(folder))}))


if __name__ == "__main__":
    main()
