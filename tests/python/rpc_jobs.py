"""For the tests of plait.torch.rpc: starting a group, and functions that its workers can call."""

import os
import time

from jobs import wait_until
from plait.torch import rpc

kept = {}  # What a worker holds on to between calls.


def join(fixed=True, **options):
    """Rank N is the worker "wN"."""
    rank = int(os.environ["RANK"])
    size = int(os.environ["WORLD_SIZE"]) if fixed else None
    rpc.init_rpc(f"w{rank}", None, rank, size, rpc.TensorPipeRpcBackendOptions(**options))
    return rank


def same(value):
    return value


def keep(name, value):
    kept[name] = value


def sleep_forever(*_):
    time.sleep(1e6)


def counts():
    info = rpc._get_debug_info()
    names = ("num_owner_rrefs", "num_user_rrefs", "num_autograd_contexts", "agent.loans")
    return {name: int(info[name]) for name in names if int(info[name])}


def becomes_empty(*workers):
    for worker in workers:
        wait_until(lambda worker=worker: not rpc.rpc_sync(worker, counts))
