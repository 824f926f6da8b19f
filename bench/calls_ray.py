"""calls_work.py on an actor of Ray's. With the argument "far", that is on a second node.

Ray has no autograd, so its pass is written out in NumPy, which costs less.
"""

import os
import sys
from typing import Any

import numpy as np

from calls_work import BATCH, BURST, GRADIENT, NAMES, WIDTH
from remote_work import LARGE, measure

os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # Its address is then loopback's.

import ray
from ray.cluster_utils import Cluster


class Worker:
    def __init__(self) -> None:
        self.weight = np.ones((WIDTH, WIDTH), "float32")

    def add(self, a: int, b: int) -> int:
        return a + b

    def last_of(self, array: Any) -> float:
        return float(array[-1])

    def forward(self, x: Any) -> Any:
        self.x = x
        return x @ self.weight.T

    def backward(self, gradient: Any) -> Any:
        self.gradient = gradient.T @ self.x
        return gradient @ self.weight


def main() -> None:
    far = sys.argv[1:] == ["far"]
    cluster = Cluster()
    cluster.add_node(num_cpus=2, include_dashboard=False, resources={"actor": 0 if far else 1})
    if far:
        cluster.add_node(num_cpus=2, resources={"actor": 1})
    ray.init(cluster.address, log_to_driver=False, _node_ip_address="127.0.0.1")
    actor, own = ray.remote(Worker).options(resources={"actor": 1}).remote(), Worker()
    large, x = np.ones(LARGE, "float32"), np.ones((BATCH, WIDTH), "float32")

    def burst() -> Any:
        return sum(ray.get([actor.add.remote(number, 1) for number in range(BURST)]))

    def step() -> Any:
        output = ray.get(actor.forward.remote(own.forward(x)))
        own.backward(ray.get(actor.backward.remote(np.ones_like(output))))
        return own.gradient.sum()

    measure(NAMES[0], lambda: ray.get(actor.add.remote(1, 2)), 3, 1)
    measure(NAMES[1], burst, BURST * (BURST + 1) // 2, BURST)
    measure(NAMES[2], lambda: ray.get(actor.last_of.remote(large)), 1, 1)
    measure(NAMES[3], step, GRADIENT, 1)
    ray.shutdown()
    cluster.shutdown()


if __name__ == "__main__":
    main()
