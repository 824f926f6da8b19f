"""A client that has only grpcio and the published .proto."""

import importlib
import queue
import sys
import tempfile

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from jobs import PATIENCE, run, wait_until
from workers import PACKAGE, W0

TOKEN = [("authorization", "Bearer secret")]


@pytest.fixture(scope="module")
def stubs():
    with tempfile.TemporaryDirectory() as folder:
        outputs = [f"--python_out={folder}", f"--grpc_python_out={folder}"]
        made = run(
            sys.executable,
            "-m",
            "grpc_tools.protoc",
            f"-I{PACKAGE}/proto/plait",
            *outputs,
            "worker.proto",
        )
        assert made.code == 0, made.err
        sys.path.insert(0, folder)
        yield importlib.import_module("worker_pb2"), importlib.import_module("worker_pb2_grpc")
        sys.path.remove(folder)


class Session:
    def __init__(self, pb, stub, **opening):
        self.pb = pb
        self.requests = queue.Queue()
        self.replies = stub.Session(iter(self.requests.get, None), metadata=TOKEN, timeout=PATIENCE)
        self.requests.put(pb.Request(open={"version": 1, "context": 7, **opening}))
        self.welcome = next(self.replies).welcome

    def ask(self, *items):
        """The final entry of each item."""
        self.requests.put(self.pb.Request(items=items))
        entries = list(next(self.replies).entries)
        assert [entry.id for entry in entries] == [item.get("id", 0) for item in items]
        while any(entry.pending for entry in entries):
            ended = {entry.id: entry for entry in next(self.replies).finished}
            entries = [ended.get(entry.id, entry) for entry in entries]
        return entries


@pytest.fixture
def worker(stubs, fleet, stack):
    fleet.start(0, env={"PLAIT_TOKEN": "secret"})
    channel = stack.enter_context(
        grpc.insecure_channel(fleet.addresses[0], [("grpc.enable_http_proxy", 0)])
    )
    return stubs[0], stubs[1].WorkerStub(channel), channel


def tensor(array):
    return {"dtype": array.dtype.name.upper(), "shape": array.shape, "data": array.tobytes()}


def op(id_, name, *inputs, **more):
    return {
        "id": id_,
        "outputs": 1,
        "run": {"op": name, "inputs": [{"item": i} for i in inputs]},
        **more,
    }


def fetch(id_, item):
    return {"id": id_, "fetch": {"handle": {"item": item}}}


A = np.arange(90_000, dtype="float64").reshape(300, 300)
UPLOAD = {"id": 1, "outputs": 1, "upload": tensor(A)}


def test_upload_compute_fetch_and_release(worker):
    pb, stub, _ = worker
    session = Session(pb, stub)
    assert (session.welcome.task, session.welcome.devices) == (W0, 1)
    *_, product, _, fetched, _, report = session.ask(
        UPLOAD,
        op(2, "matmul", 1, 1),
        {"release": {"item": 1}},
        fetch(3, 2),
        {"id": 4, "wait": {}},
        {"id": 5, "report": {}},
    )
    assert list(product.outputs[0].shape) == [300, 300]
    np.testing.assert_array_equal(np.frombuffer(fetched.outputs[0].data).reshape(300, 300), A @ A)
    assert report.details.stats.live_tensors == 1
    session.requests.put(None)
    assert list(session.replies) == []
    assert stub.GetStats(pb.Empty(), metadata=TOKEN).live_bytes == 0


def test_the_health_service(worker, fleet):
    health = health_pb2_grpc.HealthStub(worker[2])
    ask, serving = health_pb2.HealthCheckRequest, health_pb2.HealthCheckResponse.SERVING
    assert [health.Check(ask(service=name)).status for name in ("", "plait.v1.Worker")] == [
        serving
    ] * 2
    with pytest.raises(grpc.RpcError, match="NOT_FOUND"):
        health.Check(ask(service="other"))
    with pytest.raises(grpc.RpcError, match="UNIMPLEMENTED"):
        worker[2].unary_unary("/plait.v1.Worker/Other")(b"")
    watch = health.Watch(ask())
    assert next(watch).status == serving
    fleet.processes[0].terminate()
    with pytest.raises(grpc.RpcError):
        next(watch)
    assert fleet.processes[0].wait(PATIENCE) == 0


