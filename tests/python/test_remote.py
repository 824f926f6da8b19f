"""The streaming queue, poison and lifetime, on healthy workers."""

import contextlib
import inspect
import os
import re
import signal
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import plait
from jobs import PATIENCE, run, wait_until
from plait import ops
from workers import PS, W0, W1, becomes_empty, leftovers, on, plugin, variable_on


def test_handles_come_at_once_and_values_later(cluster, latch):
    w = variable_on(PS, np.eye(2) * 2, "float32")
    with plait.device(W0):
        y = ops.matmul(latch.gate(plait.tensor([[1, 2]], "float32")), w) + 1.0
    moved = y.to(W1)
    assert (moved.dtype, moved.device, moved.done()) == ("float32", f"{W1}/device:CPU:0", False)
    with pytest.raises(plait.WaitTimeoutError):
        moved.numpy(timeout=0.01)
    latch.open()
    assert moved.shape == (1, 2)
    assert moved.numpy(timeout=PATIENCE).tolist() == [[3, 5]]


def test_partial_names_are_completed(cluster):
    assert plait.tensor(1).device == f"{W0}/device:CPU:0"
    with plait.device("/job:worker/task:1"), plait.device("cpu:1"):
        x = plait.tensor(1)
    assert x.device == (x + 1).device == f"{W1}/device:CPU:1"
    assert x.to("/job:worker").device == x.device
    assert x.to("/device:CPU:0").device == f"{W1}/device:CPU:0"
    v = variable_on(PS, [1, 2])
    with plait.device(W1):
        assert v.assign_add(x).device == v[0].device == f"{PS}/device:CPU:0"
    assert len(cluster.devices) == 6
    with pytest.raises(plait.OpError, match=f'no device "/job:wroker/task:1"; did you mean "{W1}'):
        on("/job:wroker/task:1", 1).wait()
    with pytest.raises(plait.ArgumentError, match='because of "worker"'):
        on("worker", 1)


@pytest.mark.parametrize("size", [0, 1, 1024, 1025, 65536, 65537, 262144, 262145, 5_000_003])
def test_a_tensor_of_any_size_goes_there_and_back(cluster, size):
    data = np.random.default_rng(size).integers(256, size=2 * size, dtype="uint8")
    expected = data[::2].copy()
    x = on(W0, data[::2])
    data[:] = 0  # The upload has taken its copy.
    fetched = x.to(W1).to(PS).numpy()
    np.testing.assert_array_equal(fetched, expected)
    fetched[:] = 0
    np.testing.assert_array_equal(x.numpy(), expected)
    # Only the end of a plug-in's op tells its size.
    np.testing.assert_array_equal(ops.run("count", x)[0].numpy(), expected)


def test_a_tensor_above_two_gigabytes():
    size = 2**31 + 12345
    with plait.local_cluster(worker=2):
        data = np.zeros(size, "uint8")
        data[[0, 2**31, -1]] = 1, 2, 3
        back = on(W0, data).to(W1).numpy()
        assert back[[0, 2**31, -1]].tolist() == [1, 2, 3]
        assert np.count_nonzero(back) == 3


def test_a_copy_does_not_need_the_client(latch):
    """The program is stopped before the value exists, and the other worker still gets it."""
    code = f"""
import os, signal, subprocess, plait
with plait.local_cluster(worker=2, plugins=[{str(plugin())!r}]) as cluster:
    x = plait.ops.run("gate", plait.ops.zeros(1_000_000), path={str(latch.path)!r}).to({W1!r})
    y = plait.ops.run("hold", x, path={str(latch.path)!r} + "2")
    cluster.stats()
    script = 'kill -STOP $1; touch $0; until test -e ${{0}}2.begun; do sleep 0.01; done; '
    script += 'touch ${{0}}2; kill -CONT $1'
    command = ["sh", "-c", script, {str(latch.path)!r}, str(os.getpid())]
    subprocess.run(["timeout", "{PATIENCE}", *command], check=True)
    print(y.shape)
"""
    assert run(sys.executable, "-c", code).out == "(1000000,)\n"


