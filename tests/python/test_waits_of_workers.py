"""What the manual says of how far a client runs ahead, and of how long it and its workers wait."""

import contextlib
import os
import re
import signal
import socket
import sys
import threading
import time

import grpc
import numpy as np
import pytest

import plait
import test_stock_client
from jobs import PATIENCE, PLAIT, run, succeed, wait_until
from plait import ops
from servers import PS0, PS1, ones, rows_of
from test_limits import use_up_address_space, use_up_descriptors
from test_running_ahead import settle
from workers import PACKAGE, W0, W1, Latch, on, plugin, program, started

MIB = 1 << 20

stubs = test_stock_client.stubs


@pytest.mark.parametrize(("limit", "clients"), [(64, 2), (2048, 2), (16384, 8)])
def test_a_window_is_a_share_of_the_headroom(stubs, stack, limit, clients):
    def check(held, clients):
        first.requests.put(pb.Request(items=[{"id": next(ids), "report": {}}]))
        while not (reply := next(first.replies)).answers:
            pass
        headroom = min((limit * MIB - held) // 4, max(limit * MIB // 16, 256 * MIB))
        assert reply.window == min(headroom // clients, 256 * MIB)

    def session(number):
        made = test_stock_client.Session(pb, services.WorkerStub(channel), context=number)
        stack.callback(lambda: made.requests.put(None))
        return made

    (pb, services), ids = stubs, iter(range(1, 9))
    worker = started(stack, PLAIT, "worker", "--memory-limit", f"{limit}M")
    address = worker.stdout.readline().split()[-1]
    assert address.startswith("127.0.0.1:")
    channel = stack.enter_context(grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]))
    first = session(1)
    check(0, 1)
    for number in range(2, clients):
        session(number)
    with plait.connect({"worker": [address]}) as cluster:
        kept = ops.zeros(8 * MIB, "uint8")
        plait.Table("t", 64).lookup(np.arange(5000)).wait()
        check(kept.shape[0] + cluster.shared()["t"]["bytes"], clients)


def test_only_the_oldest_op_runs_while_temporary_values_exceed_the_headroom(latch):
    def leave_waiting(size):
        (large := ops.zeros(size, "uint8")).wait()
        waiting.append(ops.sum(large * late))
        del large
        cluster.stats()

    with plait.in_process(worker=1, memory_limit=64 * MIB, plugins=[plugin()]) as cluster:
        late, waiting = latch.gate(np.uint8(1)), []
        leave_waiting(15 * MIB)
        ops.ones(100_000).wait(PATIENCE)
        leave_waiting(2 * MIB)
        with pytest.raises(plait.WaitTimeoutError):
            ops.ones(100_000).wait(0.1)
        latch.open()
        cluster.sync()


@pytest.mark.parametrize(("known", "fitting"), [(True, 16), (False, 32)])
def test_copies_fill_the_window_by_their_size_or_in_32_parts(latch, known, fitting):
    def issue():
        for _ in range(40):
            issued.append(ops.sum((late + 0).to(W0)))

    with plait.in_process(worker=2, memory_limit=64 * MIB, plugins=[plugin()]) as cluster:
        late, issued = latch.gate(on(W1, np.zeros(MIB, "uint8"))), []
        late = late.reshape(MIB) if known else late
        cluster.stats()
        (thread := threading.Thread(target=issue)).start()
        wait_until(lambda: len(issued) >= fitting)
        thread.join(0.1)
        count = len(issued)
        latch.open()
        thread.join()
        assert count == fitting


