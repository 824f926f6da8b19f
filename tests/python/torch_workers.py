"""Helpers for the tests of PyTorch's tensors and modules on workers."""

import os
import signal
from contextlib import contextmanager

import torch
from torch.utils._pytree import tree_map_only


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
