import functools
import gc
import os
import signal
from contextlib import ExitStack

import pytest
from hypothesis import settings

import hosts as namespaces
import plait
from certificates import Authority
from servers import Servers
from workers import Fleet, Latch, becomes_empty, plugin

# Only test_gpus.py is about GPUs, and gives them back to the processes that it starts.
os.environ.setdefault("TESTS_CUDA_DEVICES", os.environ.get("CUDA_VISIBLE_DEVICES", "0"))
os.environ["CUDA_VISIBLE_DEVICES"] = ""

# A shell starts a background job with Ctrl-C ignored, and tests send it.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("plait", derandomize=True, deadline=None, database=None)
settings.load_profile("plait")


def pytest_collection_finish():
    gc.freeze()  # Each collection of garbage would walk through all of PyTorch's objects.


def pytest_sessionfinish():
    gc.unfreeze()


@pytest.fixture(params=["shm", "tcp"])
def link(request):
    """The environment that selects each kind of link between processes."""
    return {"PLAIT_TRANSPORT": request.param}


@pytest.fixture
def stack():
    with ExitStack() as opened:
        yield opened


@pytest.fixture
def make_hosts(stack):
    def make(count):
        try:
            return stack.enter_context(namespaces.hosts(count))
        except namespaces.UnavailableError as error:
            pytest.skip(f"network namespaces cannot be made: {error}")

    return make


@pytest.fixture
def hosts(make_hosts):
    return make_hosts(2)


@pytest.fixture
def authority(tmp_path):
    """Gives the authority of that name."""
    return functools.cache(lambda name: Authority(tmp_path, name))


@pytest.fixture(params=["shm", "tcp", "tls", "ucx"])
def any_link(request, authority):
    """Like `link`, with the kinds that only clusters use."""
    if request.param == "tls":
        return {"PLAIT_TRANSPORT": "tcp", **authority("ca").settings("own")}
    return {"PLAIT_TRANSPORT": request.param}


@pytest.fixture
def latch(tmp_path):
    made = Latch(tmp_path / "latch")
    yield made
    made.open()


@pytest.fixture
def fleet(tmp_path, stack):
    return Fleet(tmp_path, stack)


@pytest.fixture
def servers(tmp_path, stack):
    return Servers(tmp_path, stack)


@pytest.fixture(params=["shm", "tcp", "threads"])
def cluster(request, monkeypatch):
    """Two workers and a parameter server with two devices each, which must be empty in the end."""
    monkeypatch.setenv("PLAIT_TRANSPORT", "auto" if request.param == "threads" else request.param)
    start = plait.in_process if request.param == "threads" else plait.local_cluster
    with start(worker=2, ps=1, devices=2, plugins=[plugin()]) as started:
        failures = request.session.testsfailed
        yield started
        # The traceback of a failed test keeps its handles.
        if request.session.testsfailed == failures:
            becomes_empty(started, but="live_functions")  # It keeps those of its collectives.


@pytest.fixture(scope="module")
def two_workers():
    """Tests share them, since each takes a second to load PyTorch."""
    with pytest.MonkeyPatch.context() as environment:
        environment.setenv("OMP_NUM_THREADS", "1")
        cluster = plait.local_cluster(worker=2)
    with cluster:
        yield cluster


@pytest.fixture
def pair(two_workers, request):
    """The same, and they must be empty after the test."""
    import torch

    torch.manual_seed(0)
    failures = request.session.testsfailed
    yield two_workers
    torch.manual_seed(0)  # This drops the generator's state, which a worker may hold.
    if request.session.testsfailed == failures:
        becomes_empty(two_workers)
