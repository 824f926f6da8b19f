"""Trains a small network on scikit-learn's digits with DistributedDataParallel.

    plait run -n 2 -- python examples/train_digits.py plait
    torchrun --nproc-per-node 2 examples/train_digits.py gloo

This is ordinary PyTorch. The backend's name is all that differs.
"""

import argparse
import statistics
import time

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

TRAINING_IMAGES = 1472  # The other 325 are the test.


def train(backend: str, epochs: int) -> None:
    dist.init_process_group(backend)
    speaks = dist.get_rank() == 0

    torch.manual_seed(0)
    digits = load_digits()
    order = torch.randperm(len(digits.data))
    images = torch.tensor(digits.data, dtype=torch.float32)[order] / 16
    labels = torch.tensor(digits.target)[order]
    training = TensorDataset(images[:TRAINING_IMAGES], labels[:TRAINING_IMAGES])
    sampler: DistributedSampler[int] = DistributedSampler(training)
    batches = DataLoader(training, batch_size=32, sampler=sampler)

    network = nn.Sequential(
        nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10)
    )
    model = DistributedDataParallel(network)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

    step_times = []
    for epoch in range(epochs):
        sampler.set_epoch(epoch)
        total_loss = torch.zeros(())
        for x, y in batches:
            start = time.perf_counter()
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(x), y)
            loss.backward()
            optimizer.step()
            step_times.append(time.perf_counter() - start)
            total_loss += loss.detach()
        dist.all_reduce(total_loss)
        if speaks:
            mean_loss = total_loss.item() / (len(batches) * dist.get_world_size())
            print(f"{backend}: epoch {epoch + 1:2} of {epochs}, loss {mean_loss:.4f}", flush=True)

    with torch.no_grad():
        guesses = network(images[TRAINING_IMAGES:]).argmax(dim=1)
    accuracy = (guesses == labels[TRAINING_IMAGES:]).float().mean().item()
    if speaks:
        step_ms = 1000 * statistics.median(step_times)
        print(f"{backend}: test accuracy {accuracy:.1%}, {step_ms:.2f} ms a step (median)")
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("backend", nargs="?", default="plait", help="plait (default) or gloo")
    parser.add_argument("--epochs", type=int, default=12)
    arguments = parser.parse_args()
    train(arguments.backend, arguments.epochs)
