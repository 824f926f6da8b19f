"""The cases of compare.py that time collectives on one host."""

import os
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from contextlib import ExitStack
from itertools import product
from statistics import geometric_mean

import chart
import peers
from launches import (
    HERE,
    PACKED,
    PLAIT,
    ROOT,
    Command,
    by_turns,
    name_size,
    output_of,
    print_head,
    print_row,
    print_times,
    ratios_of,
    rounded,
    rows_of,
)

SIZES = [8, 4 << 10, 64 << 10, 1 << 20, 16 << 20, 128 << 20]
SECONDS = "0.05"
MOVES = ["broadcast", "all_gather", "gather", "scatter", "all_to_all", "send_recv"]
COLLECTIVES = ["all_reduce", "reduce", "reduce_scatter", *MOVES]

Contenders = dict[str, Command]


def native(ranks: int, sizes: list[int], *flags: str, calls: str = "all_reduce") -> Contenders:
    listed = ",".join(map(str, sizes))
    options = ["-n", str(ranks), "--sizes", listed, "--seconds", SECONDS, "--json", *flags]
    libraries = ["env", f"LD_LIBRARY_PATH={ROOT}/packed/lib"] if PACKED else []
    return {"Plait": [*libraries, PLAIT, "bench", calls, *options]}


def against_mpi(
    ranks: int, sizes: list[int], *flags: str, calls: str = "all_reduce", tcp: bool = False
) -> Contenders:
    """Plait and every MPI that can run, all with their inputs rewritten and their heap kept."""
    own = native(ranks, sizes, "--rewrite", *flags, calls=calls)["Plait"]
    contenders = {"Plait": ["env", f"PLAIT_TRANSPORT={'tcp' if tcp else 'auto'}", *own]}
    for peer in peers.mpis():
        if peer.can_run(ranks):
            contenders[peer.title] = [*peer.command(ranks, tcp), calls, SECONDS, "1"]
            contenders[peer.title] += map(str, sizes)
    return keeping_the_heap(contenders)


def python_ranks(ranks: int, script: str, *arguments: str) -> Command:
    return [PLAIT, "run", "-n", str(ranks), "--", sys.executable, str(HERE / script), *arguments]


def backends(ranks: int, script: str, *arguments: str, plain_gloo: bool = True) -> Contenders:
    def command(backend: str) -> Command:
        # Without the flight recorder, which is also how Plait runs by default.
        settings = ["env", "GLOO_SOCKET_IFNAME=lo", "TORCH_FR_BUFFER_SIZE=0"]
        return [*settings, *python_ranks(ranks, script, backend, *arguments)]

    return {
        "Plait": command("plait"),
        **({"Gloo": command("gloo")} if plain_gloo else {}),
        # Its helper threads then do not preempt each other on every wake-up.
        "Gloo, `chrt --batch 0`": ["chrt", "--batch", "0", *command("gloo")],
    }


def keeping_the_heap(contenders: Contenders) -> Contenders:
    """Else page faults on freed memory depend on the luck of the heap's layout."""
    settings = ["env", "MALLOC_MMAP_MAX_=0", f"MALLOC_TRIM_THRESHOLD_={1 << 34}"]
    return {name: [*settings, *command] for name, command in contenders.items()}


def all_reduce(
    title: str, contenders: Contenders, launches: int, sizes: list[int] = SIZES
) -> list[float]:
    times = by_turns(title, contenders, launches)
    print_times(f"{title} (µs)", list(map(name_size, sizes)), times)
    return ratios_of(times)


def every_collective(ranks: int, launches: int, tcp: bool = False) -> None:
    title = f"{ranks} ranks, {'TCP' if tcp else 'shared memory'}"
    times: dict[str, list[float]] = defaultdict(list)
    # Turns are short, so that all contenders meet the machine in the same state.
    for call, sizes in product(COLLECTIVES, (SIZES[:4], SIZES[4:])):
        contenders = against_mpi(ranks, sizes, calls=call, tcp=tcp)
        for name, figures in by_turns(f"{title}, {call}", contenders, launches).items():
            times[name] += figures
    print_ratios(title, SIZES, times, {"mean": slice(None)})
    ratios = ratios_of(times)
    peers_only = {name: figures for name, figures in times.items() if name != "Plait"}
    fastest = Counter(min(peers_only, key=lambda p: times[p][at]) for at in range(len(ratios)))
    print(
        f"The mean of all {len(ratios)} is {geometric_mean(ratios):.2f}, and Plait is behind in",
        f"{sum(round(ratio, 2) < 1 for ratio in ratios)}. The fastest peer is",
        ", ".join(f"{name} in {fastest[name]}" for name in peers_only) + ".\n",
        flush=True,
    )
    chart.note(f"every collective, {title}", "MPI", ratios)


def shared_memory(launches: int) -> None:
    every_collective(2, launches)


def tcp(launches: int) -> None:
    every_collective(2, launches, tcp=True)


def four(launches: int) -> None:
    every_collective(4, launches)


def many(launches: int) -> None:
    """As far as each rank has a core."""
    for ranks in (8, 16, 32, 64):
        if not peers.crowded(ranks):
            every_collective(ranks, launches)


def mapped(launches: int) -> None:
    sizes = SIZES[3:]
    all_reduce("2 ranks, mapped buffers", against_mpi(2, sizes, "--mapped"), launches, sizes)


def median_and_p99(command: Command) -> list[float]:
    return [row[name] for row in rows_of(command) for name in ("median_us", "p99_us")]


