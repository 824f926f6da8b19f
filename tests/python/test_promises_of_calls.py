"""What the manual says of Python calls, where no other test holds it.

Importing PyTorch and waiting take most of the time. So one process forks two workers for each
scene, and all scenes run at once.
"""

import gc
import os
import re
import signal
import socket
import sys
import time
import weakref
from pathlib import Path

import pytest
import torch

import plait.torch
from jobs import PATIENCE, PLAIT, logged, run, succeed, wait_until
from plait.torch import rpc
from plait.torch.rpc import _pickling, autograd
from rpc_jobs import join, keep, kept, same

SCENES = {}


def scene(function):
    SCENES[function.__name__] = function
    return function


def meet(**options):
    return join(init_method=f"file://{Path('store').absolute()}", **options)


def hold(path="go"):
    wait_until(Path(path).exists)


@scene
def the_defaults_and_the_limits_of_a_group():
    options = rpc.TensorPipeRpcBackendOptions()
    assert (options.init_method, options.init_timeout) == ("env://", 1800)
    assert (options.rpc_timeout, options.num_worker_threads) == (60, 16)
    assert not options.device_maps
    options.init_method, options.init_timeout = f"file://{os.getcwd()}/{os.getpid()}", 0.05
    with pytest.raises(plait.ArgumentError, match="world_size is 1025, but the limit is 1024"):
        rpc.init_rpc("w", None, 0, 1025, options)
    began = time.monotonic()
    with pytest.raises(plait.DeadlineError, match="of 1024 did not join"):
        rpc.init_rpc("w", None, 0, 1024, options)
    assert time.monotonic() - began >= 0.05
    os.environ["RANK"] = "32767"
    options.init_method, options.init_timeout = options.init_method + "-open", PATIENCE
    rpc.init_rpc("w", rank=32767, rpc_backend_options=options)
    assert rpc.rpc_sync(32767, same, (1,)) == 1
    rpc.shutdown()
    # The last argument is the number of workers that have joined before.
    with pytest.raises(plait.ArgumentError, match="65536 workers have joined this group"):
        plait._core.Agent("w", 0, 0, 1, "", False).join([], 65536)
    assert not hasattr(rpc.backend_registry, "register_backend")


def raise_key_error():
    raise KeyError("first", "second")


def own_parameter():
    return kept.setdefault("parameter", torch.nn.Parameter(torch.ones(1)))


def gradients_in(context):
    return len(autograd.get_gradients(context))


@scene
def calls_and_references_through_a_tcp_store():
    if os.environ["RANK"] == "0":
        (reserved := socket.socket()).setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        print("port", reserved.getsockname()[1], ".", file=sys.stderr, flush=True)
    if join(init_method=f"tcp://127.0.0.1:{logged(0, r'port (.*) [.]')[1]}") == 0:
        other = rpc.get_worker_info("w1")
        assert rpc.rpc_sync(other, int, ("11",), {"base": 2}) == 3
        theirs, own = rpc.remote(other, list, ("aba",)), rpc.RRef([])
        assert theirs.rpc_async().count("a").wait() == 2
        assert (theirs.owner(), theirs.owner_name(), theirs.is_owner()) == (other, "w1", False)
        assert own.is_owner()
        assert own.local_value() is own.local_value()

        with pytest.raises(KeyError) as caught:
            rpc.rpc_sync(other, raise_key_error)
        [message] = caught.value.args
        assert (caught.type, "in raise_key_error" in message) == (KeyError, True)

        def only_here():
            pass

        only_here.__qualname__, only_here.__module__ = "only_here", "jobs"
        sys.modules["jobs"].only_here = only_here
        with pytest.raises(plait.Error, match="both workers must be able to import it"):
            rpc.rpc_sync(other, only_here)

        with autograd.context() as context:
            autograd.backward(context, [rpc.rpc_sync(other, own_parameter).sum()])
            assert rpc.rpc_sync(other, gradients_in, (context,)) == 0
    rpc.shutdown()


def in_script(x: torch.Tensor):
    return rpc.rpc_sync("w1", torch.relu, (x,))


@scene
def what_is_sent_without_a_copy_and_what_cannot_be_sent():
    def lent(value):
        return bool(_pickling.pack(value)[1])

    if meet() == 0:
        x = torch.zeros(65536, dtype=torch.uint8)
        assert [lent(it) for it in (x, x[1:], (x[:40000], x[30000:]))] == [True, False, True]
        if hasattr(torch.jit, "script"):
            with pytest.raises((RuntimeError, torch.jit.frontend.FrontendError)):
                torch.jit.script(in_script)
        with plait.in_process(), pytest.raises(plait.ArgumentError, match="no device map"):
            rpc.rpc_sync("w1", same, (plait.torch.to(x, "/task:0"),))
    rpc.shutdown()


class Link:
    def point_at(self, other):
        self.other = other
        kept["link"] = weakref.ref(self)


@scene
def only_shutdown_frees_a_cycle():
    if meet() == 0:
        here, there = rpc.RRef(Link()), rpc.remote("w1", Link)
        here.local_value().point_at(there)
        there.rpc_sync().point_at(here)
        del here, there
    rpc.api._barrier()
    gc.collect()
    assert kept["link"]() is not None
    rpc.shutdown()
    gc.collect()
    assert kept["link"]() is None


