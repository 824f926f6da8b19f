"""Ranks that are real processes: results, and ranks that die, freeze or disagree."""

import os
import signal
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import plait
from jobs import launch, succeed


@pytest.mark.parametrize("ranks", [2, 5])
def test_collectives(link, ranks):
    def body():
        with plait.init() as world:
            n = world.size
            for count in (0, 1, 5003, 1_000_003):
                for make in (np.empty, plait.empty):
                    x = make(count, "float32")
                    x[:] = np.arange(count) + world.rank
                    world.all_reduce(x, "mean")
                    assert np.array_equal(x, np.arange(count) + (n - 1) / 2)
                    x[:] = world.rank
                    assert np.array_equal(world.all_gather(x), np.repeat(np.arange(n), count))
                    assert (world.broadcast(x, root=n - 1) == n - 1).all()

    succeed(ranks, body, env=link)


def test_two_groups_at_once_and_one_after_them():
    def body():
        with plait.init() as a, plait.init() as b:
            order = (a, b) if a.rank == 0 else (b, a)
            futures = {g: g.all_reduce(np.full(99_999, 1 + (g is b)), wait=False) for g in order}
            assert (futures[a].wait()[-1], futures[b].wait()[-1]) == (2, 4)
        with plait.init() as c:
            c.barrier()

    succeed(2, body)


def test_processes_with_different_numbers_of_devices():
    def body():
        groups = plait.init_devices(3 if os.environ["RANK"] == "0" else 2)
        assert [group.rank for group in groups] in ([0, 1, 2], [3, 4])
        futures = [
            group.all_reduce(np.full(99_999, group.rank), subdivisions=[0, -1], wait=False)
            for group in groups
        ]
        assert all((future.wait() == 10).all() for future in futures)

    succeed(2, body)


@pytest.mark.parametrize(("ranks", "victim"), [(2, 1), (3, 0), (10, 6)])
@pytest.mark.parametrize("moment", ["before", "during"])
def test_a_killed_rank_is_named_by_all(link, ranks, victim, moment):
    def body(victim, moment):
        with plait.init() as world:
            x = plait.empty(1_000_000, "float32")
            pid = world.broadcast(np.array(os.getpid()), victim)
            if world.rank == victim:
                threading.Timer(0.05, os.kill, (int(pid), signal.SIGKILL)).start()
                if moment == "before":
                    threading.Event().wait()

            def work():
                while True:
                    x[:] = 1
                    assert (world.all_reduce(x) == world.size).all()

            with pytest.raises(plait.PeerError, match=rf"rank {victim} \(host .*{pid}\) died") as e:
                work()
            assert e.value.ranks == [victim]

    survivors = [rank for rank in range(ranks) if rank != victim]
    succeed(ranks, body, victim, moment, env=link, wait_for=survivors)


def test_a_frozen_rank_is_named(link):
    def body():
        with plait.init() as world:
            world.barrier()
            if world.rank == 1:
                os.kill(os.getpid(), signal.SIGSTOP)
            with pytest.raises(plait.PeerError, match=r"rank 1 .* has not answered"):
                world.barrier()

    succeed(3, body, env={**link, "PLAIT_PEER_TIMEOUT": "3"}, wait_for=[0, 2])


@pytest.mark.parametrize("inside_with", [True, False])
def test_an_uncaught_exception_reaches_the_others(inside_with):
    def body(inside_with):
        world = plait.init()
        if world.rank == 1 and inside_with:
            with world:
                raise KeyError("lost")
        if world.rank == 1:
            raise KeyError("lost")
        with pytest.raises(plait.PeerError, match=r"rank 1 .* raised KeyError: 'lost'"):
            world.barrier()

    assert [outcome.code for outcome in launch(3, body, inside_with)] == [0, 1, 0]


def test_a_rank_may_vanish_right_after_its_last_call(link):
    def body():
        world = plait.init()
        x = world.broadcast(np.full(3_000_000, world.rank), root=0)
        os._exit(0 if (x == 0).all() else 1)

    succeed(4, body, env=link)


