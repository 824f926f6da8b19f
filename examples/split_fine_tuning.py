"""Fine-tunes distilgpt2 across two workers, and checks each step's loss against one process.

    python examples/split_fine_tuning.py [--random]

It needs `transformers`, and downloads the model (350 MB) unless it is to have random weights.
Dropout is on, and the embedding on one worker is tied to the head on the other.
"""

import copy
import sys
from typing import Any

import torch
from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel

import plait.torch

NAME = "distilbert/distilgpt2"
TEXT = "A plait has three strands. Each crosses the middle in turn, and none can slip out alone."
STEPS = 20


def fine_tune(model: Any, tokens: torch.Tensor) -> torch.Tensor:
    torch.manual_seed(0)
    optimizer = torch.optim.SGD(model.train().parameters(), lr=2e-3)
    losses = []
    for _ in range(STEPS):
        loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return torch.tensor(losses)


if "--random" in sys.argv:
    whole = GPT2LMHeadModel(GPT2Config(n_layer=2, n_embd=48, vocab_size=256))
    tokens = torch.tensor([list(TEXT.encode())])
else:
    whole = GPT2LMHeadModel.from_pretrained(NAME)
    tokens = AutoTokenizer.from_pretrained(NAME)(TEXT, return_tensors="pt").input_ids

expected = fine_tune(copy.deepcopy(whole), tokens)
with plait.local_cluster(worker=2):
    for name in ("remote tensors", "a partitioned module"):
        model = copy.deepcopy(whole)
        fast = plait.torch.function(model, devices="auto")  # `model` shares the moved weights.
        losses = fine_tune(model if name == "remote tensors" else fast, tokens)
        torch.testing.assert_close(losses, expected, rtol=1e-3, atol=1e-3)
        print(f"{name}: loss {losses[0]:.3f} -> {losses[-1]:.3f}, at each step as in one process")
