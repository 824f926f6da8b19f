"""Compares Plait with three MPIs, Gloo, torch RPC, TensorFlow and Ray, in Markdown tables.

The contenders are launched by turns, and each checks its results. A figure is the median, over the
launches, of a launch's median call; a ratio is the fastest peer's figure over Plait's. The case shm
gives the headline table.
"""

import argparse
from collections.abc import Callable
from pathlib import Path

import calls
import chart
import clusters
import collectives
import elastic
import health
import models
import pack
import remote
import tables
from launches import PACKED

CASES: dict[str, Callable[[int], None]] = {
    "shm": collectives.shared_memory,
    "mapped": collectives.mapped,
    "tcp": collectives.tcp,
    "four": collectives.four,
    "many": collectives.many,
    "sweep": collectives.sweep,
    "torch": collectives.through_torch,
    "busy": collectives.busy,
    "gloo": collectives.against_gloo,
    "training": collectives.training,
    "generation": collectives.generation,
    "faults": health.faults,
    "footprint": health.footprint,
    "growth": health.growth,
    "groups": health.groups,
    "start": health.start_up,
    "tracing": collectives.tracing,
    "eager": remote.eager,
    "functions": remote.functions,
    "matmul": remote.matmul,
    "devices": remote.devices,
    "chain": models.chain,
    "model": models.model,
    "first": models.first_call,
    "pipeline": models.pipeline,
    "tables": tables.steps,
    "large_table": tables.large_table,
    "calls": calls.calls,
    "slow": clusters.slow_link,
    "compressed": clusters.compressed_training,
    "rejoin": elastic.rejoining,
    "grow": elastic.idle_growing,
    "kills": elastic.many_kills,
    "links": clusters.links,
    "scale": clusters.scale,
}
if PACKED:  # The others need Python packages, or a compiler.
    CASES = {name: CASES[name] for name in ("shm", "mapped", "tcp", "four", "many", "sweep")}


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev bench", description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(CASES)}; default all")
    parser.add_argument("--launches", type=int, default=5, help="of each contender (default 5)")
    parser.add_argument("--chart", type=Path, metavar="SVG", help="then draw the latest results")
    parser.add_argument(
        "--pack", type=Path, metavar="FOLDER", help="only pack Plait and MPI for another machine"
    )
    arguments = parser.parse_args()
    if arguments.pack:
        return pack.pack(arguments.pack)
    if unknown := set(arguments.cases) - set(CASES):
        parser.error(f"there is no case {unknown.pop()}; choose from {', '.join(CASES)}")
    if arguments.launches < 1:
        parser.error("--launches must be at least 1")
    for name in arguments.cases or CASES:
        CASES[name](arguments.launches)
    if arguments.chart:
        chart.draw(arguments.chart)


if __name__ == "__main__":
    main()