def test_every_call_checks_the_token(worker):
    pb, stub, _ = worker
    for metadata in ([], [("authorization", "Bearer secreT")]):
        for call in (
            lambda m: stub.GetStats(pb.Empty(), metadata=m),
            lambda m: stub.KeepAlive(pb.KeepAliveRequest(context=7), metadata=m),
            lambda m: next(
                stub.Session(iter([pb.Request(open={"version": 1, "context": 7})]), metadata=m)
            ),
        ):
            with pytest.raises(grpc.RpcError) as caught:
                call(metadata)
            assert caught.value.code() == grpc.StatusCode.UNAUTHENTICATED


def graph(*nodes):
    return {"outputs": 1, "define": {"partitions": [{"nodes": nodes}]}}


def test_a_malformed_item_fails_and_nothing_else(worker):
    pb, stub, _ = worker
    session = Session(pb, stub)
    session.ask(UPLOAD)
    passing = {"kind": "PASS", "outputs": 1}
    for number, (item, words) in enumerate(
        [
            (op(0, "mathmul", 1, 1), 'did you mean "matmul"'),
            (op(0, "add", 1, 999), "no handle 999:0"),
            (op(0, "add", 1), "takes 2 inputs"),
            (op(0, "add", 1, 1, device=5), "no device 5"),
            (op(0, "add", 1, 1, outputs=2), "has 1 outputs"),
            (op(0, "add", 1, 1, outputs=2**31), "limit"),
            (op(0, "assign", 1, 1), "must be a variable"),
            (op(0, "gather", 1, 1), "must be integers"),
            ({"outputs": 1, "upload": {**tensor(A), "shape": [300, 301]}}, "not 720000"),
            ({"outputs": 1, "upload": {"dtype": "INT8", "shape": [2**62, 2**62]}}, "limit"),
            ({"outputs": 1, "upload": {"dtype": 99}}, "no element type"),
            ({}, "no body"),
            ({"outputs": 1, "receive": 12345}, "has left or restarted"),
            ({"send": {"handle": {"item": 1}, "to": 12345}}, "has left or restarted"),
            ({"view": {"id": 2}}, "view 2 cannot follow view 0"),
            ({"call": {"function": 1}}, "is not a function"),
            (
                graph({**passing, "inputs": [1, 0]}, {**passing, "inputs": [0, 0]}),
                "a cycle of 2 nodes",
            ),
            (graph({**passing, "inputs": [7, 0]}), "does not exist"),
            (graph({"kind": "EXIT", "outputs": 1, "inputs": [0, 0]}), "not in a loop"),
            (graph({"op": "exec", "outputs": 1}), 'no op "exec"'),
            (graph({"kind": "CONSTANT", "outputs": 1}), "has no value"),
        ],
        start=1,
    ):
        failed, fine = session.ask(
            {**item, "id": 10 * number}, op(10 * number + 1, "sum", 1, peek=True)
        )
        assert words in failed.error.message.decode(), item
        assert np.frombuffer(fine.outputs[0].data) == A.sum()
    repeated, poisoned = session.ask(op(11, "exp", 1), op(1000, "exp", 10))
    assert b"ids must rise" in repeated.error.message
    assert (poisoned.error.derived, b"mathmul" in poisoned.error.message) == (True, True)


def test_a_malformed_stream_ends_alone(worker):
    pb, stub, channel = worker
    session = Session(pb, stub, view=5)
    raw = channel.stream_stream("/plait.v1.Worker/Session")
    for first, words in [
        (b"\xff\xff\xff", "is not a plait.v1.Request"),
        (pb.Request().SerializeToString(), "must open a context"),
        (pb.Request(open={"version": 9, "context": 8}).SerializeToString(), "protocol version 9"),
        (
            pb.Request(open={"version": 1, "context": 7, "view": 4}).SerializeToString(),
            "newer than 4",
        ),
    ]:
        with pytest.raises(grpc.RpcError, match=words):
            list(raw(iter([first]), metadata=TOKEN))
    assert not session.ask(UPLOAD)[0].HasField("error")
    assert stub.KeepAlive(pb.KeepAliveRequest(context=7), metadata=TOKEN).view == 5

    replacement = Session(pb, stub, view=5, lease_seconds=0.2)
    with pytest.raises(grpc.RpcError, match="was replaced"):
        next(session.replies)
    with pytest.raises(grpc.RpcError, match="expired"):
        next(replacement.replies)
    with pytest.raises(grpc.RpcError, match="expired, or the worker restarted"):
        stub.KeepAlive(pb.KeepAliveRequest(context=7), metadata=TOKEN)
    wait_until(lambda: stub.GetStats(pb.Empty(), metadata=TOKEN).live_bytes == 0)
    for each in (session, replacement):
        each.requests.put(None)
