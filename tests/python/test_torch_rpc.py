"""Python calls while nothing goes wrong. PyTorch's own tests of the API are in rpc_suite.py."""

import collections
import errno
import os
import signal
import sys
import threading
import time
import types
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch

import plait
from jobs import PLAIT, logged, run, succeed, wait_until
from plait.torch import rpc
from rpc_jobs import becomes_empty, join, keep, kept, same
from test_traces import Timeline

HERE = Path(__file__).parent


class Tagged(torch.Tensor):
    pass


def storage_bytes(*tensors):
    return [tensor.untyped_storage().nbytes() for tensor in tensors]


def add_to_first(first, second):
    first += 1
    return second


def test_tensors_of_every_kind_arrive_as_they_were(any_link):
    def body():
        if join() == 0:
            torch.manual_seed(0)
            cube, large = torch.randn(4, 5, 6), torch.randn(3_000_001)
            plain = [cube, cube.permute(2, 0, 1), cube[1:, ::2, 3], cube[2, 3, 4], cube[:0], large]
            plain += [cube[0, 0].expand(1000, 6), cube > 0, cube.bfloat16(), large[5::1000]]
            plain += [
                torch.complex(cube, cube).conj(),
                cube.to(torch.float8_e5m2).view(torch.uint8),
            ]
            plain += [torch.randn(size) for size in (16383, 16384, 65536, 65537)]
            plain += [cube.to_sparse(), cube[0].to_sparse_csr(), cube[0].to_sparse_csc()]
            for sent in (plain, *([it] for it in plain), [torch.randn(9) for _ in range(20000)]):
                for to in ("w1", "w0"):
                    got = rpc.rpc_sync(to, same, (sent,))
                    assert len(got) == len(sent)
                    torch.testing.assert_close(got[-30:], sent[-30:], rtol=0, atol=0)
                    assert not any(it._is_view() for it in got)

            tagged = cube.as_subclass(Tagged)
            tagged.tag = "text"
            array = np.arange(1_000_000)
            sent = (tagged, torch.nn.Parameter(cube), cube.to("meta"), array, cube.permute(2, 0, 1))
            got = rpc.rpc_sync("w1", same, (sent,))
            assert [type(it) for it in got] == [type(it) for it in sent]
            assert (got[0].tag, got[1].requires_grad, got[2].is_meta) == ("text", True, True)
            assert torch.equal(got[0], cube)
            assert (got[3] == array).all()
            assert got[4].stride() == sent[4].stride()

            views = (large[7:17], large[::100_000], large.as_subclass(Tagged)[:5])
            assert rpc.rpc_sync("w1", storage_bytes, views[:1]) == [40]
            assert rpc.rpc_sync("w1", storage_bytes, views[1:]) == [124, 20]
            overlapping = rpc.rpc_sync("w1", add_to_first, (large[:8], large[4:12]))
            assert torch.equal(overlapping, torch.cat([large[4:8] + 1, large[8:12]]))
            assert rpc.rpc_sync("w0", add_to_first, (large, large))[0] == large[0] + 1
            becomes_empty("w0", "w1")
        rpc.shutdown()

    outcomes = succeed(2, body, env={**any_link, "PLAIT_LOG": "debug"})
    kind = "tcp" if "PLAIT_TLS_CA" in any_link else any_link["PLAIT_TRANSPORT"]
    assert f'{kind} link to worker "w1"' in outcomes[0].err


def device_of(tensor):
    return tensor.device.type


class Particular(Exception):
    def __init__(self, code, detail):
        super().__init__(f"code {code}: {detail}")
        self.code = code


def fail(how):
    class Unknown(ZeroDivisionError):
        pass

    errors = {"key": KeyError("k"), "own": Particular(7, "bad"), "unknown": Unknown("what")}
    raise errors.get(how) or SystemExit(3)


def descend(depth, then):
    to = f"w{depth % 2}"
    return rpc.rpc_sync(to, descend, (depth - 1, then)) + 1 if depth else then()


