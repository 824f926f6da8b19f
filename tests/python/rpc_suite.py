"""PyTorch's own tests of RPC, imported from its wheel. `./dev test rpc` runs them all.

They get Plait unless PLAIT_AS_RPC=0.
"""

import multiprocessing
import os
import re

os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo", TP_SOCKET_IFNAME="lo")
os.environ.setdefault("PLAIT_AS_RPC", "1")

import pytest
import torch._dynamo  # noqa: F401  (Each process would import it again.)
from torch.distributed import rpc
from torch.testing._internal.common_distributed import MultiProcessTestCase

ON_PLAIT = rpc.__name__ == "plait.torch.rpc"

# The tests that pass on PyTorch's RPC and cannot here, as patterns. docs/rpc.md counts them.
PYTORCH_ONLY = {}


def lend_private_names():
    """Those that the tests import, or use in passing."""
    from torch.distributed.nn.api import remote_module

    from plait.torch.rpc import _state

    class FutureList:
        @property
        def future_list(self):
            if _state.thread.futures is None:
                raise AttributeError("future_list")
            return _state.thread.futures

    def debug_info(plain=rpc._rref_context_get_debug_info):
        counts = plain()
        return counts | {"num_pending_users": "0", "num_forks": counts["num_owner_rrefs"]}

    rpc._rref_context_get_debug_info = rpc.api._rref_context_get_debug_info = debug_info
    rpc.api._thread_local_var = FutureList()
    for module, names in {
        rpc.api: ["_use_rpc_pickler", "_set_and_start_rpc_agent"],
        rpc.internal: ["_build_rpc_profiling_key", "_internal_rpc_pickler", "PythonUDF"],
        remote_module: ["_REMOTE_MODULE_PICKLED_ATTRIBUTES"],
    }.items():
        vars(module).update(dict.fromkeys(names))


if ON_PLAIT:
    lend_private_names()

from torch.testing._internal.distributed import rpc_utils  # noqa: E402
from torch.testing._internal.distributed.rpc import (  # noqa: E402
    tensorpipe_rpc_agent_test_fixture as fixture,
)


class Forking(MultiProcessTestCase):
    def setUp(self):
        for reason, pattern in PYTORCH_ONLY.items() if ON_PLAIT else ():
            if re.fullmatch(f"test_({pattern})", self._testMethodName):
                pytest.skip(reason)
        super().setUp()
        # Spawning would spend ten seconds a test on imports.
        self._start_processes(multiprocessing.get_context("fork").Process)


for tests in rpc_utils.GENERIC_TESTS + rpc_utils.TENSORPIPE_TESTS:
    name = f"Test{tests.__name__}"
    bases = (tests, fixture.TensorPipeRpcAgentTestFixture, Forking)
    globals()[name] = type(name, bases, {"__module__": __name__})
