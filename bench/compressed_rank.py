"""One rank that trains two models with each compression. Rank 0 prints their final losses."""

import json
import sys
from collections.abc import Callable
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch import Tensor, nn

import plait.torch

CONTEXT, WIDTH = 64, 96
Task = tuple[nn.Module, torch.optim.Optimizer, Tensor, Tensor]  # With all inputs and targets.


def digits() -> Task:
    data = load_digits()
    network = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
    optimizer = torch.optim.SGD(network.parameters(), lr=0.1, momentum=0.9)
    return network, optimizer, torch.tensor(data.data).float() / 16, torch.tensor(data.target)


class LanguageModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.letters, self.places = nn.Embedding(128, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        layer = nn.TransformerEncoderLayer(
            WIDTH, 4, 4 * WIDTH, 0, batch_first=True, norm_first=True
        )
        self.layers = nn.TransformerEncoder(layer, 2, nn.LayerNorm(WIDTH), False)
        self.head = nn.Linear(WIDTH, 128)

    def forward(self, text: Tensor) -> Tensor:
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT)
        hidden = self.layers(self.letters(text) + self.places.weight, mask, is_causal=True)
        scores: Tensor = self.head(hidden).transpose(1, 2)
        return scores


def language() -> Task:
    """It learns the letters of Python's own manual."""
    text = " ".join("".join(topics.values()).split()).encode("ascii", "replace")
    rows = torch.tensor(list(text)).unfold(0, CONTEXT + 1, CONTEXT)
    network = LanguageModel()
    return network, torch.optim.AdamW(network.parameters(), 2e-3), rows[:, :-1], rows[:, 1:]


def final_loss(task: Callable[[], Task], compression: str, steps: int) -> float:
    torch.manual_seed(0)
    network, optimizer, inputs, targets = task()
    model = nn.parallel.DistributedDataParallel(network)
    if compression != "none":
        model.register_comm_hook(*plait.torch.compression(compression))  # type: ignore[arg-type]
    decay = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.01, steps)
    for _ in range(steps):
        share = torch.randint(len(inputs), (dist.get_world_size(), 8))[dist.get_rank()]
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs[share]), targets[share]).backward()
        optimizer.step()
        decay.step()
    with torch.no_grad():
        return float(nn.functional.cross_entropy(network(inputs[:2000]), targets[:2000]))


def main(steps: int, names: list[str]) -> None:
    dist.init_process_group("plait")
    for name in names:
        task = {"digits": digits, "language": language}[name]
        losses = {it: final_loss(task, it, steps) for it in ("none", "bfloat16", "int8")}
        if dist.get_rank() == 0:
            print(json.dumps({"model": name, **losses}))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
