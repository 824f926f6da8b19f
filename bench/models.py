"""The cases of compare.py that have PyTorch's ops on workers."""

import sys

from launches import (
    HERE,
    PLAIT,
    Command,
    by_turns,
    print_head,
    print_row,
    print_times,
    rounded,
    rows_of,
)
from remote import contender, timed, torch_rpc

WAYS = ["one process", "partitioned module", "remote tensors"]

MIB = 1 << 20
# distilgpt2 in float32, with 128 tokens. A block's largest activations are the three of its MLP.
EMBEDDING, POSITIONS, BLOCKS = 50_257 * 768 * 4, 1024 * 768 * 4, 42_528_768 * 4
SHARES = [
    (EMBEDDING + POSITIONS + BLOCKS + 3 * 128 * 3072 * 4) / MIB,
    (EMBEDDING + 128 * (768 + 50_257) * 4) / MIB,
]


def _figures(command: Command) -> list[float]:
    return [figure for row in rows_of(command) for figure in row["figures"]]


def model(launches: int) -> None:
    script = [sys.executable, str(HERE / "model_work.py")]
    runs = {f"threads: {n}": ["env", f"OMP_NUM_THREADS={n}", *script] for n in (1, 2)}
    for title, found in by_turns("distilgpt2", runs, launches, _figures).items():
        print_head(
            title,
            *("a pass (ms)", "over one process", "a pass in a stream (ms)", "throughput"),
            *("tokens a second", "each worker's memory over its share"),
        )
        for number, name in enumerate(WAYS):
            forward, stream, tokens, *growth = found[5 * number : 5 * number + 5]
            shares = (f"{used / share:.2f}" for used, share in zip(growth, SHARES, strict=True))
            print_row(
                name,
                *(rounded(forward), f"{forward / found[0]:.2f}"),
                *(rounded(stream), f"{found[1] / stream:.2f}", rounded(tokens)),
                ", ".join(shares) if number else "",
            )
        print()


def first_call(launches: int) -> None:
    command = ["env", "OMP_NUM_THREADS=1", sys.executable, str(HERE / "first_call.py")]
    [found] = by_turns("the first call", {"Plait": command}, launches, _figures).values()
    print_head("distilgpt2 (ms)", "capturing and sending", "then waiting for the workers")
    calls = ["the first call", "one that needs another capture", "a later call"]
    for n, name in enumerate([*calls, "one tiny op on each of two new workers"]):
        print_row(name, *map(rounded, found[2 * n : 2 * n + 2]))
    print()


def pipeline(launches: int) -> None:
    script = [sys.executable, str(HERE / "pipeline_work.py")]
    # Plait's workers set their allocator up like this by themselves.
    allocator = [
        "THP_MEM_ALLOC_ENABLE=1",
        "MALLOC_MMAP_MAX_=0",
        f"MALLOC_TRIM_THRESHOLD_={1 << 34}",
    ]
    ranks = [*allocator, "chrt", "--batch", "0", PLAIT, "run", "-n", "2", "--", *script]
    ways = {
        "Plait": [*script, "plait"],
        **{f"Gloo, {it}": [*ranks, it] for it in ("GPipe", "1F1B")},
    }
    runs = {name: ["env", "OMP_NUM_THREADS=1", *command] for name, command in ways.items()}
    print_times(
        "distilgpt2 in two stages",
        ["a step (ms)"],
        by_turns("a pipeline", runs, launches, _figures),
    )


def chain(launches: int) -> None:
    contenders = {"Plait": contender("plait", "torch_chain"), **torch_rpc("torch_chain")}
    print_times("PyTorch's ops (µs)", *timed("a chain of PyTorch's ops", contenders, launches))
