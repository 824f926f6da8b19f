"""Launching contenders by turns, and printing what they measured."""

import json
import statistics
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

HERE = Path(__file__).parent
ROOT = HERE.parent
BUILD = ROOT / "build" / "release"
PACKED = (ROOT / "packed").exists()  # Whether this is a folder that pack.py has made.
PLAIT = str((ROOT / "packed" / "bin" if PACKED else Path(sys.executable).parent) / "plait")

Command = list[str]


def output_of(command: Command, code: int = 0, seconds: float = 900) -> list[str]:
    result = subprocess.run(command, capture_output=True, text=True, timeout=seconds, check=False)
    if result.returncode != code:
        raise SystemExit(f"{' '.join(command)} failed:\n{result.stdout}{result.stderr}")
    return [line.removeprefix("[rank 0] ") for line in result.stdout.splitlines()]


def rows_of(command: Command) -> list[dict[str, Any]]:
    return [json.loads(line) for line in output_of(command) if line.startswith("{")]


def times_of(command: Command) -> list[float]:
    return [row["median_us"] for row in rows_of(command)]


def by_turns(
    title: str,
    contenders: dict[str, Command],
    launches: int,
    measure: Callable[[Command], list[float]] = times_of,
) -> dict[str, list[float]]:
    """For each contender and each figure that a launch gives, the median over the launches."""
    runs: dict[str, list[list[float]]] = {name: [] for name in contenders}
    for number in range(launches):
        print(f"{title}: launch {number + 1} of {launches}", file=sys.stderr)
        for name, command in contenders.items():
            runs[name].append(measure(command))
    return {name: list(map(statistics.median, zip(*runs[name], strict=True))) for name in runs}


def ratios_of(times: dict[str, list[float]]) -> list[float]:
    """The fastest rival's time over that of the first contender."""
    return [min(rivals) / own for own, *rivals in zip(*times.values(), strict=True)]


def name_size(size: int) -> str:
    shift, unit = next(pair for pair in ((20, "MiB"), (10, "KiB"), (0, "B")) if size >> pair[0])
    rest = size % (1 << shift)
    return f"{size >> shift} {unit}" + (f" + {rest} B" if rest else "")


def rounded(figure: float) -> str:
    return f"{figure:,.0f}" if figure >= 100 else f"{figure:.3g}"


def print_row(*cells: str) -> None:
    print("|", " | ".join(cells), "|", flush=True)


def print_head(*cells: str) -> None:
    print_row(*cells)
    print_row("---", *["---:"] * (len(cells) - 1))


def print_times(title: str, columns: list[str], times: dict[str, list[float]]) -> None:
    print_head(title, *columns)
    for name, figures in times.items():
        print_row(name, *map(rounded, figures))
    print_row("**ratio**", *(f"**{ratio:.2f}**" for ratio in ratios_of(times)))
    print()
