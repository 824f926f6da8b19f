"""The cases of compare.py that have PyTorch's ops on workers."""

import sys

from launches import Command, by_turns, print_head, print_row, print_times, rounded, rows_of
from remote import HERE, contender, timed, torch_rpc

WAYS = {"local": "one process", "partitioned": "partitioned module", "remote": "remote tensors"}

MIB = 1 << 20
# distilgpt2 in float32, with 128 tokens. A block's largest activations are the three of its MLP.
EMBEDDING, POSITIONS, BLOCKS = 50_257 * 768 * 4, 1024 * 768 * 4, 42_528_768 * 4
SHARES = [
    (EMBEDDING + POSITIONS + BLOCKS + 3 * 128 * 3072 * 4) / MIB,
    (EMBEDDING + 128 * (768 + 50_257) * 4) / MIB,
]


def _figures(command: Command) -> list[float]:
    [row] = rows_of(command)
    return [row["forward"], row["stream"], row["tokens"], *row["growth"]]


def model(launches: int) -> None:
    for threads in (1, 2):
        start = ["env", f"OMP_NUM_THREADS={threads}", sys.executable, str(HERE / "model_work.py")]
        title = f"distilgpt2, {threads} threads a process"
        found = by_turns(
            title, {name: [*start, way] for way, name in WAYS.items()}, launches, _figures
        )
        print_head(
            title,
            *("a pass (ms)", "over one process", "a pass in a stream (ms)", "throughput"),
            *("tokens a second", "memory over its share"),
        )
        alone = found[WAYS["local"]]
        for name, (forward, stream, tokens, *growth) in found.items():
            print_row(
                name,
                *(rounded(forward), f"{forward / alone[0]:.2f}"),
                *(rounded(stream), f"{alone[1] / stream:.2f}", rounded(tokens)),
                ", ".join(
                    f"{used / share:.2f}" for used, share in zip(growth, SHARES, strict=False)
                ),
            )
        print()


def chain(launches: int) -> None:
    contenders = {"Plait": contender("plait", "torch_chain"), **torch_rpc("torch_chain")}
    print_times("PyTorch's ops (µs)", *timed("a chain of PyTorch's ops", contenders, launches))