def test_an_input_on_another_worker_is_copied_once(cluster):
    x = on(PS, np.arange(4))
    with plait.device(W1):
        assert [int((x * n).sum()) for n in range(3)] == [0, 6, 12]
    assert cluster.stats()[PS]["messages_sent"] == 1


def test_an_op_that_waits_delays_only_what_depends_on_it(cluster, latch):
    v, other = variable_on(W0, 1), variable_on(W0, 1)
    before = v.read()
    v.assign(latch.gate(on(W1, 10)))
    v.assign_add(1)
    after = v * 2
    other += 5
    assert (int(before), int(other), int(ops.ones((400, 400)).sum())) == (1, 6, 160_000)
    assert not after.done()
    v.assign(0)
    latch.open()
    assert (int(after), int(v), int(before)) == (22, 0, 1)


def test_large_ops_run_as_if_one_by_one():
    """All the fills could run before the first add, and would then pass the limit."""
    with plait.local_cluster(worker=1, memory_limit=20 << 20):
        total = ops.zeros(1 << 20)
        for _ in range(50):
            total = total + ops.ones(1 << 20)
        assert float(total[0]) == 50
        with pytest.raises(plait.OpError, match="memory limit is 20971520"):
            on(W0, np.zeros(30 << 20, "uint8")).wait()
        assert float(total[1]) == 50


def test_poison_spreads_with_the_first_error_and_its_line(cluster, latch):
    x = latch.gate(on(W0, [1, 2]))
    bad, line = x // [1, 0], inspect.currentframe().f_lineno
    with plait.device(W1):
        far = ops.exp(bad + 1).to(PS)
        good = x + 1
    latch.open()
    words = (
        rf"floor_divide on {W0}/device:CPU:0, issued at .*test_remote.py:{line}, failed: integer"
    )
    for handle in (far, bad, far * 2, *ops.all_reduce([bad, good])):
        for read in (handle.numpy, handle.wait, lambda handle=handle: handle.shape):
            with pytest.raises(plait.OpError, match=words) as caught:
                read()
            assert (caught.value.task, caught.value.derived) == (W0, False)
    assert good.numpy().tolist() == [2, 3]
    del caught


def test_a_failed_update_changes_nothing_and_is_not_silent(cluster, capfd):
    v = variable_on(PS, np.zeros(3))
    v.scatter_add([0, 3], [1.0, 1.0])
    v.assign_add(2)
    assert v.numpy().tolist() == [2, 2, 2]
    with pytest.raises(plait.OpError, match=r"scatter_add .* index 3 is out of range"):
        cluster.sync()
    cluster.sync()


def test_a_sync_that_timed_out_swallows_nothing(cluster, latch):
    variable_on(PS, [0]).scatter_add(latch.gate(5), 1)
    with pytest.raises(plait.WaitTimeoutError):
        cluster.sync(timeout=0.01)
    latch.open()
    with pytest.raises(plait.OpError, match="index 5"):
        cluster.sync()


def test_uploads_do_not_pile_up_behind_a_slow_consumer(latch):
    with plait.local_cluster(worker=1, memory_limit=600 << 20, plugins=[plugin()]) as cluster:
        batch = np.ones(16 << 20, "float32")
        totals = [latch.gate(np.float32(0))]

        def feed():
            for _ in range(16):
                totals.append((plait.tensor(batch) + totals.pop())[0])

        thread = threading.Thread(target=feed)
        thread.start()
        wait_until(lambda: cluster.stats()[W0]["live_bytes"] >= 2 * batch.nbytes)
        thread.join(1)
        assert thread.is_alive()
        latch.open()
        thread.join()
        assert float(totals[0]) == 16


def test_an_update_that_nobody_looks_at_warns():
    code = "import plait\nv = plait.Variable([1])\nv.scatter_add(1, 1)\nprint(v.numpy())"
    outcome = run(sys.executable, "-c", code)
    assert (outcome.code, outcome.out) == (0, "[1]\n")
    assert re.search("an update has failed.*scatter_add.*:3, failed", outcome.err)


