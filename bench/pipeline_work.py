"""Training steps of distilgpt2 in 4 micro-batches: on two workers, or in PyTorch's pipeline.

The first stage is the transformer and the second the head, with a copy of the weights that it
shares, since PyTorch cannot tie two stages. A step is forward, backward and SGD, with dropout.
"""

import json
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch import Tensor, nn
from torch.distributed import pipelining

import plait.torch

ROWS, TOKENS, MICRO_BATCHES, STEPS = 8, 64, 4, 3


class Body(nn.Module):
    def __init__(self, transformer: nn.Module) -> None:
        super().__init__()
        self.transformer = transformer

    def forward(self, tokens: Tensor) -> Any:
        return self.transformer(tokens, use_cache=False).last_hidden_state


def loss_of(logits: Tensor, targets: Tensor) -> Tensor:
    return nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


def on_plait(stages: nn.Sequential, x: Tensor, y: Tensor) -> tuple[nn.Module, Callable[[], Any]]:
    plait.local_cluster(worker=2)
    fast = plait.torch.function(stages, {"0": "/job:worker/task:0", "1": "/job:worker/task:1"})
    return fast, lambda: plait.torch.pipelined_backward(
        fast, lambda x, y: loss_of(fast(x), y), x, y, micro_batches=MICRO_BATCHES
    )


def on_gloo(
    stages: nn.Sequential, x: Tensor, y: Tensor, schedule: str
) -> tuple[nn.Module, Callable[[], Any]]:
    dist.init_process_group("gloo")
    own = stages[rank := dist.get_rank()]
    stage = pipelining.PipelineStage(own, rank, 2, torch.device("cpu"))
    plan = getattr(pipelining, f"Schedule{schedule}")(stage, MICRO_BATCHES, loss_of)
    return own, lambda: plan.step(x) if rank == 0 else plan.step(target=y, return_outputs=False)


def main(way: str) -> None:
    whole = transformers.GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2")
    whole.lm_head.weight = nn.Parameter(whole.lm_head.weight.detach().clone())
    stages = nn.Sequential(Body(whole.transformer), whole.lm_head).train()
    x, y = torch.randint(50_000, (2, ROWS, TOKENS), generator=torch.Generator().manual_seed(0))
    model, backward = on_plait(stages, x, y) if way == "plait" else on_gloo(stages, x, y, way)
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)
    times = []
    for _ in range(2 + STEPS):
        began = time.perf_counter()
        backward()
        optimizer.step()
        optimizer.zero_grad()
        torch.plait.synchronize() if way == "plait" else dist.barrier()  # type: ignore[attr-defined]
        times.append(time.perf_counter() - began)
    if way == "plait" or dist.get_rank() == 0:
        print(json.dumps({"figures": [1e3 * statistics.median(times[2:])]}))


if __name__ == "__main__":
    main(sys.argv[1])
