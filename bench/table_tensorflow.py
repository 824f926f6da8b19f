"""TensorFlow's side of the case "tables": ParameterServerStrategy, with one worker and two servers.

The batches are in variables on the worker, so that no input pipeline is timed.
"""

import contextlib
import json
import socket
import subprocess
import sys
from typing import Any

import numpy as np
import tensorflow as tf

from table_work import HIDDEN, RATE, ROWS, TABLES, WIDTH, batches, time_steps


def train(jobs: dict[str, list[str]]) -> None:
    resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(
        tf.train.ClusterSpec(jobs), rpc_layer="grpc"
    )
    strategy = tf.distribute.ParameterServerStrategy(resolver)
    coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)

    def weight(*shape: int) -> tuple[Any, Any]:
        value = tf.Variable(lambda: tf.random.uniform(shape, -0.05, 0.05))
        with strategy.extended.colocate_vars_with(value):
            return value, tf.Variable(lambda: tf.zeros(shape))

    with strategy.scope():
        tables = [weight(ROWS, WIDTH) for _ in range(TABLES)]
        dense = [weight(TABLES * WIDTH, HIDDEN), weight(HIDDEN, 1)]
    with tf.device("/job:worker/task:0"):
        ids, labels = map(tf.Variable, batches())

    def on_worker(number: Any) -> Any:
        uniques = [tf.unique(own) for own in tf.unstack(tf.gather(ids, number))]
        rows = [tf.gather(value, it.y) for (value, _), it in zip(tables, uniques, strict=True)]
        layers = [tf.identity(value) for value, _ in dense]
        with tf.GradientTape() as tape:
            tape.watch([rows, layers])
            x = tf.concat([tf.gather(r, it.idx) for r, it in zip(rows, uniques, strict=True)], 1)
            scores = (tf.nn.relu(x @ layers[0]) @ layers[1])[:, 0]
            each = tf.nn.sigmoid_cross_entropy_with_logits(tf.gather(labels, number), scores)
            loss = tf.reduce_mean(each)
        of_rows, of_layers = tape.gradient(loss, [rows, layers])
        rule = {"lr": RATE, "epsilon": 1e-10}
        for (value, sums), gradient, it in zip(tables, of_rows, uniques, strict=True):
            tf.raw_ops.ResourceSparseApplyAdagradV2(
                var=value.handle,
                accum=sums.handle,
                grad=tf.convert_to_tensor(gradient),
                indices=it.y,
                **rule,
            )
        for (value, sums), gradient in zip(dense, of_layers, strict=True):
            tf.raw_ops.ResourceApplyAdagradV2(
                var=value.handle, accum=sums.handle, grad=gradient, **rule
            )
        return loss

    step = tf.function(lambda number: strategy.run(on_worker, (number,)), autograph=False)
    time_steps(lambda n: float(coordinator.schedule(step, (tf.constant(np.int32(n)),)).fetch()))


def main() -> None:
    with contextlib.ExitStack() as stack:
        with contextlib.ExitStack() as probes:
            ports = [probes.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(3)]
            addresses = [f"127.0.0.1:{port.getsockname()[1]}" for port in ports]
        jobs = {"worker": addresses[:1], "ps": addresses[1:]}
        for job, task in (("worker", 0), ("ps", 0), ("ps", 1)):
            command = [sys.executable, __file__, json.dumps(jobs), job, str(task)]
            stack.callback(stack.enter_context(subprocess.Popen(command)).kill)
        train(jobs)


if __name__ == "__main__":
    if len(sys.argv) == 1:
        main()
    else:
        spec = tf.train.ClusterSpec(json.loads(sys.argv[1]))
        tf.distribute.Server(spec, job_name=sys.argv[2], task_index=int(sys.argv[3])).join()
