"""Trains on scikit-learn's digits, loses a rank on the way, and finishes without it.

    plait run -n 3 --keep-going -- python examples/survive_a_loss.py

One rank kills itself to stand for a crash, so the launcher reports that rank at the end.
"""

import argparse
import os
import signal

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import plait.torch

TRAINING_IMAGES, BATCH, STEPS = 1472, 96, 200


def main(victim: int) -> None:
    dist.init_process_group("plait")
    doomed = dist.get_rank() == victim
    torch.manual_seed(0)
    digits = load_digits()
    order = torch.randperm(len(digits.data))
    images = torch.tensor(digits.data, dtype=torch.float32)[order] / 16
    labels = torch.tensor(digits.target)[order]
    network = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
    optimizer = torch.optim.SGD(network.parameters(), lr=0.5)

    step = torch.zeros((), dtype=torch.int64)
    while True:
        try:
            # One rank may have finished a step that another has not, so all start from rank 0's
            # weights and step. An optimizer with state would need that sent as well.
            model = DistributedDataParallel(network)
            dist.broadcast(step, src=0)
            while step < STEPS:
                if doomed and step == STEPS // 2:
                    os.kill(os.getpid(), signal.SIGKILL)
                draw = torch.Generator().manual_seed(int(step))
                batch = torch.randint(TRAINING_IMAGES, (BATCH,), generator=draw)
                share = batch.tensor_split(dist.get_world_size())[dist.get_rank()]
                optimizer.zero_grad()
                nn.functional.cross_entropy(model(images[share]), labels[share]).backward()
                optimizer.step()
                step += 1
            break
        except RuntimeError as error:  # Out of a backward pass, PyTorch keeps only the message.
            print(f"step {step}: {error}")
            size = dist.get_world_size()
            if plait.torch.shrink().size() == size:
                raise  # Nobody is missing, so trying again would not help.
        model = None  # type: ignore[assignment]  # Its hooks on the network go with it.

    guesses = network(images[TRAINING_IMAGES:]).argmax(dim=1)
    accuracy = (guesses == labels[TRAINING_IMAGES:]).float().mean()
    if dist.get_rank() == 0:
        print(f"finished on {dist.get_world_size()} ranks, with test accuracy {accuracy:.1%}")
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--victim", type=int, default=0, help="the rank that dies (default 0)")
    main(parser.parse_args().victim)
