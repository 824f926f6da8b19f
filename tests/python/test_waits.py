"""The times that the manual states for groups, on a clock that the tests move forward."""

import contextlib
import os
import re
import select
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import plait
from hurried_clock import Clock
from jobs import listening_addresses, logged, succeed, wait_until
from test_limits import use_up_address_space
from test_stalls import stopped


def said(pattern):
    return re.findall(pattern, Path("0.err").read_text())


def check_a_late_rank(clock, pool):
    first, second = plait.init_devices(2)
    began = clock.now()
    serving, late = second.recv(np.ones(1), wait=False, timeout="9h"), first.barrier(wait=False)
    clock.expect(lambda: said("has waited"), 30, began)
    clock.expect(late.done, 1800, began)
    with pytest.raises(plait.DeadlineError, match="timeout of 1800 s"):
        late.wait()
    wait_until(serving.done)
    assert said(r"has waited (\d+) s in (\w+)") == [("30", "barrier")]


def check_the_deadline_of_a_shrink(clock, pool):
    members = plait.init_devices(3)
    began, shrinking = clock.now(), pool.submit(members[0].shrink, 20)
    clock.expect(shrinking.done, 20, began, overshoot=True)
    assert (type(error := shrinking.exception()), error.ranks) == (plait.DeadlineError, [1, 2])
    for rest in [pool.submit(member.shrink) for member in members[1:]]:
        assert rest.result().global_ranks == [1, 2]


def check_a_call_that_waits_for_a_shrinking_rank(clock, pool):
    members = plait.init_devices(2)
    others = list(pool.map(lambda member: member.split(0), members))
    shrinking = pool.submit(members[0].shrink)
    with pytest.raises(plait.CancelledError, match="shrinking"):
        members[1].barrier()
    began, receive = clock.now(), pool.submit(others[1].recv, np.ones(1))
    clock.expect(receive.done, 0.5, began, overshoot=True)
    assert receive.exception().ranks == [0]
    assert members[1].shrink().size == shrinking.result().size == 2


def check_closing_with_a_pending_send(clock, pool):
    sender, _receiver = plait.init_devices(2)
    sent = sender.send(np.ones(65_537, "uint8"), 1, wait=False)
    began, closing = clock.now(), pool.submit(sender.close)
    clock.expect(sent.done, 60, began, overshoot=True)
    closing.result()


def check_a_newcomer(clock, pool):
    with plait.init() as world:
        began, joining = clock.now(), pool.submit(plait.join, address := world.address)
        logged(0, "to be admitted")
        clock.expect(lambda: said("has waited 30 s to join"), 30, began)
        clock.expect(joining.done, 1800, began, overshoot=True)
        with pytest.raises(plait.DeadlineError, match="after 1800 s"):
            joining.result()
    began, joining = clock.now(), pool.submit(plait.join, address)
    clock.expect(joining.done, 5, began, overshoot=True)
    assert "no member answers" in str(joining.exception())


def test_how_long_calls_and_newcomers_wait(tmp_path):
    def body():
        clock, pool = Clock(), ThreadPoolExecutor(2)
        check_a_late_rank(clock, pool)
        check_the_deadline_of_a_shrink(clock, pool)
        check_a_call_that_waits_for_a_shrinking_rank(clock, pool)
        check_closing_with_a_pending_send(clock, pool)
        os.environ["PLAIT_LOG"] = "info"
        check_a_newcomer(clock, pool)

    succeed(1, body, env=Clock(tmp_path).env)


def test_a_frozen_rank_is_warned_of_after_5_s_and_lost_after_60(tmp_path):
    def body():
        clock, world = Clock(), plait.init()
        pid = int(world.broadcast(np.array(os.getpid()), 1))
        if world.rank == 1:
            os.kill(pid, signal.SIGSTOP)
        wait_until(lambda: stopped(pid))
        began, call = clock.now(), world.barrier(wait=False)
        # Its last heartbeat may have come a second before.
        clock.expect(lambda: said("has not answered .* 5 s"), 4, began, overshoot=True)
        clock.expect(call.done, 55, began, overshoot=True)
        with pytest.raises(plait.PeerError, match=r"has not answered .* 60 s"):
            call.wait()

    succeed(2, body, env=Clock(tmp_path).env, wait_for=[0])


def test_deadlines_run_while_the_job_is_suspended(tmp_path):
    def body():
        first, _second = plait.init_devices(2)
        call = first.barrier(wait=False, timeout="1h")
        Clock().skip(3600)  # What a process sees when it is resumed.
        with pytest.raises(plait.DeadlineError):
            call.wait()

    succeed(1, body, env=Clock(tmp_path).env)


def test_when_a_rank_runs_out_in_start_up_rank_0_waits_5_s_for_the_others(tmp_path):
    def body():
        if os.environ["RANK"] == "1":
            use_up_address_space(but=8 << 20)
            with pytest.raises(plait.Error, match="cannot start the thread"):
                plait.init()
            Path("failed").touch()
            return
        clock = Clock()
        began, joining = clock.now(), ThreadPoolExecutor(1).submit(plait.init)
        wait_until(Path("failed").exists)
        clock.expect(joining.done, 5, began, overshoot=True)
        assert re.search("rank 1.*cannot start the thread", str(joining.exception()))

    env = {**Clock(tmp_path).env, "WORLD_SIZE": "3"}
    succeed(2, body, env=env, prefix=lambda rank: ["prlimit", f"--stack={16 << 20}"])


def hung_up(callers):
    poll = select.poll()
    for caller in callers:
        poll.register(caller, select.POLLIN)
    ended = dict(poll.poll(0))
    return [number for number, caller in enumerate(callers) if caller.fileno() in ended]


def test_silent_callers_get_10_s_and_one_warning_in_that_time_and_the_oldest_make_room(tmp_path):
    def body():
        clock = Clock()
        with plait.init() as world, contextlib.ExitStack() as stack:
            world.barrier()
            if world.rank == 0:
                [own] = listening_addresses()
                address = ("127.0.0.1", int(own.split(":")[1], 16))

                def call(count):
                    made = (socket.create_connection(address) for _ in range(count))
                    return [stack.enter_context(caller) for caller in made]

                began, crowd = clock.now(), call(256 + 2 * 2 + 3)
                wait_until(lambda: len(hung_up(crowd)) >= 3)
                assert hung_up(crowd) == [0, 1, 2] or clock.now() - began >= 10
                clock.expect(lambda: hung_up(crowd[-1:]), 10, began, overshoot=True)
                wait_until(lambda: len(hung_up(crowd)) == len(crowd))
                assert 1 <= len(said("dropped a connection")) <= 1 + (clock.now() - began) / 10
            world.barrier()

    succeed(2, body, env={**Clock(tmp_path).env, "PLAIT_TRANSPORT": "tcp"})
