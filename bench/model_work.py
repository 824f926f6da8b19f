"""One launch of distilgpt2 in one way: local, partitioned or remote. It prints one JSON object.

Each process takes its number of threads from OMP_NUM_THREADS. The first worker has the embedding
and the six blocks, and the second the head, which is nearly as much work.
"""

import json
import re
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

import plait.torch

W0, W1 = "/job:worker/task:0", "/job:worker/task:1"
TOKENS = 128
STREAM = 16
GENERATED = 50


def milliseconds(run: Callable[[], Any], repeats: int) -> float:
    """The median, after one run to warm up."""
    times = []
    for _ in range(repeats + 1):
        began = time.perf_counter()
        run()
        times.append(time.perf_counter() - began)
    return statistics.median(times[1:]) * 1e3


def memory(pid: int, field: str) -> float:
    found = re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    assert found is not None
    return int(found[1]) / 1024


def main(way: str) -> None:
    model = transformers.GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2")
    inputs = torch.randint(50_000, (STREAM, 1, TOKENS))
    expected = model(inputs[0]).logits
    idle: dict[int, float] = {}
    if way != "local":
        cluster = plait.local_cluster(worker=2)
        for task, row in cluster.stats().items():
            small = plait.torch.to(torch.ones(64, 64), task)
            (small @ small).cpu()  # This loads PyTorch.
            idle[row["pid"]] = memory(row["pid"], "VmRSS")
        if way == "partitioned":
            model = plait.torch.function(model, {"transformer": W0, "lm_head": W1})
        else:  # An op goes to its weights, so the head needs a copy of those that it shares.
            model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
            plait.torch.to(model.transformer, W0), plait.torch.to(model.lm_head, W1)

    def forward(tokens: torch.Tensor) -> Any:
        return model(tokens, use_cache=False).logits

    def stream() -> None:
        for prediction in [forward(tokens)[:, -1].argmax() for tokens in inputs]:
            prediction.item()

    def generate() -> None:
        prompt, lengths = inputs[0, :, :8], {"min_new_tokens": GENERATED}
        model.generate(prompt, max_new_tokens=GENERATED, pad_token_id=0, **lengths)

    torch.testing.assert_close(forward(inputs[0]).cpu(), expected, rtol=1e-4, atol=1e-3)
    row = {"forward": milliseconds(lambda: forward(inputs[0]).cpu(), 9)}
    growth = [memory(pid, "VmHWM") - was for pid, was in idle.items()]
    row["stream"] = milliseconds(stream, 1) / STREAM
    row["tokens"] = GENERATED / milliseconds(generate, 1) * 1e3
    print(json.dumps({**row, "growth": growth}))


if __name__ == "__main__":
    with torch.no_grad():
        main(sys.argv[1])
