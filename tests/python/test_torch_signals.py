"""Signal handlers and deadlines, in Plait's own calls and through torch.distributed."""

import os
import signal
import threading
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import plait
from jobs import PATIENCE, logged, succeed, wait_until


def test_a_handler_runs_after_the_call_that_its_signal_came_in():
    def body():
        world = plait.init()
        dist.init_process_group("plait", "file://" + os.getcwd() + "/store", None, 2, world.rank)
        x, seen, other = torch.zeros(3), [], 1 - world.rank
        calls = [
            lambda: world.all_reduce(x, "max"),
            lambda: world.all_reduce(x, "max", wait=False).wait(),
            lambda: world.send(x, other) if world.rank else world.recv(x, other),
            lambda: dist.all_reduce(x),
            lambda: dist.broadcast(x, 1, async_op=True).wait(),
            lambda: dist.send(x, other) if world.rank else dist.recv(x, other),
        ]
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: seen.append(x[0].item()))
        pid = world.broadcast(torch.tensor(os.getpid())).item()
        for turn, call in enumerate(calls):
            x.fill_(world.rank)
            if world.rank == 1:
                # Only the warning tells that rank 0 is inside the call.
                logged(0, rf"(?s)(has waited.*?){{{turn + 1}}}")
                os.kill(pid, signal.SIGTERM)
                os.kill(pid, signal.SIGINT)
                time.sleep(0.2)
            call()
            assert seen == ([] if world.rank else [1, 1] * (turn + 1)), turn

    succeed(2, body, env={"PLAIT_STALL_WARNING": "0.2"})


def test_ctrl_c_ends_the_wait_for_the_store_of_rank_0():
    def body():
        if os.environ["RANK"] == "0":
            return
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Timer(1, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            dist.init_process_group("plait", timeout=timedelta(seconds=10 * PATIENCE))

    succeed(2, body)


def test_ctrl_c_ends_the_wait_for_the_future_of_a_receive():
    def body():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        dist.init_process_group("plait")
        if dist.get_rank() == 1:
            wait_until(Path("returned").exists)
            return
        future = dist.irecv(torch.ones(1), 1).get_future()
        threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            future.wait()
        Path("returned").touch()

    succeed(2, body)


def test_an_open_transfer_has_a_deadline_only_while_it_is_waited_for():
    def body():
        dist.init_process_group("plait")
        dist.group.WORLD.set_timeout(timedelta(seconds=0.2))
        if dist.get_rank() == 1:
            wait_until(Path("outlasted").exists)
            time.sleep(0.5)
            dist.send(torch.ones(1), 0)
            wait_until(Path("failed").exists)
            return
        works = [dist.irecv(x := torch.zeros(1), 1), dist.isend(torch.ones(1_000_000), 1)]
        time.sleep(0.5)
        assert "has waited" not in Path("0.err").read_text()
        with pytest.raises(plait.DeadlineError, match="goes on"):
            works[0].wait(timedelta(seconds=0.01))
        Path("outlasted").touch()
        assert works[0].wait(timedelta(seconds=PATIENCE))
        assert x == 1
        with pytest.raises(plait.DeadlineError, match=r"0.2 s for send .* rank 1 has not made"):
            works[1].wait()
        Path("failed").touch()

    succeed(2, body, env={"PLAIT_STALL_WARNING": "0.1"})


def test_a_monitored_barrier_times_out_behind_a_call_that_hangs():
    def body():
        dist.init_process_group("plait")
        # As with Gloo, the others wait for a rank 0 that is late.
        time.sleep(0.5 * (dist.get_rank() == 0))
        dist.monitored_barrier(timeout=timedelta(seconds=0.01 if dist.get_rank() else PATIENCE))
        if dist.get_rank() == 1:
            wait_until(Path("failed").exists)
            return
        dist.all_reduce(torch.ones(1), async_op=True)
        with pytest.raises(plait.DeadlineError, match=r"behind all_reduce .* rank 1 has not made"):
            dist.monitored_barrier(timeout=timedelta(seconds=0.2))
        dist.group.WORLD.abort()
        Path("failed").touch()

    succeed(2, body)
