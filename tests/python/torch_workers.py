"""Workers for the tests of PyTorch's tensors and modules."""

import os
import signal
from contextlib import contextmanager

import pytest
import torch
from torch.utils._pytree import tree_map_only

import plait
import plait.torch
from workers import becomes_empty


@pytest.fixture(scope="module")
def two_workers():
    """Tests share them, since each takes a second to load PyTorch."""
    with pytest.MonkeyPatch.context() as environment:
        environment.setenv("OMP_NUM_THREADS", "1")
        cluster = plait.local_cluster(worker=2)
    with cluster:
        yield cluster


@pytest.fixture
def pair(two_workers, request):
    """The same, and they must be empty after the test."""
    torch.manual_seed(0)
    failures = request.session.testsfailed
    yield two_workers
    torch.manual_seed(0)  # This drops the generator's state, which a worker may hold.
    if request.session.testsfailed == failures:
        becomes_empty(two_workers)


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