def test_disagreement_is_a_table(link):
    def body():
        with plait.init() as world:
            with pytest.raises(plait.MismatchError) as caught:
                world.all_reduce(np.ones(8, "int32" if world.rank == 2 else "float32"))
            assert caught.value.ranks == [2]
            print(caught.value)

    for outcome in succeed(3, body, env=link):
        assert outcome.out == (
            'all_reduce #1 on group "world" failed: rank 2 disagrees with the others on the type:\n'
            "  rank 0 and rank 1: all_reduce of 8 float32 with sum\n"
            "  rank 2: all_reduce of 8 int32 with sum  <--\n"
        )


def test_a_bad_argument_on_one_rank_reaches_the_others():
    def body():
        with plait.init() as world:
            kind = plait.ArgumentError if world.rank == 1 else plait.MismatchError
            with pytest.raises(kind, match=r'#1|rank 1 made an invalid call(.|\n)*"avg"'):
                world.all_reduce(np.ones(2), "avg" if world.rank == 1 else "sum")

    succeed(3, body)


@pytest.mark.parametrize("blocking", [True, False])
def test_ctrl_c_ends_a_wait_and_tells_the_others(blocking):
    def body(blocking):
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with plait.init() as world:
            if world.rank == 0:
                # The timer's thread runs only because the call has released the GIL.
                threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
                with pytest.raises(KeyboardInterrupt):
                    world.barrier() if blocking else world.barrier(wait=False).wait()
            else:
                with pytest.raises(plait.CancelledError, match="rank 0"):
                    world.barrier(key="never")

    succeed(2, body, blocking)


def test_a_rank_that_never_joins_is_named():
    def body():
        if os.environ["RANK"] == "0":
            with pytest.raises(plait.DeadlineError, match="rank 1 of 2 did not join"):
                plait.init(timeout=0.5)

    succeed(2, body)


def test_another_token_is_refused():
    def body():
        os.environ["PLAIT_TOKEN"] = os.environ["RANK"]
        with pytest.raises(plait.MismatchError, match="PLAIT_TOKEN differs"):
            plait.init()

    succeed(2, body, wait_for=[1])


def test_a_forked_child_gets_an_error_and_keeps_nobody_alive():
    def body():
        world = plait.init()
        shared = plait.empty(1, "int8")
        if (child := os.fork()) == 0:
            with pytest.raises(plait.Error, match="inherited through fork"):
                world.barrier()
            shared[0] = 7
            plait.empty(1, "int8")[0] = 9
            raise SystemExit(0)
        assert (os.waitpid(child, 0)[1], shared[0]) == (0, 7)
        world.barrier()
        if world.rank == 1:
            if os.fork() == 0:
                while os.path.exists("rank.py"):  # Until the test is over.
                    time.sleep(0.05)
            os._exit(0)
        with pytest.raises(plait.PeerError, match=r"rank 1 .* died"):
            world.barrier()

    succeed(2, body)


def listening_addresses():
    sockets = {os.path.realpath(fd).rsplit("/")[-1] for fd in Path("/proc/self/fd").iterdir()}
    tables = [Path("/proc/net", name) for name in ("tcp", "tcp6")]
    rows = [line.split() for t in tables if t.exists() for line in t.read_text().splitlines()[1:]]
    return [row[1] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in sockets]


def test_a_job_on_one_host_listens_on_loopback_only_and_leaves_nothing(link):
    def body():
        def resources():
            return len(os.listdir("/proc/self/fd")), "plait-links" in Path(
                "/proc/self/maps"
            ).read_text()

        plait.empty(1)  # The heap's descriptor stays.
        before = resources()
        for _ in range(20):
            with plait.init() as world:
                world.all_reduce(np.ones(100_000))
                hosts = [address.split(":")[0] for address in listening_addresses()]
                assert hosts == (["0100007F"] if os.environ["PLAIT_TRANSPORT"] == "tcp" else [])
        assert resources() == before

    succeed(2, body, env=link)


def test_exit_is_quiet_with_a_daemon_thread_in_a_call():
    def body():
        def wait():
            with pytest.raises(plait.Error):
                world.barrier(key=str(world.rank))

        world = plait.init()
        threading.Thread(target=wait, daemon=True).start()
        world.barrier()

    assert [outcome.err for outcome in succeed(2, body)] == ["", ""]
