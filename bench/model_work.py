"""One launch of distilgpt2 in one process and on two workers. It prints a JSON object for each way.

The ways take turns call by call. Each process takes its number of threads from OMP_NUM_THREADS. The
first worker has the embedding and the six blocks, and the second the head, which is nearly as much
work.
"""

import copy
import json
import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

import plait.torch

W0, W1 = "/job:worker/task:0", "/job:worker/task:1"
TOKENS = 128
STREAM = 12
GENERATED = 50


def memory(pid: int, field: str) -> float:
    found = re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    assert found is not None
    return int(found[1]) / 1024


def start_workers() -> dict[int, float]:
    """Gives the memory of each while it is idle, with PyTorch loaded."""
    idle = {}
    for task, row in plait.local_cluster(worker=2).stats().items():
        small = plait.torch.to(torch.ones(64, 64), task)
        (small @ small).cpu()
        idle[row["pid"]] = memory(row["pid"], "VmRSS")
    return idle


def main() -> None:
    whole = transformers.GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2")
    idle = [{}, start_workers()]
    fast = plait.torch.function(copy.deepcopy(whole), {"transformer": W0, "lm_head": W1})
    idle.append(start_workers())
    remote = copy.deepcopy(whole)
    # An op goes to its weights, so the head needs a copy of those that it shares.
    remote.lm_head.weight = torch.nn.Parameter(remote.lm_head.weight.clone())
    plait.torch.to(remote.transformer, W0)
    plait.torch.to(remote.lm_head, W1)
    models = [whole, fast, remote]
    inputs = torch.randint(50_000, (STREAM, 1, TOKENS))

    def by_turns(work: Callable[[Any], Any], repeats: int) -> list[float]:
        """The median for each way, in milliseconds."""
        times: list[list[float]] = [[] for _ in models]
        for _ in range(repeats):
            for own, model in zip(times, models, strict=True):
                began = time.perf_counter()
                work(model)
                own.append((time.perf_counter() - began) * 1e3)
        return list(map(statistics.median, times))

    def forward(model: Any) -> Any:
        return model(inputs[0], use_cache=False).logits.cpu()

    def stream(model: Any) -> None:
        for prediction in [model(x, use_cache=False).logits[:, -1].argmax() for x in inputs]:
            prediction.item()

    def generate(model: Any, tokens: int = GENERATED) -> None:
        model.generate(
            inputs[0, :, :8], min_new_tokens=tokens, max_new_tokens=tokens, pad_token_id=0
        )

    for model in models[1:]:
        torch.testing.assert_close(forward(model), forward(whole), rtol=1e-4, atol=1e-3)
    passes = by_turns(forward, 7)
    growth = [[memory(pid, "VmHWM") - was for pid, was in own.items()] for own in idle]
    streams = by_turns(stream, 3)
    generate(fast, 3)  # This captures it.
    for way, took in enumerate(by_turns(generate, 3)):
        times = [passes[way], streams[way] / STREAM, GENERATED / took * 1e3]
        print(json.dumps({"figures": [*times, *(growth[way] or [0, 0])]}))


if __name__ == "__main__":
    with torch.no_grad():
        main()
