"""Plait's side of remote_work.py."""

import json
import time
from typing import Any

import numpy as np

import plait
from plait import ops
from remote_work import CHAIN, ITERATIONS, LARGE, SIDE, TENSORS, Works

W0, W1, PS = "/job:worker/task:0", "/job:worker/task:1", "/job:ps/task:0"


def chain(x: Any, length: int = CHAIN) -> Any:
    for _ in range(length):
        x = x + 1.0
    return x


def eager() -> Works:
    with plait.local_cluster(worker=2):
        zero = plait.tensor(np.float32(0))
        yield "an op and its value", lambda: (zero + 1.0).numpy(), 1, 1
        yield "an op of a chain", lambda: chain(zero).numpy(), CHAIN, CHAIN
        array = np.ones(LARGE, "float32")
        there = plait.tensor(array)
        yield "upload", lambda: plait.tensor(array)[-1].numpy(), 1, 1
        yield "fetch", lambda: there.numpy()[-1], 1, 1
        yield "copy", lambda: there.to(W1)[-1].numpy(), 1, 1


def matmul() -> Works:
    with plait.local_cluster(worker=1):
        for dtype in ("float32", "float64"):
            a, b = map(plait.tensor, np.ones((2, SIDE, SIDE), dtype))
            yield dtype, lambda a=a, b=b: ops.matmul(a, b)[-1][-1].numpy(), SIDE, 1  # type: ignore[misc]


def torch_chain() -> Works:
    import torch

    from plait.torch import to

    with plait.local_cluster(worker=1):
        zero = to(torch.zeros(()), W0)
        yield "an op and its value", lambda: (zero + 1.0).cpu(), 1, 1
        yield "an op of a chain", lambda: chain(zero).cpu(), CHAIN, CHAIN


def functions() -> Works:
    with plait.local_cluster(worker=2, ps=1):
        zero = plait.tensor(np.float32(0))
        with plait.device(PS):
            weights = [plait.Variable(np.ones(64, "float32")) for _ in range(TENSORS)]

        def both(x: Any) -> Any:
            with plait.device(W0):
                x = x + 1.0
            with plait.device(W1):
                return x + 1.0

        def pull() -> Any:
            with plait.device(W0):
                return ops.concat(weights).sum()

        def loop(x: Any) -> Any:
            return plait.while_loop(lambda y: y < 2 * ITERATIONS, both, x)

        two, looped, local = map(plait.function, (both, loop, chain))
        fused = plait.function(pull)
        yield "a call on two workers", lambda: two(zero).numpy(), 2, 1
        yield f"{TENSORS} tensors", lambda: fused().numpy(), 64 * TENSORS, 1
        yield "an iteration", lambda: looped(zero).numpy(), 2 * ITERATIONS, ITERATIONS
        yield "a node of a chain", lambda: local(zero).numpy(), CHAIN, CHAIN


def fusion() -> Works:
    with plait.local_cluster(worker=1, ps=1):
        with plait.device(PS):
            weights = [plait.Variable(np.ones(64, "float32")) for _ in range(TENSORS)]
        for fuse in (True, False):
            pull = plait.function(lambda: ops.concat(weights).sum(), fuse=fuse)
            with plait.device(W0):
                messages = pull.profile()[1].messages
                yield f"messages: {messages}", lambda pull=pull: pull().numpy(), 64 * TENSORS, 1  # type: ignore[misc]

        def circle(x: Any) -> Any:
            """200 values go to the other worker and back in each of 100 iterations."""

            def body(i: Any, *values: Any) -> Any:
                with plait.device(PS):
                    there = [value + 1.0 for value in values]
                return i + 1, *map(ops.identity, there)

            return plait.while_loop(lambda i, *_: i < 100, body, (0, *[x] * 200))[1:]

        zero = plait.tensor(np.float32(0))
        for fuse in (True, False):
            loop = plait.function(circle, fuse=fuse)
            with plait.device(W0):
                name = f"an iteration; messages: {loop.profile(zero)[1].messages / 101:.0f}"
                yield name, lambda loop=loop: loop(zero)[-1].numpy(), 100, 100  # type: ignore[misc]


def instantiation() -> Works:
    """The first call of a chain that changes worker every ten nodes, from its tracing on."""

    def hops(x: Any, nodes: int) -> Any:
        for hop in range(nodes // 10):
            with plait.device((W0, W1)[hop % 2]):
                x = chain(x, 10)
        return x

    with plait.local_cluster(worker=2):
        zero = plait.tensor(np.float32(0))
        plait.function(hops)(zero, 20).wait()
        for nodes in (1_000, 10_000, 100_000):
            began = time.perf_counter()
            if float(plait.function(hops)(zero, nodes)) != nodes:
                raise SystemExit("the chain gave a wrong sum")
            print(
                json.dumps(
                    {"work": f"{nodes:,} nodes", "median_us": (time.perf_counter() - began) * 1e6}
                )
            )
    yield from ()
