"""Generates text with GPT-2 split over the ranks, and checks it against one process.

    plait run -n 2 -- python examples/generate_text.py plait

It is ordinary PyTorch tensor parallelism: each rank holds some of every layer's attention heads and
a slice of its MLP. It needs `transformers`, and downloads distilgpt2 (350 MB) at its first run.
"""

import argparse
import copy
import time
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module


def as_linear(layer: Any, order: torch.Tensor | slice = slice(None)) -> nn.Linear:
    """GPT-2 keeps its weights transposed, in a class that PyTorch cannot shard."""
    linear = nn.Linear(1, 1)
    linear.weight = nn.Parameter(layer.weight.T[order].contiguous())
    linear.bias = nn.Parameter(layer.bias[order])
    return linear


def split(model: Any) -> None:
    ranks = dist.get_world_size()
    mesh = dist.init_device_mesh("cpu", (ranks,))
    width, heads = model.config.n_embd, model.config.n_head
    if heads % ranks != 0:
        raise SystemExit(f"the model's {heads} heads cannot be split over {ranks} ranks")
    # One matrix makes the queries, keys and values. Each rank needs its heads' share of all three.
    by_rank = torch.arange(3 * width).view(3, ranks, -1).transpose(0, 1).flatten()
    for block in model.transformer.h:
        attention, mlp = block.attn, block.mlp
        attention.c_attn = as_linear(attention.c_attn, by_rank)
        attention.c_proj = as_linear(attention.c_proj)
        attention.split_size //= ranks
        attention.num_heads //= ranks
        mlp.c_fc, mlp.c_proj = as_linear(mlp.c_fc), as_linear(mlp.c_proj)
        styles = {name: ColwiseParallel() for name in ("attn.c_attn", "mlp.c_fc")}
        joins = {name: RowwiseParallel() for name in ("attn.c_proj", "mlp.c_proj")}
        parallelize_module(block, mesh, {**styles, **joins})
    parallelize_module(model.lm_head, mesh, ColwiseParallel(output_layouts=Replicate()))


def generate(model: Any, prompt: Any, tokens: int) -> torch.Tensor:
    output: torch.Tensor = model.generate(
        **prompt,
        min_new_tokens=tokens,
        max_new_tokens=tokens,
        no_repeat_ngram_size=2,
        pad_token_id=0,
    )
    return output[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("backend", help='"plait" or "gloo"')
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a GPT-2, or its folder")
    parser.add_argument("--prompt", default="Alan Turing theorized that computers would one day")
    parser.add_argument("--tokens", type=int, default=40)
    arguments = parser.parse_args()

    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    whole = transformers.GPT2LMHeadModel.from_pretrained(arguments.model)
    prompt = tokenizer(arguments.prompt, return_tensors="pt")

    dist.init_process_group(arguments.backend)
    split(model := copy.deepcopy(whole))
    generate(model, prompt, 3)  # PyTorch works out how to shard each operator at its first use.
    start = time.perf_counter()
    text = tokenizer.decode(generate(model, prompt, arguments.tokens))
    rate = arguments.tokens / (time.perf_counter() - start)
    if dist.get_rank() == 0:
        print(text)
        if text != tokenizer.decode(generate(whole, prompt, arguments.tokens)):
            raise SystemExit("one process generates another text")
        print(f"{arguments.backend}: {rate:.1f} tokens a second, and the same text as one process")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
