"""TensorFlow's side of remote_work.py. Folding is off, so that every node runs."""

import contextlib
import json
import socket
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context

from remote_work import CHAIN, ITERATIONS, LARGE, TENSORS, Works

W0, W1, PS = "/job:worker/task:0", "/job:worker/task:1", "/job:ps/task:0"


@contextlib.contextmanager
def cluster(**counts: int) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        with contextlib.ExitStack() as probes:

            def free() -> str:
                probe = probes.enter_context(socket.create_server(("127.0.0.1", 0)))
                return f"127.0.0.1:{probe.getsockname()[1]}"

            jobs = {job: [free() for _ in range(count)] for job, count in counts.items()}
        for job, count in counts.items():
            for task in range(count):
                command = [sys.executable, __file__, json.dumps(jobs), job, str(task)]
                stack.callback(stack.enter_context(subprocess.Popen(command)).kill)
        # Folding, and what else would merge or drop the nodes of a chain.
        passes = ("constant_folding", "arithmetic_optimization", "remapping")
        tf.config.optimizer.set_experimental_options(dict.fromkeys(passes, False))
        tf.config.experimental_connect_to_cluster(
            tf.train.ClusterSpec(jobs), make_master_device_default=False
        )
        yield
        sys.stdout.flush()


def chain(x: Any, one: Any) -> Any:
    for _ in range(CHAIN):
        x = tf.raw_ops.AddV2(x=x, y=one)
    return x


def eager() -> Works:
    with cluster(worker=2), tf.device(W0):
        zero, one = tf.identity(0.0), tf.identity(1.0)
        yield "an op and its value", lambda: tf.raw_ops.AddV2(x=zero, y=one).numpy(), 1, 1
        with context.execution_mode(context.ASYNC):
            yield "an op of a chain", lambda: chain(zero, one).numpy(), CHAIN, CHAIN
        array = np.ones(LARGE, "float32")

        def upload() -> Any:
            with tf.device("/job:localhost"):
                local = tf.constant(array)
            return tf.identity(local)

        def copy() -> Any:
            # A new handle each time, since TensorFlow keeps the copies that it has made of one.
            fresh = tf.identity(there)
            with tf.device(W1):
                return tf.identity(fresh)[-1].numpy()

        there = upload()
        yield "upload", lambda: upload()[-1].numpy(), 1, 1
        yield "fetch", lambda: tf.identity(there).numpy()[-1], 1, 1
        yield "copy", copy, 1, 1


def functions() -> Works:
    with cluster(worker=2, ps=1):
        with tf.device(PS):
            weights = [tf.Variable(np.ones(64, "float32")) for _ in range(TENSORS)]

        def both(x: Any) -> Any:
            with tf.device(W0):
                x = x + 1.0
            with tf.device(W1):
                return x + 1.0

        def pull() -> Any:
            with tf.device(W0):
                return tf.reduce_sum(tf.concat(weights, 0))

        def loop(x: Any) -> Any:
            return tf.while_loop(lambda y: y < 2 * ITERATIONS, lambda y: [both(y)], [x])[0]

        two, pulled, looped, local = (
            tf.function(f, autograph=False) for f in (both, pull, loop, chain)
        )
        with tf.device(W0):
            zero, one = tf.identity(0.0), tf.identity(1.0)
            yield "a call on two workers", lambda: two(zero).numpy(), 2, 1
            yield f"{TENSORS} tensors", lambda: pulled().numpy(), 64 * TENSORS, 1
            yield "an iteration", lambda: looped(zero).numpy(), 2 * ITERATIONS, ITERATIONS
            yield "a node of a chain", lambda: local(zero, one).numpy(), CHAIN, CHAIN


if __name__ == "__main__":
    spec = tf.train.ClusterSpec(json.loads(sys.argv[1]))
    tf.distribute.Server(spec, job_name=sys.argv[2], task_index=int(sys.argv[3])).join()
