"""Ranks that are real processes, and die, leave, disagree or are interrupted."""

import os
import signal
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import plait
from jobs import launch, succeed, wait_until


@pytest.mark.parametrize(("ranks", "victim"), [(2, 1), (3, 0), (10, 6)])
@pytest.mark.parametrize("moment", ["before", "during"])
def test_a_killed_rank_is_named_by_all(any_link, ranks, victim, moment):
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
            assert moment == "during" or "last finished call was broadcast #1." in str(e.value)

    survivors = [rank for rank in range(ranks) if rank != victim]
    succeed(ranks, body, victim, moment, env=any_link, wait_for=survivors)


def test_a_rank_may_vanish_right_after_its_last_call(any_link):
    def body():
        world = plait.init()
        x = world.broadcast(np.full(3_000_000, world.rank), root=0)
        os._exit(0 if (x == 0).all() else 1)

    succeed(4, body, env=any_link)


def test_disagreement_is_a_table(any_link):
    def body():
        with plait.init() as world:
            with pytest.raises(plait.MismatchError) as caught:
                world.all_reduce(np.ones(8, "int32" if world.rank == 2 else "float32"))
            assert caught.value.ranks == [2]
            print(caught.value)

    for outcome in succeed(3, body, env=any_link):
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
def test_ctrl_c_ends_a_wait_and_tells_the_others(any_link, blocking):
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

    succeed(2, body, blocking, env=any_link)


@pytest.mark.parametrize("absent", [0, 1])
def test_a_rank_that_never_joins_is_named(link, absent):
    def body(absent):
        if int(os.environ["RANK"]) != absent:
            with pytest.raises(plait.DeadlineError, match=f"rank {absent} of 2 did not join"):
                plait.init(timeout=0.5)

    succeed(2, body, absent, env=link)


@pytest.mark.parametrize("early", [0, 1])
def test_a_rank_that_tries_again_meets_one_that_has_just_started(early):
    def body(early):
        if int(os.environ["RANK"]) == early:
            with pytest.raises(plait.DeadlineError, match="did not join"):
                plait.init(timeout=0.1)
            Path("gave_up").touch()
        wait_until(Path("gave_up").exists)
        for _ in range(5):  # Each is kept from the store of the one before.
            with plait.init() as world:
                x = np.ones(1)
                world.all_reduce(x)
                assert x[0] == 2

    succeed(2, body, early)


@pytest.mark.parametrize("impatient", [0, 1])
def test_ctrl_c_in_start_up_tells_the_ranks_that_have_come(impatient):
    def body(impatient):
        def store_connections():
            return Path("/proc/net/unix").read_text().count(f"@plait-store-{port}\n") - 1

        def interrupt():
            wait_until(lambda: store_connections() >= 2)
            time.sleep(0.5)  # The handshake that follows the connection gives no event.
            os.kill(os.getpid(), signal.SIGINT)

        signal.signal(signal.SIGINT, signal.default_int_handler)
        rank, port = int(os.environ["RANK"]), os.environ["MASTER_PORT"]
        if rank == impatient:
            threading.Thread(target=interrupt).start()
            with pytest.raises(KeyboardInterrupt):
                plait.init()
        elif rank < 2:
            with pytest.raises(plait.CancelledError, match=f"rank {impatient} was interrupted"):
                plait.init()

    succeed(3, body, impatient)


@pytest.mark.parametrize("how", ["with", "finally", "bare", "beside a thread"])
def test_an_uncaught_exception_reaches_the_others(any_link, how):
    def body(how):
        def stay():
            with pytest.raises(plait.Error):
                world.recv(np.ones(1))

        world = plait.init()
        world.barrier()
        if world.rank == 0 and how == "with":
            with world:
                raise KeyError("lost")
        if world.rank == 0 and how == "finally":
            try:
                raise KeyError("lost")
            finally:
                world.close()
        if world.rank == 0:
            if how == "beside a thread":
                threading.Thread(target=stay).start()
            raise KeyError("lost")
        words = r"rank 0 \(host .*, pid \d+\) .* after call #1: it raised KeyError: 'lost'"
        with pytest.raises(plait.PeerError, match=words):
            world.barrier()

    assert [outcome.code for outcome in launch(3, body, how, env=any_link)] == [1, 0, 0]


@pytest.mark.parametrize("how", ["exit", "close", "abort"])
def test_a_rank_that_leaves_a_subgroup_or_aborts_it_is_named(link, how):
    def body(how):
        world = plait.init()
        group = world.split(None if world.rank == 0 else 0)
        if group is None:
            return
        group.barrier()
        if group.rank == 0:
            {"exit": lambda: None, "close": group.close, "abort": lambda: group.abort("why")}[how]()
            return
        words = r"rank 0 \(global rank 1, host .* left the group after call #1"
        if how == "abort":
            words = r"rank 0 aborted the group: why\nRank 0 of this group is global rank 1"
        with pytest.raises(
            plait.CancelledError if how == "abort" else plait.PeerError, match=words
        ):
            group.barrier()

    succeed(4, body, how, env=link)


def test_ctrl_c_ends_the_wait_for_a_send_at_closing():
    def body():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        world = plait.init()
        if world.rank == 0:
            world.send(np.ones(100_000), 1, wait=False)
            threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
            with pytest.raises(KeyboardInterrupt):
                world.close()
        else:
            with pytest.raises(plait.PeerError, match=r"rank 0 .* left"):
                world.barrier()

    succeed(2, body, env={"PLAIT_PEER_TIMEOUT": "9999"})