@pytest.mark.parametrize("blocker", ["gate", "hold"])
def test_cancelling_poisons_what_follows_and_a_late_result_revives_nothing(cluster, latch, blocker):
    x = on(W0, 1)
    x.wait()
    slow = getattr(latch, blocker)(x)
    later = slow.to(W1) + 1
    latch.reached()
    slow.cancel()
    x.cancel()  # It has ended, so this does nothing.
    latch.open()
    cluster.stats()
    for handle in (slow, later, slow + 1):
        with pytest.raises(plait.CancelledError, match=rf"{blocker} on {W0}.* it was cancelled"):
            handle.numpy()
    assert int(x + 1) == 2


def test_an_op_cancelled_before_it_starts_never_runs(cluster, latch):
    v = variable_on(W0, 1)
    x = latch.gate(on(W1, 5))
    v.assign(x).cancel()
    copy = x.to(PS)
    copy.cancel()
    assert int(v) == 1
    latch.open()
    assert (int(x), int(v)) == (5, 1)
    with pytest.raises(plait.CancelledError, match="copy on /job:ps"):
        copy.wait()


def test_a_deadline_names_the_op_and_the_worker(cluster, latch):
    x = on(W1, 1)
    with plait.deadline(0.05):
        late = latch.gate(x)
    with pytest.raises(plait.DeadlineError, match=rf"gate .* 0.05 s passed .* {W1} \(host .*, pid"):
        (late + 1).numpy()
    assert int(x + 1) == 2
    slow = latch.gate(x)
    with plait.deadline(0.05), plait.device(W0), pytest.raises(plait.DeadlineError) as caught:
        (slow + 1).wait()
    assert caught.value.task == W1
    slow.cancel()


def test_op_timeout_is_the_default_deadline(latch):
    with plait.local_cluster(worker=1, op_timeout=0.05, plugins=[plugin()]):
        for _ in range(2):
            with pytest.raises(plait.DeadlineError, match=r"deadline of 0\.05 s"):
                latch.gate(1).wait()


def test_ctrl_c_ends_the_wait_and_not_the_op(cluster, latch):
    y = latch.gate(on(W0, 4))
    with pytest.raises(KeyboardInterrupt):  # noqa: PT012  (The signal may come before the wait.)
        threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
        y.numpy()
    latch.open()
    assert int(y) == 4


def test_dropping_the_last_reference_frees_the_tensor(cluster, latch):
    x = on(W0, np.zeros(1000))
    x.wait()
    assert leftovers(cluster) == {(W0, "live_tensors"): 1, (W0, "live_bytes"): 8000}
    # The release must not overtake the op that still needs it.
    y = x + latch.gate(on(W1, 1.0))
    del x
    cluster.stats()
    latch.open()
    assert float(y.sum()) == 1000


