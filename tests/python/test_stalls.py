"""Ranks that are frozen, busy or late, and looking inside a job."""

import ctypes
import os
import re
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest

import plait
from jobs import PLAIT, logged, run, succeed, wait_until


def stopped(pid):
    return Path(f"/proc/{pid}/stat").read_text().rsplit(")")[-1].split()[0] == "T"


def test_a_frozen_rank_is_warned_of_and_dropped_and_learns_that_when_it_wakes(link):
    def body():
        world = plait.init()
        pid = int(world.broadcast(np.array(os.getpid()), 0))
        x = plait.empty(500_000, "int32")
        x[:] = 1
        if world.rank == 0:
            os.kill(pid, signal.SIGSTOP)
            with pytest.raises(plait.PeerError, match="this rank was dropped: rank 0"):
                world.all_reduce(x)
            with pytest.raises(plait.PeerError, match="this rank was dropped"):
                world.shrink()
            Path("woken").touch()
            return
        words = rf"rank 0 \(host .*{pid}\) has not answered .* 7 s .* call was broadcast #1"
        with pytest.raises(plait.PeerError, match=words):
            world.all_reduce(x)
        fewer = world.shrink()
        x[:] = 1
        if fewer.rank == 0:
            os.kill(pid, signal.SIGCONT)
        while not fewer.all_reduce(np.array(Path("woken").exists())):
            assert (fewer.all_reduce(x.copy()) == 5).all()
        assert (x == 1).all()

    # Of six ranks, rank 3 is not a neighbour of rank 0.
    for outcome in succeed(6, body, env={**link, "PLAIT_PEER_TIMEOUT": "7"})[1:]:
        assert len(re.findall(r"warning.* rank 0 .* has not answered .* 5 s", outcome.err)) == 1
        assert outcome.err.count("warning") == 1


def test_neither_holding_the_gil_nor_suspending_the_job_is_death(link):
    def body():
        with plait.init() as world:
            pids = " ".join(map(str, world.all_gather(np.array([os.getpid()]))))
            if world.rank == 1:
                ctypes.PyDLL(None).sleep(3)
            pending = world.barrier(wait=False)
            if world.rank == 0:
                pending.wait()
                subprocess.run(
                    f"kill -STOP {pids}; sleep 3; kill -CONT {pids}", shell=True, check=True
                )
            assert world.all_reduce(np.array(1)) == 3

    outcomes = succeed(3, body, env={**link, "PLAIT_PEER_TIMEOUT": "2"})
    assert [outcome.err for outcome in outcomes] == [""] * 3


def test_a_late_rank_gets_one_warning_whose_command_shows_the_job(link):
    def body():
        with plait.init() as world:
            other = world.split(0)
            world.barrier()
            if world.rank == 0:
                os.environ.pop("PLAIT_TOKEN")
                for rank in (1, 2):  # The first may warn of either group.
                    command = logged(rank, r"run: plait (status \S+)\n")[1]
                print(run(PLAIT, *command.split()).out)
            elif world.rank == 1:
                other.barrier(key="elsewhere", wait=False)
            world.all_reduce(np.ones(1))

    env = {**link, "PLAIT_STALL_WARNING": "3", "PLAIT_TOKEN": "secret"}
    late, _, waiting = succeed(3, body, env=env)
    assert waiting.err.count("warning") == 1
    assert re.search(
        r'waited 3 s in all_reduce #\d+ on group "world", and rank 0 has not made', waiting.err
    )
    assert re.search(r"rank 0 \(host .*\): in no call, after barrier #\d+  <--", waiting.err)
    kind = link["PLAIT_TRANSPORT"]
    for row in (
        rf"0 .* \d+ +{kind} 1-2 +in no call, after barrier #\d+",
        rf'1 .* {kind} 0,2 +in barrier "elsewhere" on group "world/0" for .* s, all_reduce #.* s',
        rf"2 .* {kind} 0-1 +in all_reduce #\d+ for \d+\.\d s",
    ):
        assert re.search(f"^{row}$", late.out, re.MULTILINE), late.out


@pytest.mark.parametrize("key", [None, "k"])
def test_a_deadline_names_the_late_rank_even_in_a_large_group(link, key):
    def body(key):
        with plait.init() as world:
            if world.rank == 7:
                return wait_until(lambda: len(list(Path().glob("*.failed"))) == 9)
            if world.rank == 0:
                wait_until(lambda: len(list(Path().glob("*.made"))) == 8)
            call = world.barrier(key=key, wait=False, timeout=0.1 if world.rank == 0 else None)
            Path(f"{world.rank}.made").touch()
            with pytest.raises(plait.DeadlineError, match="and rank 7 has not made the call") as e:
                call.wait()
            Path(f"{world.rank}.failed").touch()
            assert e.value.ranks == [7]
            assert "rank 0 to rank 6, rank 8 and rank 9: in barrier" in str(e.value)

    succeed(10, body, key, env=link)


def test_status_shows_a_frozen_and_a_dead_rank_and_explains_what_it_cannot_ask():
    def body():
        world = plait.init()
        pids = world.all_gather(np.array([os.getpid()]))
        if world.rank > 0:
            os.kill(os.getpid(), signal.SIGSTOP if world.rank == 1 else signal.SIGKILL)
        wait_until(lambda: stopped(pids[1]))
        with pytest.raises(plait.PeerError):
            world.recv(np.ones(1), 2)
        own, frozen, dead = (
            run(PLAIT, "status", logged(rank, r"joined .* plait status (\S+)\n")[1])
            for rank in range(3)
        )
        assert re.search(r"^1 .* does not answer.*\n2 .* is out of the group$", own.out, re.M)
        assert (frozen.code, dead.code) == (1, 1)
        assert "may be frozen" in frozen.err
        assert "while the group exists" in dead.err

    succeed(3, body, env={"PLAIT_LOG": "info"}, wait_for=[0])
    assert run(PLAIT, "status", "somewhere").code == 2
