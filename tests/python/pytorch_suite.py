"""PyTorch's own distributed tests, imported from its wheel and run on three ranks.

They ask for "gloo", and get Plait unless PLAIT_AS_GLOO=0. `./dev test pytorch` runs them all.
"""

import multiprocessing
import os

os.environ.update(BACKEND="gloo", WORLD_SIZE="3", OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")
os.environ.setdefault("PLAIT_AS_GLOO", "1")

import pytest
import torch._dynamo  # noqa: F401  (Each rank would import it again.)
from torch.testing._internal.distributed import distributed_test as suite

# The tests that pass on Gloo and cannot here. docs/gloo.md lists them too.
GLOO_ONLY = dict.fromkeys(
    [
        "test_monitored_barrier_gloo",
        "test_monitored_barrier_gloo_rank_0_timeout",
        "test_monitored_barrier_gloo_subgroup",
    ],
    "asserts Gloo's wording of the error",
) | {"test_ddp_logging_data_cpu": "asserts the backend's type and Gloo's number of threads"}


class TestOnThreeRanks(suite.TestDistBackend, suite.DistributedTest._DistTestBase):
    def setUp(self):
        if self._testMethodName in GLOO_ONLY and os.environ["PLAIT_AS_GLOO"] == "1":
            pytest.skip(GLOO_ONLY[self._testMethodName])
        super().setUp()
        # Spawning would spend ten seconds a test on imports.
        self._start_processes(multiprocessing.get_context("fork").Process)
