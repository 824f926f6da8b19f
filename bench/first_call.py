"""Where the first call of a partitioned distilgpt2 spends its time, in a new process."""

import json
import time

import torch
import transformers

import plait.torch

model = transformers.GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2")
tokens = torch.arange(8)[None]
with plait.local_cluster(worker=2), torch.no_grad():
    devices = {"transformer": "/job:worker/task:0", "lm_head": "/job:worker/task:1"}
    fast = plait.torch.function(model, devices)
    figures = []
    # The second needs a capture of its own, in a process that is warm.
    for use_cache in (False, True, True):
        began = time.perf_counter()
        logits = fast(tokens, use_cache=use_cache).logits
        issued = time.perf_counter()
        logits.cpu()
        figures += [1e3 * (issued - began), 1e3 * (time.perf_counter() - issued)]

# What a first call would still wait for if capturing took no time.
with plait.local_cluster(worker=2):
    began = time.perf_counter()
    ones = [torch.ones(1, device=plait.torch.device(it)) for it in devices.values()]
    torch.plait.synchronize()  # type: ignore[attr-defined]
    figures += [0, 1e3 * (time.perf_counter() - began)]
print(json.dumps({"figures": figures}))