@pytest.mark.parametrize(("options", "at_once"), [({}, 10), ({"parallel_iterations": 3}, 3)])
def test_so_many_iterations_run_at_once(latch, options, at_once):
    def body(i, total):
        return i + 1, total + latch.gate(ops.fill(MIB // 8, i)).sum()

    with plait.in_process(worker=1, plugins=[plugin()]) as cluster:
        _, total = plait.while_loop(lambda i, _: i < 12, body, (0, 0), **options)
        wait_until(lambda: cluster.stats()[W0]["live_bytes"] >= at_once * MIB)
        settle(cluster)
        assert cluster.stats()[W0]["live_bytes"] // MIB == at_once
        latch.open()
        assert int(total) == 66 * MIB // 8


def test_each_device_is_one_thread(tmp_path, stack):
    stack.enter_context(plait.in_process(worker=1, devices=2, plugins=[plugin()]))
    latches = [Latch(tmp_path / name) for name in "abc"]
    inputs = [on(f"/cpu:{device}", 1) for device in (0, 1, 0)]
    for latch in latches:
        stack.callback(latch.open)
    results = [latch.hold(x) for latch, x in zip(latches, inputs, strict=True)]
    latches[0].reached(), latches[1].reached(), latches[2].open()
    with pytest.raises(plait.WaitTimeoutError):
        results[2].wait(0.1)
    latches[0].open()
    assert int(results[2]) == 1


def test_an_op_has_its_clusters_timeout_and_by_default_half_an_hour(latch):
    with plait.in_process(op_timeout=0.05, plugins=[plugin()]):
        began = time.monotonic()
        with pytest.raises(plait.DeadlineError):
            latch.gate(1).wait()
        assert time.monotonic() - began >= 0.05
    header = (PACKAGE / "include/plait/cluster.h").read_text()
    assert "Duration op_timeout = std::chrono::minutes(30);" in header


TRAINER = """
import os, signal, sys, plait
os.environ["PLAIT_PEER_TIMEOUT"] = "1"
plait.connect({"ps": [sys.argv[1]]}, **({"lease": 0} if sys.argv[2:] else {}))
(kept := plait.tensor(7)).wait()
if not sys.argv[2:]:
    plait.Table("t").update([1], [[1.0]]).wait()
print("stops")
os.kill(os.getpid(), signal.SIGSTOP)
print(int(kept + 1))
"""


def test_a_silent_client_loses_its_lease_after_the_peer_timeout_unless_that_is_0(servers, stack):
    address = servers.connect().stats()[PS0]["address"]
    cluster = stack.enter_context(plait.connect({"ps": [address]}))
    table = plait.Table("t", 1, trainers=2)
    paused = program(stack, TRAINER, address, "without a lease")
    os.waitid(os.P_PID, paused.pid, os.WSTOPPED)
    lost = program(stack, TRAINER, address)
    wait_until(lambda: cluster.stats()[PS0]["contexts"] == 4)
    began = time.monotonic()
    table.update([1], [[1.0]]).wait()
    with pytest.raises(plait.PeerError, match=f"the trainer .*pid {lost.pid}"):
        table.update([1], [[1.0]]).wait()
    assert time.monotonic() - began >= 1
    paused.send_signal(signal.SIGCONT)
    assert paused.stdout.read() == "stops\n8\n"


def test_a_frozen_worker_has_the_whole_peer_timeout_and_gets_nothing_twice(servers, monkeypatch):
    monkeypatch.setenv("PLAIT_PEER_TIMEOUT", "1")
    cluster = servers.connect(lease=0)
    began = time.monotonic()
    with plait.device(PS1):
        count = plait.Variable(0, name="count")
    servers.processes[1].send_signal(signal.SIGSTOP)
    os.waitid(os.P_PID, servers.processes[1].pid, os.WSTOPPED)
    with pytest.raises(plait.PeerError, match=PS1):
        count.assign_add(1).wait()
    assert time.monotonic() - began >= 1
    servers.processes[1].send_signal(signal.SIGCONT)
    cluster.wait_for_workers()
    assert int(count) <= 1


def test_ops_look_for_a_lost_worker_every_20_ms_and_do_not_wait_for_a_mute_one(
    servers, stack, monkeypatch
):
    def hang_up():
        with contextlib.suppress(OSError):
            while len(visits) < 5:
                listener.accept()[0].close()
                visits.append(time.monotonic())

    monkeypatch.setenv("PLAIT_PEER_TIMEOUT", str(10 * PATIENCE))
    cluster, visits = servers.connect(), []
    host, port = cluster.stats()[PS1]["address"].split(":")
    servers.kill(1)
    servers.processes[1].wait()
    wait_until(lambda: "error" in cluster.stats()[PS1])
    listener = stack.enter_context(socket.create_server((host, int(port))))
    listener.settimeout(PATIENCE)
    began = time.monotonic()
    (thread := threading.Thread(target=hang_up)).start()
    while thread.is_alive():
        on(PS0, 1)
    assert visits[4] - began >= 4 * 0.02
    listener.setblocking(False)
    while time.monotonic() < began + PATIENCE:
        on(PS0, 1)
        with contextlib.suppress(BlockingIOError):
            stack.enter_context(listener.accept()[0])
            break
    assert int(on(PS0, 1) + 1) == 2
    assert time.monotonic() < began + PATIENCE


def test_a_trainer_that_exits_waits_for_its_updates_but_only_for_its_timeout(servers):
    code = f"""
import time, numpy as np, plait
cluster = plait.connect({str(servers.file)!r}, timeout=1)
plait.Table("lonely", 1, trainers=2).update([1], [[1.0]])
began = time.monotonic()
cluster.close()
print(time.monotonic() - began >= 1)
plait.connect({str(servers.file)!r})
table = plait.Table("t", 4, lr=1, init_scale=0)
for _ in range(20):
    table.update(np.arange(20_000), np.ones((20_000, 4), "float32"))
"""
    assert run(sys.executable, "-c", code).out == "True\n"
    servers.connect()
    assert (rows_of(plait.Table("t"), range(20_000)) == -20 * ones(20_000)).all()


def test_what_travels_on_links_and_that_a_call_is_one_item_for_each_worker():
    code = """
import sys, numpy as np, plait
def then(step):
    cluster.stats()
    print("STEP", step, file=sys.stderr, flush=True)
cluster = plait.local_cluster(worker=2)
x = plait.tensor(np.zeros(65536, "uint8"))
x.numpy()
then("larger")
plait.tensor(np.zeros(65537, "uint8")).wait()
then("between workers")
plait.tensor(1).to("/task:1").wait()
f = plait.function(lambda x: ((x + 1).to("/task:1") * 2).sum())
f(x).wait()
then("call")
f(x).wait()
then("end")
"""
    log = run(sys.executable, "-c", code, env={"PLAIT_LOG": "debug"}).err
    small, larger, between, call, _ = log.split("STEP")
    links = [set(re.findall(r"(\w+) link to", it)) for it in (small, larger, between)]
    assert links == [set(), {"shm"}, {"shm"}], log
    for task in (W0, W1):
        items = ", ".join(re.findall(f"request to {task}: (.*)", call)).split(", ")
        work = [it for it in items if not re.match("release|report|wait|$", it)]
        assert len(work) == 1, call


def test_without_descriptors_or_threads_for_grpc_a_client_gets_an_error():
    def body(lacking):
        own = socket.create_server(("127.0.0.1", 0))
        use_up_descriptors(but=11) if lacking == "descriptors" else use_up_address_space()
        with pytest.raises(plait.Error, match="no room for gRPC"):
            plait.connect({"worker": [f"127.0.0.1:{own.getsockname()[1]}"]}, timeout=0.1)

    for lacking in ("descriptors", "threads"):
        succeed(1, body, lacking)
