"""Ray's side of remote_work.py. A worker is an actor, which keeps its values to itself."""

import os
from typing import Any

import numpy as np

from remote_work import CHAIN, LARGE, Works

os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # Its address is then loopback's.

import ray


class Worker:
    def __init__(self) -> None:
        self.zero = self.x = np.float32(0)

    def one(self) -> Any:
        return self.zero + np.float32(1)

    def increment(self, first: bool) -> None:
        self.x = (self.zero if first else self.x) + np.float32(1)

    def value(self) -> Any:
        return self.x

    def keep(self, array: Any) -> Any:
        self.array = array
        return array[-1]

    def kept(self) -> Any:
        return self.array


def eager() -> Works:
    ray.init(num_cpus=2, include_dashboard=False, log_to_driver=False, _node_ip_address="127.0.0.1")
    first, second = (ray.remote(Worker).remote() for _ in range(2))

    def chain() -> Any:
        """An actor runs its calls in order, which is quicker than passing references along."""
        for number in range(CHAIN):
            first.increment.remote(number == 0)
        return ray.get(first.value.remote())

    yield "an op and its value", lambda: ray.get(first.one.remote()), 1, 1
    yield "an op of a chain", chain, CHAIN, CHAIN
    array = np.ones(LARGE, "float32")
    yield "upload", lambda: ray.get(first.keep.remote(array)), 1, 1
    yield "fetch", lambda: ray.get(first.kept.remote())[-1], 1, 1
    yield "copy", lambda: ray.get(second.keep.remote(first.kept.remote())), 1, 1
    ray.shutdown()
