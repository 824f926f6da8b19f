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
PYTORCH_ONLY = {
    "looks at PyTorch's own send and receive nodes, through private names": (
        "(no_)?graph_.*|(rpc|remote)_complex_args.*|clean_context_during_backward"
    ),
    "tests a private function of PyTorch's implementation": (
        "all_gather_timeout|disable_gil_profiling|duplicate_name|py_nested_pickle|use_rpc_pickler"
        "|register_rpc_backend_and_set_and_start_rpc_backend|rref_context_debug_info|rref_leak"
        "|rref_type_(non_)?blocking|server_process_global_profiler|shutdown_errors"
        "|send_remote_module_over_the_wire|build_rpc_profiling_key"
    ),
    "asserts the warning that RPC is deprecated": "init_rpc_twice",
    "asserts that backward hangs if a result is unused": "backward_unused_send_function",
}


def lend_private_names():
    """Those that the tests import, or use in passing."""
    from torch.distributed.nn.api import remote_module

    from plait.torch.rpc import _pickling, _state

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
    rpc.autograd._get_max_id = lambda: (rpc.get_worker_info().id + 1 << 48) - 1
    rpc.internal.serialize = _pickling.pack
    rpc.internal._build_rpc_profiling_key = "rpc_{0.value}#{1}({2} -> {3})".format
    rpc.RRef._get_profiling_future = rpc.RRef._get_future
    for module, names in {
        rpc.api: [
            "_delete_all_user_and_unforked_owner_rrefs",
            "_set_and_start_rpc_agent",
            "_use_rpc_pickler",
        ],
        rpc.internal: ["_internal_rpc_pickler", "PythonUDF"],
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