def busy(launches: int) -> None:
    """Beside a process that spins for each core, and so takes any core that it is offered."""
    contenders = backends(4, "torch_rank.py", "all_reduce", "2", "8")
    with ExitStack() as stack:
        for _ in os.sched_getaffinity(0):
            spinner = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while 1: pass"]))
            stack.callback(spinner.kill)
        times = by_turns("a busy machine", contenders, launches, median_and_p99)
    print_times("`dist.all_reduce` of 8 B on 4 ranks (µs)", ["median", "99th percentile"], times)
    chart.note("8 B on a busy machine, 4 ranks", "Gloo", ratios_of(times)[:1])


def through_torch(launches: int) -> None:
    contenders = backends(2, "torch_rank.py", "all_reduce", "0.2", *map(str, SIZES))
    ratios = all_reduce("2 ranks, `dist.all_reduce`", contenders, launches)
    chart.note("dist.all_reduce, 2 ranks", "Gloo", ratios)


def print_ratios(
    title: str, sizes: list[int], times: dict[str, list[float]], means: dict[str, slice]
) -> None:
    """A row for each collective: the ratio at each size, with Plait's time, and some means."""
    print_head(f"{title}: ratio (Plait's µs)", *map(name_size, sizes), *means)
    cells = list(zip(ratios_of(times), times["Plait"], strict=True))
    for number, name in enumerate([*COLLECTIVES, "barrier"]):
        if row := cells[number * len(sizes) :][: len(sizes)]:
            texts = [f"{ratio:.2f} ({rounded(us)})" for ratio, us in row]
            for span in means.values() if len(row) > 1 else ():
                texts.append(f"**{geometric_mean(ratio for ratio, _ in row[span]):.2f}**")
            print_row(name, *texts)
    print()


def against_gloo(launches: int) -> None:
    arguments = [",".join([*COLLECTIVES, "barrier"]), "0.1", *map(str, SIZES)]
    means = {"mean up to 64 KiB": slice(3), "mean above": slice(3, None)}
    for ranks in (2, 4):
        title = f"{ranks} ranks, against Gloo"
        contenders = backends(ranks, "torch_rank.py", *arguments, plain_gloo=False)
        times = by_turns(title, contenders, launches)
        print_ratios(title, SIZES, times, means)
        chart.note(f"every collective, {ranks} ranks", "Gloo", ratios_of(times))


def training(launches: int) -> None:
    seen: dict[str, float] = {}

    def milliseconds(command: Command) -> list[float]:
        rows = rows_of(command)
        for row in rows:
            first = seen.setdefault(row["step"], row["loss"])
            if "idle" not in command and abs(row["loss"] / first - 1) > 1e-4:
                raise SystemExit(f"the backends reach different losses in {row['step']}")
        return [row["median_us"] / 1000 for row in rows]

    contenders = backends(2, "torch_steps.py", plain_gloo=False)
    contenders["idle"] = backends(2, "torch_steps.py", "idle")["Gloo"]
    times = by_turns("training", keeping_the_heap(contenders), launches, milliseconds)
    floor = times.pop("idle")
    print_times("2 ranks, a training step (ms)", list(seen), times)
    print_head("if nothing is moved", *list(seen)[: len(floor)])
    print_row("a step (ms)", *map(rounded, floor))
    overs = (f"{own / free:.2f}" for own, free in zip(times["Plait"], floor, strict=False))
    print_row("Plait's time over that", *overs)
    print()
    chart.note("a training step, DDP and FSDP2", "Gloo", ratios_of(times))


def generation(launches: int) -> None:
    def rate(command: Command) -> list[float]:
        return [float(output_of(command)[-1].split()[1])]

    print_head("2 ranks, distilgpt2", "tokens a second")
    contenders = backends(2, "../examples/generate_text.py")
    for name, [tokens] in by_turns("generation", contenders, launches, rate).items():
        print_row(name, rounded(tokens))
    print()


def tracing(launches: int) -> None:
    sizes = [8, 4 << 10, 64 << 10, 1 << 20]
    bench = native(2, sizes)["Plait"]
    with tempfile.TemporaryDirectory() as folder:
        contenders = {"off": bench, "on": ["env", f"PLAIT_TRACE={folder}", *bench]}
        times = by_turns("tracing", contenders, launches)
    print_times("all-reduce, 2 ranks (µs)", list(map(name_size, sizes)), times)


def sweep(launches: int) -> None:
    """A size just past each at which the algorithm or the way of sending changes shows a cliff."""
    edges = [(kibibytes << 10) + past for kibibytes in (16, 32, 64, 96) for past in (0, 64)]
    sizes = [8, 128, 1 << 10, 4 << 10, *edges, 256 << 10, 1 << 20, 4 << 20, 16 << 20]

    columns = {}
    for ranks in (2, 3, 4, 8):
        contenders = against_mpi(ranks, sizes)
        times = by_turns(f"a sweep on {ranks} ranks", contenders, launches, median_and_p99)
        cells = [
            f"{rounded(us)} ({ratio:.1f})"
            for us, ratio in zip(times["Plait"], ratios_of(times), strict=True)
        ]
        columns[f"{ranks} ranks"], columns[f"{ranks}: p99"] = cells[::2], cells[1::2]
    print_head("µs (the fastest MPI's over that)", *columns)
    for size, *row in zip(sizes, *columns.values(), strict=True):
        print_row(name_size(size), *row)
    print()