def test_a_hundred_thousand_handles_leave_nothing(cluster, latch):
    x, zero = on(W0, [1, 2]), on(W0, 0)
    waiting = latch.gate(x)
    for i in range(100_000 // 5):
        made = [x + i, x // zero, waiting + 1, (x * 2).to(W1 if i % 50 == 0 else W0)]
        if i % 7 == 0:
            made[i % 4].cancel()
    assert cluster.stats()[W0]["queue_depth"] > 10_000
    del x, zero, waiting, made
    latch.open()
    becomes_empty(cluster)


def test_a_client_that_runs_ahead_is_held_back(cluster, latch):
    issued = []

    def flood():
        y = latch.gate(on(W0, 0))
        for i in range(80_000):
            y = y + 1
            issued.append(i)
        issued.append(int(y))

    thread = threading.Thread(target=flood)
    thread.start()
    wait_until(lambda: len(issued) >= 65_000)
    wait_until(lambda: cluster.stats()[W0]["queue_depth"] >= 65_536)
    assert len(issued) <= 65_537
    latch.open()
    thread.join()
    assert issued[-1] == 80_000


def test_threads_share_a_cluster(cluster):
    v = variable_on(PS, 0)

    def work(task):
        with plait.device(f"/job:worker/task:{task % 2}"):
            for i in range(200):
                v.assign_add(int(plait.tensor(i) * 2 + task) - 2 * i)

    threads = [threading.Thread(target=work, args=(task,)) for task in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert int(v) == 200 * 6


@pytest.mark.parametrize("rows", [0, 4, 40_004])
def test_collectives_among_any_devices(cluster, rows):
    devices = [
        f"{W0}/device:CPU:0",
        f"{W0}/device:CPU:1",
        f"{PS}/device:CPU:1",
        f"{W1}/device:CPU:0",
    ]
    reals = np.random.default_rng(0).normal(size=(4, rows, 3)).astype("float32")
    sums = [result.numpy() for result in ops.all_reduce(list(map(on, devices, reals)))]
    np.testing.assert_array_equal(sums, [sums[0]] * 4)
    # The order of a sum follows the hosts. It has three roundings, and the values below have none.
    assert (abs(sums[0] - reals.sum(0, "float64")) <= 3 * 2**-24 * abs(reals).sum(0)).all()
    values = np.round(reals * 1024) / 1024
    members = [on(device, value) for device, value in zip(devices, values, strict=True)]
    total = values.sum(0)
    for results, expected in [
        (ops.all_reduce(members), [total] * 4),
        (ops.all_reduce(members, "mean"), [total / 4] * 4),
        (ops.all_reduce(members, "max"), [values.max(0)] * 4),
        (ops.all_gather(members), [np.concatenate(values)] * 4),
        (ops.reduce_scatter(members), np.split(total, 4)),
        (ops.all_to_all(members), [np.concatenate(part) for part in np.split(values, 4, 1)]),
        (ops.broadcast(members[2], devices), [values[2]] * 4),
    ]:
        assert [result.device for result in results] == devices
        np.testing.assert_array_equal([result.numpy() for result in results], expected)
    with pytest.raises(plait.ArgumentError, match="a list of devices"):
        ops.broadcast(members[2], devices[0])
    np.testing.assert_array_equal([member.numpy() for member in members], values)


def test_members_that_disagree_all_fail(cluster):
    x, y = on(W0, np.ones(3)), on(W1, np.ones(4))
    known = r"member 0 has float64 \(3,\), but"
    matrix = ops.run("count", on(W1, np.ones((4, 2))))[0]
    for call, members, words in (
        (ops.all_reduce, [x, y], known),
        (ops.all_reduce, [x, x.astype("int64")], known),
        (ops.all_reduce, [x, ops.run("count", y)[0]], r"(?s)of 3 float64.*of 4 float64"),
        (ops.all_to_all, [on(W0, np.ones((2, 4))), matrix], r"(?s)\(2, 4\).*\(4, 2\)"),
    ):
        for result in call(members):
            with pytest.raises(plait.MismatchError, match=call.__name__) as caught:
                result.wait()
            assert re.search(words, str(caught.value))


@pytest.mark.parametrize(
    "how",
    [
        *({"algorithm": name} for name in ("ring", "direct", "one_shot", "recursive_doubling")),
        {"algorithm": "hierarchical"},
        {"subdivisions": 3},
        {"subdivisions": [0, -1]},
    ],
    ids=str,
)
def test_collectives_among_devices_take_a_groups_algorithms(cluster, how):
    values = np.random.default_rng(0).integers(1000, size=(6, 300_001))
    results = ops.all_reduce(list(map(on, cluster.devices, values)), **how)
    np.testing.assert_array_equal([result.numpy() for result in results], [values.sum(0)] * 6)


def test_an_algorithm_is_really_used_and_a_wrong_one_refused(cluster):
    members = [on(task, np.ones(3)) for task in (W0, W1, PS)]

    def messages(**how):
        return (
            plait.function(lambda *xs: ops.all_reduce(list(xs), **how))
            .profile(*members)[1]
            .messages
        )

    assert messages() == messages(algorithm="one_shot") == 6 < messages(algorithm="ring")
    with pytest.raises(plait.OpError, match=r"algorithm.*tree.*ring"):
        ops.all_gather(members, algorithm="tree")[0].wait()


def test_the_messages_of_a_collective_grow_slower_than_the_square_of_its_members(cluster):
    members = [on((W0, W1)[n % 2], np.full(4, n)) for n in range(64)]
    results, stats = plait.function(lambda *xs: ops.all_reduce(list(xs))).profile(*members)
    assert {int(result[0]) for result in results} == {2016}
    assert stats.messages <= 64 * 6


def test_a_seed_makes_random_ops_repeat(cluster):
    def draw(device):
        cluster.seed(7)
        with plait.device(device):
            return [ops.random_normal(3).numpy().tolist() for _ in range(2)]

    first = draw(W0)
    assert first == draw(W1)
    assert first[0] != first[1]


def test_the_example_plugin(latch):
    with plait.local_cluster(worker=1, plugins=[plugin("examples/plugin.cc")]) as cluster:
        x = plait.tensor([-3, 0.5, 2], "float32")
        never = ops.run("delay", x, seconds=1e6)
        y = ops.run("clip", ops.run("delay", x, seconds=0.01), limit=1)
        assert (y.dtype, y.numpy().tolist()) == ("float32", [-1, 0.5, 1])
        never.cancel()
        del x, y, never
        becomes_empty(cluster)


def test_a_kernel_that_misbehaves_fails_only_its_op(cluster):
    for how, words in [
        ("throw", "threw an exception: out of luck"),
        ("nothing", "did not set output 0"),
        ("wrong type", "is int8, but was declared as float64"),
    ]:
        with pytest.raises(plait.OpError, match=words):
            ops.run("misbehave", 1.0, how=how).wait()


def test_stateful_ops_keep_their_order(cluster, latch):
    first = ops.run("count", latch.gate(on(W1, 0)).to(W0))[1]
    second = ops.run("count", on(W0, 0))[1]
    cluster.stats()
    latch.open()
    assert int(second) == int(first) + 1


def test_the_log_lists_each_request():
    code = "import plait; c = plait.local_cluster(worker=1); int(plait.tensor(1) + 1); c.stats()"
    log = run(sys.executable, "-c", code, env={"PLAIT_LOG": "debug"}).err
    items = ", ".join(re.findall(f"request to {W0}: (.*)", log))
    assert re.match(r"upload #1, add #2, .*release #2:0", items), log


def test_closing_fails_what_is_outstanding_and_leaves_nothing(latch):
    def resources():
        names = []
        for task in Path("/proc/self/task").iterdir():
            with contextlib.suppress(OSError):  # The thread has just ended.
                names.append((task / "comm").read_text())
        return len(os.listdir("/proc/self/fd")) + sum(name.startswith("plait-") for name in names)

    plait.local_cluster(worker=1).close()  # gRPC keeps a few descriptors for good.
    before = resources()
    for start in (plait.local_cluster, plait.in_process):
        with start(worker=2, plugins=[plugin()]) as cluster:
            done = on(W0, np.zeros(100_000))
            done.wait()
            pending = latch.gate(done).to(W1)
            pid = cluster.stats()[W0]["pid"]
        with pytest.raises(plait.CancelledError, match="the cluster was closed"):
            pending.numpy()
        with pytest.raises(plait.Error, match="the cluster is closed"):
            (done + 1).numpy()
        assert pid == os.getpid() or not os.path.exists(f"/proc/{pid}")
        del cluster, done, pending
        wait_until(lambda: resources() <= before)


def test_a_forked_child_gets_an_error_and_harms_nothing():
    code = """
import os, plait
with plait.local_cluster(worker=1):
    x = plait.tensor(3)
    if os.fork() == 0:
        for attempt in ((x + 1).numpy, plait.local_cluster):
            try:
                attempt()
            except plait.Error as error:
                print(error, flush=True)
        del x
        raise SystemExit
    os.wait()
    print(int(x + 1))
"""
    outcome = run(sys.executable, "-c", code)
    assert re.fullmatch(".*inherited through fork.*\n.*was forked after.*\n4\n", outcome.out), (
        outcome
    )


def test_grpc_is_loaded_only_when_needed_and_never_beside_tensorflow():
    code = """
import sys, plait
assert int(plait.tensor(1) + 1) == 2
assert "protobuf" not in open("/proc/self/maps").read()
sys.modules["tensorflow"] = sys
plait.local_cluster(worker=1)
"""
    assert "plait.Error: TensorFlow is loaded" in run(sys.executable, "-c", code).err