def test_a_remote_exception_keeps_its_type_and_shows_where_it_was_raised():
    def body():
        if join(device_maps={"w1": {"cpu": "meta"}}) == 0:
            where = r'by fail on worker "w1" \(rank 1, .*\n(.*\n)+.*raise errors.get'
            kinds = {"key": KeyError, "own": Particular, "unknown": ZeroDivisionError}
            for how, kind in {**kinds, "exit": plait.Error}.items():
                for wait in (
                    rpc.rpc_async("w1", fail, (how,)).wait,
                    rpc.remote(1, fail, (how,)).to_here,
                ):
                    with pytest.raises(kind, match=where) as caught:
                        wait()
                    assert how != "own" or caught.value.code == 7
            with pytest.raises(FileNotFoundError, match=os.strerror(errno.ENOENT)):
                rpc.rpc_sync("w1", open, ("/no/such/file",))
            with pytest.raises(TypeError, match="missing 1 required") as caught:
                descend(40, fail)
            assert len(str(caught.value)) < 100_000
            with pytest.raises(TypeError, match="cannot pickle"):
                rpc.rpc_sync("w1", threading.Lock)
            for make in (rpc.rpc_sync, rpc.rpc_async, rpc.remote):
                with pytest.raises(TypeError, match="cannot pickle"):
                    make("w1", same, (threading.Lock(),))
                with pytest.raises(plait.ArgumentError, match="timeout is -3"):
                    make("w1", same, (1,), timeout=-3)
                with pytest.raises(plait.ArgumentError, match="'w2': the workers are w0, w1"):
                    make("w2", same, (1,))
            assert rpc.rpc_sync("w1", device_of, (torch.ones(1),)) == "meta"
            del wait, caught
            becomes_empty("w0", "w1")
        rpc.shutdown()

    assert "Particular was raised by fail" in succeed(2, body)[1].err


busy = collections.Counter()
meeting = threading.Barrier(6)


def compute():
    busy["now"] += 1
    busy["most"] = max(busy["most"], busy["now"])
    time.sleep(0.01)
    busy["now"] -= 1
    return busy["most"]


def meet():
    return meeting.wait()


def leave_grad_mode_off():
    was = torch.is_grad_enabled()
    torch.set_grad_enabled(False)
    return was


def test_a_small_pool_limits_what_runs_and_never_deadlocks(link):
    def body():
        if join(num_worker_threads=2) == 0:
            wait_all = torch.futures.wait_all
            assert max(wait_all([rpc.rpc_async("w1", compute) for _ in range(20)])) <= 2
            assert descend(100, int) == 100
            nested = [rpc.rpc_async("w1", descend, (5, int)) for _ in range(40)]
            assert wait_all(nested) == [5] * 40
            assert not Path("1.err").read_text()
            assert sorted(wait_all([rpc.rpc_async("w1", meet) for _ in range(6)])) == [*range(6)]
            assert all(rpc.rpc_sync("w1", leave_grad_mode_off) for _ in range(20))

            future = rpc.rpc_async("w1", time.sleep, (0.1,))
            assert isinstance(future, torch.futures.Future)
            future = future.then(lambda _: 0)
            for _ in range(2000):
                future = future.then(lambda it: it.value() + 1)
            assert future.wait() == 2000
            # Nothing of Plait's is asked for this one.
            assert torch._C.Future.wait(rpc.rpc_async("w1", same, (4,))) == 4
        rpc.shutdown()

    assert "more than num_worker_threads (2) will run" in succeed(2, body, env=link)[1].err


alive = weakref.WeakSet()


class Counter:
    def __init__(self):
        self.count = 0
        alive.add(self)

    def add(self, amount):
        self.count += amount
        return self.count


def living():
    return len(alive)


def use_kept(name):
    return kept[name].rpc_sync().add(1)


def test_an_object_lives_as_long_as_any_worker_holds_it():
    def body():
        if join() == 0:
            counter = rpc.remote("w1", Counter)
            assert counter.remote().add(2).to_here() == 2
            rpc.rpc_sync("w2", keep, ("counter", counter))
            del counter
            assert [rpc.rpc_sync("w2", use_kept, ("counter",)) for _ in range(3)] == [3, 4, 5]
            rpc.rpc_sync("w2", keep, ("counter", None))
            wait_until(lambda: rpc.rpc_sync("w1", living) == 0)
            with pytest.raises(plait.DeadlineError):  # Its response has a reference.
                rpc.rpc_sync("w1", late_counter, timeout=0.01)
            assert rpc.api._all_gather(0, ["w0"]) == {"w0": 0}
            logged(1, "made")
            becomes_empty("w0", "w1", "w2")
            wait_until(lambda: rpc.rpc_sync("w1", living) == 0)
        rpc.api._barrier()
        own = rpc.get_worker_info()
        gathered = rpc.api._all_gather(rpc.RRef(torch.full((100_000,), own.id)))
        assert {name: int(it.to_here()[-1]) for name, it in gathered.items()} == {
            f"w{rank}": rank for rank in range(3)
        }
        rpc.shutdown()
        join()
        rpc.api._barrier(["w0", "w1", "w2"])
        if (child := os.fork()) == 0:
            del gathered
            with pytest.raises(plait.Error, match="a forked child"):
                rpc.rpc_sync("w0", int)
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
        rpc.shutdown()

    succeed(3, body)


