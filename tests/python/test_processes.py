"""Ranks that are real processes: results, forks and exits."""

import os
import threading
import time

import numpy as np
import pytest

import plait
from jobs import listening_addresses, resources, succeed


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


def test_a_job_on_one_host_listens_on_loopback_only_and_leaves_nothing(link):
    def body():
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