@rpc.functions.async_execution
def answer_later():
    return kept["answer"]


def answer():
    kept["answer"].set_result(7)


def wait_for(reference, number):
    if number % 2:
        return reference.to_here()
    return rpc.rpc_async("w0", rpc.RRef.local_value, (reference,)).wait()


@scene
def pending_futures_and_256_waiting_calls_take_no_thread():
    kept["answer"] = torch.futures.Future()
    if meet(num_worker_threads=1, rpc_timeout=0) == 0:
        pending = [rpc.rpc_async("w1", answer_later) for _ in range(300)]
        wait_until(lambda: rpc.rpc_sync("w1", requests) == 301)
        rpc.rpc_sync("w1", answer)
        assert torch.futures.wait_all(pending) == [7] * 300
        assert not Path("1.err").read_text()

        late, began = rpc.remote("w0", answer_later), time.monotonic()
        waiting = [rpc.rpc_async("w1", wait_for, (late, n)) for n in range(260)]
        found = logged(1, r"(\d+) calls have been blocked for 1 s")
        assert (int(found[1]), time.monotonic() - began >= 1) == (1 + 256, True)
        answer()
        assert torch.futures.wait_all(waiting) == [7] * 260
    rpc.shutdown()


def requests():
    return int(rpc._get_debug_info()["agent.server_active_calls"])


class Slow(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        time.sleep(kept["timeout"] * 2)
        return gradient


def slow(x):
    return Slow.apply(x)


@scene
def rpc_timeout_ends_calls_and_backward_passes_and_a_context_runs_one():
    def begin_another(_):
        with pytest.raises(plait.ArgumentError, match="already running") as kept["refusal"]:
            autograd.backward(context, [other])

    kept["timeout"] = 0.3
    if meet(rpc_timeout=0.3) == 0:
        began = time.monotonic()
        with pytest.raises(plait.DeadlineError) as caught:
            rpc.rpc_sync("w1", hold)
        assert time.monotonic() - began >= 0.3
        [address] = re.findall(r"plait status (unix:[\w-]+)", str(caught.value))
        assert "Python calls between 2 workers" in run(PLAIT, "status", address).out
        assert address.startswith("unix:plait-rpc")
        assert f"@{address[5:]}" in Path("/proc/net/unix").read_text()
        Path("go").touch()

        x = torch.ones(1, requires_grad=True)
        with autograd.context() as context:
            loss = rpc.rpc_sync("w1", slow, (x,), timeout=0).sum()
            other = x.sum()
            loss.register_hook(begin_another)
            with pytest.raises(plait.DeadlineError):
                autograd.backward(context, [loss])
        assert "refusal" in kept
    rpc.shutdown()


def run_until_stopped():
    keep("running", True)
    try:
        for _ in range(100 * PATIENCE):
            time.sleep(0.01)
    except SystemExit:
        Path("stopped").touch()
        raise


@scene
def an_abrupt_shutdown_gives_a_second_and_an_exit_raises_in_what_still_runs():
    if meet(rpc_timeout=0) == 1:
        wait_until(lambda: kept)
        began = time.monotonic()
        rpc.shutdown(graceful=False)
        assert time.monotonic() - began >= 1
        assert not Path("stopped").exists()
        return
    with pytest.raises(plait.PeerError):
        rpc.rpc_sync("w1", run_until_stopped)
    hold("stopped")
    rpc.shutdown()


@scene
def a_frozen_worker_is_warned_of_after_5_s():
    began = time.monotonic()
    if meet(rpc_timeout=0) == 0:
        os.kill(pid := rpc.rpc_sync("w1", os.getpid), signal.SIGSTOP)
        try:
            logged(0, r'worker "w1".* 5 s.*plait status unix:')
        finally:
            os.kill(pid, signal.SIGCONT)
        assert time.monotonic() - began >= 5
        assert rpc.rpc_sync("w1", same, (1,)) == 1
    rpc.shutdown()


@pytest.fixture(scope="module")
def played(tmp_path_factory):
    def body(folder):
        children = {}
        for name in reversed(SCENES):
            Path(folder, name).mkdir()
            logs = [open(f"{folder}/{name}/{rank}.err", "w") for rank in range(2)]  # noqa: SIM115
            for rank, log in enumerate(logs):
                if (child := os.fork()) == 0:
                    signal.alarm(PATIENCE // 4)
                    os.chdir(Path(folder, name))
                    os.dup2(log.fileno(), 2)
                    os.environ.update(RANK=str(rank), WORLD_SIZE="2")
                    return SCENES[name]()
                children[child] = name
        while children:
            child, status = os.wait()
            name = children.pop(child)
            for other in [it for it in children if status and children[it] == name]:
                os.kill(other, signal.SIGKILL)
            print(*[name] * (status == 0))

    folder = tmp_path_factory.mktemp("scenes")
    return folder, succeed(1, body, str(folder))[0].out.split()


@pytest.mark.parametrize("name", SCENES)
def test_python_calls(played, name):
    folder, passed = played
    assert passed.count(name) == 2, "".join(it.read_text() for it in folder.glob(f"{name}/*.err"))
