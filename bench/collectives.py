"""The cases of compare.py that time collectives on one host."""

import sys
import tempfile
from statistics import geometric_mean

import chart
import peers
from launches import (
    HERE,
    PLAIT,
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
SECONDS = "0.2"
MOVES = ["broadcast", "all_gather", "gather", "scatter", "all_to_all", "send_recv"]
COLLECTIVES = ["all_reduce", "reduce", "reduce_scatter", *MOVES]

Contenders = dict[str, Command]


def native(ranks: int, sizes: list[int], *flags: str, calls: str = "all_reduce") -> Contenders:
    listed = ",".join(map(str, sizes))
    options = ["-n", str(ranks), "--sizes", listed, "--seconds", SECONDS, "--json", *flags]
    return {"Plait": [PLAIT, "bench", calls, *options]}


def mpi(
    names: list[str],
    ranks: int,
    sizes: list[int],
    *,
    calls: str = "all_reduce",
    tcp: bool = False,
    rewrite: bool = False,
) -> Contenders:
    arguments = [calls, SECONDS, str(int(rewrite)), *map(str, sizes)]
    titles = {"openmpi": "Open MPI", "mpich": "MPICH"}
    return {
        f"{titles[peer.name]} {peer.version()}": [*peer.command(ranks, tcp), *arguments]
        for peer in map(peers.install, names)
    }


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
    title: str, contenders: Contenders, launches: int, sizes: list[int] = SIZES, mean_from: int = 0
) -> list[float]:
    times = by_turns(title, contenders, launches)
    print_times(f"{title} (µs)", list(map(name_size, sizes)), times)
    mean = geometric_mean(ratios_of(times)[mean_from:])
    print(f"Geometric mean from {name_size(sizes[mean_from])}: {mean:.2f}.\n", flush=True)
    return ratios_of(times)


def shared_memory(launches: int) -> None:
    contenders = native(2, SIZES) | mpi(["openmpi", "mpich"], 2, SIZES)
    ratios = all_reduce("2 ranks, C++", contenders, launches, mean_from=2)
    chart.note("all-reduce, 2 ranks", "MPI", ratios)


def mapped(launches: int) -> None:
    sizes = SIZES[3:]
    rivals = mpi(["openmpi", "mpich"], 2, sizes, rewrite=True)
    contenders = native(2, sizes, "--mapped", "--rewrite") | rivals
    all_reduce("2 ranks, mapped buffers, inputs rewritten", contenders, launches, sizes)


def tcp(launches: int) -> None:
    own = {"Plait": ["env", "PLAIT_TRANSPORT=tcp", *native(2, SIZES)["Plait"]]}
    ratios = all_reduce("2 ranks, TCP", own | mpi(["openmpi"], 2, SIZES, tcp=True), launches)
    chart.note("all-reduce, 2 ranks over TCP", "MPI", ratios)


def four(launches: int) -> None:
    ratios = all_reduce("4 ranks", native(4, SIZES) | mpi(["openmpi"], 4, SIZES), launches)
    chart.note("all-reduce, 4 ranks on 2 cores", "MPI", ratios)


def through_torch(launches: int) -> None:
    contenders = backends(2, "torch_rank.py", "all_reduce", SECONDS, *map(str, SIZES))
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


def against_mpi(launches: int) -> None:
    sizes, calls = SIZES[2:], ",".join(COLLECTIVES)
    for ranks in (2, 4):
        title = f"{ranks} ranks, C++, against Open MPI"
        contenders = native(ranks, sizes, calls=calls) | mpi(["openmpi"], ranks, sizes, calls=calls)
        times = by_turns(title, keeping_the_heap(contenders), launches)
        print_ratios(title, sizes, times, {})
        chart.note(f"every collective from 64 KiB, {ranks} ranks", "MPI", ratios_of(times))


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
            if abs(row["loss"] / seen.setdefault(row["step"], row["loss"]) - 1) > 1e-4:
                raise SystemExit(f"the backends reach different losses in {row['step']}")
        return [row["median_us"] / 1000 for row in rows]

    contenders = keeping_the_heap(backends(2, "torch_steps.py", plain_gloo=False))
    times = by_turns("training", contenders, launches, milliseconds)
    print_times("2 ranks, a training step (ms)", list(seen), times)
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

    def both(command: Command) -> list[float]:
        return [row[name] for row in rows_of(command) for name in ("median_us", "p99_us")]

    columns = {}
    for ranks in (2, 3, 4, 8):
        rival = mpi(["openmpi"], ranks, sizes, rewrite=True)
        contenders = keeping_the_heap(native(ranks, sizes, "--rewrite") | rival)
        times = by_turns(f"a sweep on {ranks} ranks", contenders, launches, both)
        cells = [
            f"{rounded(us)} ({ratio:.1f})"
            for us, ratio in zip(times["Plait"], ratios_of(times), strict=True)
        ]
        columns[f"{ranks} ranks"], columns[f"{ranks}: p99"] = cells[::2], cells[1::2]
    print_head("µs (Open MPI's over that)", *columns)
    for size, *row in zip(sizes, *columns.values(), strict=True):
        print_row(name_size(size), *row)
    print()
