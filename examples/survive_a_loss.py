"""Trains on scikit-learn's digits while a rank dies and returns.

    plait run -n 3 --respawn -- python examples/survive_a_loss.py

It is a DDP script with five changed lines, which are marked. One rank kills itself to stand for a
crash. The others go on at once, and give it the model when the launcher has started it again.
"""

import argparse
import os
import signal
import time

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import plait.torch  # 1

TRAINING_IMAGES, EPOCHS = 1472, 20


def main(victim: int) -> None:
    # Slow preparations come first: from the moment that a rank joins, the others wait for it.
    torch.manual_seed(0)
    digits = load_digits()
    order = torch.randperm(len(digits.data))
    images = torch.tensor(digits.data, dtype=torch.float32)[order] / 16
    labels = torch.tensor(digits.target)[order]
    training = TensorDataset(images[:TRAINING_IMAGES], labels[:TRAINING_IMAGES])
    network = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))

    dist.init_process_group("plait")  # 2
    model = plait.torch.Elastic(network)  # 3: it was DistributedDataParallel(network)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    loader = DataLoader(training, batch_size=32, sampler=DistributedSampler(training))
    doomed = dist.get_rank() == victim and not plait.torch.newcomers()

    for epoch in model.epochs(EPOCHS, optimizer):  # 4: it was range(EPOCHS)
        for x, y in model.batches(loader):  # 5: it was loader
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()
            if doomed and epoch == 2:
                os.kill(os.getpid(), signal.SIGKILL)
            if dist.get_world_size() < int(os.environ["WORLD_SIZE"]):
                time.sleep(0.25)  # So small a job would be over before the rank is back.

    guesses = network(images[TRAINING_IMAGES:]).argmax(dim=1)
    accuracy = (guesses == labels[TRAINING_IMAGES:]).float().mean()
    if dist.get_rank() == 0:
        print(f"finished on {dist.get_world_size()} ranks, with test accuracy {accuracy:.1%}")
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--victim", type=int, default=0, help="the rank that dies (default 0)")
    main(parser.parse_args().victim)