def late_counter():
    time.sleep(0.3)
    made = rpc.RRef(Counter())
    print("made", file=sys.stderr, flush=True)
    return made


def test_workers_join_and_leave_a_running_group(link):
    def body():
        def names():
            return sorted(it.name for it in rpc._get_current_rpc_agent().get_worker_infos())

        rank = int(os.environ["RANK"])
        if rank > 0:
            wait_until(Path(f"turn-{rank}").exists)
        if rank == 2:
            with pytest.raises(plait.ArgumentError, match='name "w1" is not unique: worker "w1"'):
                rpc.init_rpc("w1", rank=2)
            Path("refused").touch()
            wait_until(Path("gone").exists)
            os.environ["RANK"] = "1"  # It takes the place of the one that has died.
        join(fixed=False)
        if rank == 0:
            kept["counter"] = rpc.RRef(Counter())
            Path("turn-1").touch()
            wait_until(lambda: "w1" in names())
            old = rpc.remote("w1", Counter)
            pid = rpc.rpc_sync("w1", os.getpid)
            Path("turn-2").touch()
            wait_until(Path("refused").exists)
            os.kill(pid, signal.SIGKILL)
            wait_until(lambda: names() == ["w0"])
            Path("gone").touch()
            wait_until(lambda: "new" in kept)
            assert rpc.rpc_sync("w1", os.getpid) == kept["new"]
            with pytest.raises(plait.PeerError, match=f"pid {pid}. died"):
                old.to_here()
            Path("seen").touch()
            wait_until(lambda: kept["counter"].local_value().count == 1 and names() == ["w0"])
        elif rank == 1:
            time.sleep(1e6)
        else:
            rpc.rpc_sync("w0", keep, ("new", os.getpid()))
            wait_until(Path("seen").exists)
            rpc.rpc_async("w0", use_kept, ("counter",))
        rpc.shutdown()

    succeed(3, body, env=link, wait_for=[0, 2])


def hold(path):
    wait_until(Path(path).exists)


def test_calls_show_in_the_status_and_in_the_timeline(tmp_path):
    def body():
        if join() == 0:
            held = rpc.rpc_async("w1", hold, ("go",))
            address = logged(0, r"plait status (unix:[\w-]+)")[1]
            table = wait_until(lambda: "runs" in (it := run(PLAIT, "status", address).out) and it)
            print(table)
            Path("go").touch()
            held.wait()
            with pytest.raises(KeyError):
                rpc.rpc_sync("w1", fail, ("key",))
        rpc.shutdown()

    table = succeed(2, body, env={"PLAIT_LOG": "info", "PLAIT_TRACE": str(tmp_path)})[0].out
    _, _, first, second = table.strip().splitlines()
    assert 'calls hold on "w1" for' in first
    assert 'runs hold from "w0" for' in second
    assert second.endswith("; waits in shutdown #1")
    timeline = Timeline(tmp_path)
    assert [(e["who"], e["cat"], e["name"], e["args"]["outcome"]) for e in timeline.slices] == [
        ("worker w0", "calls made", "hold", "ok"),
        ("worker w0", "calls made", "fail", "ok"),
        ("worker w1", "calls served", "hold", "ok"),
        ("worker w1", "calls served", "fail", "raised"),
    ]
    assert len(timeline.arrows) == 2


def test_nothing_of_pytorchs_own_rpc_is_used():
    def body():
        class Removed(types.ModuleType):
            def __getattr__(self, name):
                if name.startswith("__"):
                    raise AttributeError(name)
                print(self.__name__, name, "was used", flush=True)
                os._exit(9)

        import torch._dynamo  # PyTorch's optimizers import it, and it would look at them.

        parts = (
            "distributed.rpc",
            "distributed.autograd",
            "_distributed_rpc",
            "_distributed_autograd",
        )
        for name, module in [*sys.modules.items()]:
            if name.startswith("torch.") and any(part in name for part in parts):
                vars(module).clear()
                module.__name__, module.__class__ = name, Removed
        for name in [name for name in sys.modules if name.startswith("plait.torch.rpc")]:
            del sys.modules[name]
        import plait.torch.rpc as fresh

        rank = int(os.environ["RANK"])
        fresh.init_rpc(f"w{rank}", rank=rank, world_size=2)
        layer = fresh.RemoteModule(f"w{1 - rank}/cpu", torch.nn.Linear, (2, 1))
        optimizer = fresh.DistributedOptimizer(torch.optim.SGD, layer.remote_parameters(), lr=1)
        before = layer(torch.ones(2))
        with fresh.autograd.context() as context:
            fresh.autograd.backward(context, [layer(torch.ones(2))])
            optimizer.step(context)
        torch.testing.assert_close(layer(torch.ones(2)), before - 3)
        fresh.shutdown()

    succeed(2, body)


