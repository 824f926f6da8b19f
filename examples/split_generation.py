"""Generates text with distilgpt2 split over two workers, and checks it against one process.

    python examples/split_generation.py [--random]

It needs `transformers`, and downloads the model (350 MB) unless it is to have random weights. The
split model is built on the meta device, and its weights go from the file straight to the workers.
"""

import sys
import tempfile
import time
from typing import Any

import torch
from huggingface_hub import hf_hub_download
from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel

import plait.torch

NAME = "distilbert/distilgpt2"
TOKENS = 50


def generate(model: Any, prompt: torch.Tensor) -> list[int]:
    lengths = {"min_new_tokens": TOKENS, "max_new_tokens": TOKENS}
    mask = torch.ones_like(prompt)
    output = model.generate(prompt, attention_mask=mask, repetition_penalty=1.3, **lengths)
    return list(output[0].tolist())


with plait.local_cluster(worker=2), tempfile.TemporaryDirectory() as folder:
    if "--random" in sys.argv:
        whole = GPT2LMHeadModel(GPT2Config(n_layer=2, n_embd=48, initializer_range=0.5)).eval()
        whole.save_pretrained(weights := folder)
        prompt, decode = torch.arange(8)[None], str
    else:
        whole = GPT2LMHeadModel.from_pretrained(NAME)
        weights = hf_hub_download(NAME, "model.safetensors")
        tokenizer = AutoTokenizer.from_pretrained(NAME)
        prompt = tokenizer("Alan Turing theorized that computers", return_tensors="pt").input_ids
        decode = tokenizer.decode
    expected = generate(whole, prompt)
    print(decode(expected))

    with torch.device("meta"):
        model = GPT2LMHeadModel(whole.config).eval()
    plait.torch.load(model, weights, devices="auto")
    fast = plait.torch.function(model)

    for name, split in (("remote tensors", model), ("a partitioned module", fast)):
        generate(split, prompt)  # The first run works out shapes, or captures.
        start = time.perf_counter()
        if generate(split, prompt) != expected:
            raise SystemExit(f"{name} gave other tokens")
        rate = TOKENS / (time.perf_counter() - start)
        print(f"{name}: the same tokens as in one process, {rate:.0f} a second")
    print(f"the module was captured {fast.traces} times")
