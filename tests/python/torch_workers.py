"""Helpers for the tests of PyTorch's tensors and modules on workers."""

import copy
import os
import signal
from contextlib import contextmanager

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from plait.torch import function


class Of(nn.Module):
    """Runs `body(self, ...)`, with these as its attributes."""

    def __init__(self, body, **members):
        super().__init__()
        self.body = body
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, *args, **kwargs):
        return self.body(self, *args, **kwargs)


def mlp():
    return nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 2))


def split(local, devices):
    return function(copy.deepcopy(local), devices)


@contextmanager
def frozen(cluster, *tasks):
    """Whatever waits for one of them inside this block fails."""
    pids = [row["pid"] for task, row in cluster.stats().items() if task in tasks or not tasks]
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        for pid in pids:
            os.kill(pid, signal.SIGCONT)


def same(remote, local, tolerance=1e-5):
    fetched = tree_map_only(torch.Tensor, lambda x: x.detach().cpu(), remote)
    torch.testing.assert_close(fetched, local, rtol=tolerance, atol=tolerance)