@pytest.mark.parametrize("first", ["torch", "plait.torch.rpc"])
def test_the_setting_puts_plait_behind_pytorchs_names(first):
    code = f"""
import {first}
from torch.distributed import autograd, nn, optim, rpc
from torch.distributed.rpc.functions import async_execution
from torch.distributed.nn.api.remote_module import RemoteModule
things = autograd.backward, nn.RemoteModule, optim.DistributedOptimizer, rpc.RRef, async_execution
print(*{{it.__module__[:15] for it in (*things, RemoteModule)}})
rpc.init_rpc("alone", rank=0, world_size=1)
"""
    outcome = run(sys.executable, "-c", code, env={"PLAIT_AS_RPC": "maybe"})
    assert outcome.out == "plait.torch.rpc\n"
    assert 'PLAIT_AS_RPC is "maybe", but must be 1 or 0' in outcome.err


def test_a_sample_of_pytorchs_own_tests_of_rpc():
    sample = "test_rpc_profiling_remote"
    sample += " or async_class or rref_forward_chain or owner_rref_backward"
    sample += " or dynamic_rpc_new or wait_all_exit_early_python or test_backward_rref_nested"
    sample += " or multiple_round_trips or no_grad_copy or TestDistOptimizerTest or ddp_comparison"
    sample += (
        " or test_backward_ddp_inside or test_batch_updating or engine_error or test_train_eval"
    )
    pytest_ = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]
    outcome = run(*pytest_, HERE / "rpc_suite.py", "-k", sample)
    assert outcome.code == 0, outcome.out
    assert "skipped" not in outcome.out.splitlines()[-1]


def catch_remote_failure():
    try:
        rpc.rpc_sync("w0", fail, ("own",))
    except Particular as error:
        return error


def test_odd_values_are_right_or_refused():
    def body():
        if join() == 0:
            x = torch.ones(3, requires_grad=True)
            with rpc.autograd.context() as context:
                loss = (
                    rpc.rpc_sync("w1", torch.mul, (x, 2)).sgn().sum()
                )  # Its gradient has no memory.
                rpc.autograd.backward(context, [loss])
                assert rpc.autograd.get_gradients(context)[x].tolist() == [0, 0, 0]
            freed = torch.ones(8)
            freed.untyped_storage().resize_(4)
            with pytest.raises(plait.ArgumentError, match="has a storage of 4 bytes"):
                rpc.rpc_sync("w1", same, (freed,))
            small = torch.zeros(2, 14000)[:, :8000]
            sums = [rpc.rpc_async("w1", torch.sum, (small.fill_(n),)) for n in range(100)]
            assert [it.wait() for it in sums] == [16000 * n for n in range(100)]
            own = rpc.RRef([x])
            own.to_here().append(2)
            assert len(own.local_value()) == 1
            assert own.to_here()[0] is x
            passed_on = rpc.rpc_sync("w1", catch_remote_failure)
            assert isinstance(passed_on, Particular)
            assert passed_on.code == 7
        rpc.shutdown()

    succeed(2, body)


begun = threading.Event()


def multiply_forever():
    begun.set()
    square = torch.ones(100, 100)
    while True:
        square @ square


def finish_when_the_program_has_ended():
    begun.set()
    threading.main_thread().join()
    return "done"


@pytest.mark.parametrize("shuts_down", [False, True])
def test_a_program_ends_cleanly_while_it_runs_calls(shuts_down):
    def body(shuts_down):
        if join() == 1:
            begun.wait()
        else:
            with pytest.raises(plait.PeerError):
                rpc.rpc_sync("w1", multiply_forever)
        if shuts_down:
            rpc.shutdown(graceful=False)

    assert [it.err for it in succeed(2, body, shuts_down)] == ["", ""]


def test_a_program_that_forgets_shutdown_still_answers_a_call_that_is_about_to_end():
    def body():
        if join() == 1:
            begun.wait()
        else:
            assert rpc.rpc_sync("w1", finish_when_the_program_has_ended) == "done"

    succeed(2, body)
