"""Trains on scikit-learn's digits with Hugging Face Accelerate, which asks for "gloo" on CPUs.

    plait run -n 2 --as-gloo -- python examples/accelerate_digits.py

Nothing here knows of Plait. Without --as-gloo the same script runs on Gloo.
"""

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split


def main() -> None:
    accelerator = Accelerator(cpu=True)
    set_seed(0)
    images, labels = load_digits(return_X_y=True)
    digits = TensorDataset(torch.tensor(images, dtype=torch.float32) / 16, torch.tensor(labels))
    training, test = (DataLoader(part, batch_size=32) for part in random_split(digits, [0.8, 0.2]))
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    model, optimizer, training, test = accelerator.prepare(model, optimizer, training, test)

    for epoch in range(5):
        for x, y in training:
            optimizer.zero_grad()
            accelerator.backward(nn.functional.cross_entropy(model(x), y))
            optimizer.step()
        with torch.no_grad():
            hits = [accelerator.gather_for_metrics(model(x).argmax(1) == y) for x, y in test]
        accelerator.print(f"epoch {epoch + 1}: test accuracy {torch.cat(hits).float().mean():.1%}")
    accelerator.end_training()


if __name__ == "__main__":
    main()
