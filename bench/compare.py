"""Compares Plait with Open MPI, MPICH, Gloo, torch RPC and TensorFlow, and prints Markdown tables.

The contenders are launched by turns, and each checks its results. A figure is the median, over the
launches, of a launch's median call; a ratio is the fastest peer's figure over Plait's.
"""

import argparse
from collections.abc import Callable
from pathlib import Path

import chart
import clusters
import collectives
import health
import models
import remote

CASES: dict[str, Callable[[int], None]] = {
    "shm": collectives.shared_memory,
    "mapped": collectives.mapped,
    "tcp": collectives.tcp,
    "four": collectives.four,
    "sweep": collectives.sweep,
    "torch": collectives.through_torch,
    "mpi": collectives.against_mpi,
    "gloo": collectives.against_gloo,
    "training": collectives.training,
    "generation": collectives.generation,
    "faults": health.faults,
    "footprint": health.footprint,
    "growth": health.growth,
    "groups": health.groups,
    "tracing": collectives.tracing,
    "eager": remote.eager,
    "functions": remote.functions,
    "devices": remote.devices,
    "chain": models.chain,
    "model": models.model,
    "slow": clusters.slow_link,
    "links": clusters.links,
    "scale": clusters.scale,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev bench", description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(CASES)}; default all")
    parser.add_argument("--launches", type=int, default=5, help="of each contender (default 5)")
    parser.add_argument("--chart", type=Path, metavar="SVG", help="then draw the latest results")
    arguments = parser.parse_args()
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
