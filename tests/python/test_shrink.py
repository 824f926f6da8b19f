"""Carrying on after real processes have died."""

import os
import signal

import numpy as np
import pytest

import plait
from jobs import die, logged, resources, succeed


@pytest.mark.parametrize(("first", "second"), [(0, 1), (3, 0)])
def test_survivors_agree_though_a_second_rank_dies_meanwhile(link, first, second):
    def body(first, second):
        with plait.init() as world:
            original = world
            if world.rank == first:
                die()
            with pytest.raises(plait.PeerError):
                world.all_reduce(np.ones(300_000))
            if world.rank == second:
                die()
            world = world.shrink()
            assert world.global_ranks == sorted({0, 1, 2, 3, 4} - {first, second})
            assert world.all_gather(np.array([original.rank])).tolist() == world.global_ranks
            assert world.split(world.rank % 2).all_reduce(np.array(1)) == 2 - world.rank % 2
        with pytest.raises(plait.Error, match="closed"):
            world.barrier()

    survivors = sorted({0, 1, 2, 3, 4} - {first, second})
    assert {o.err for o in succeed(5, body, first, second, env=link, wait_for=survivors)} == {""}


def test_the_last_rank_may_go_on_alone_and_leaves_nothing_behind(link):
    def body():
        plait.empty(1)  # The heap's descriptor stays.
        before = resources()
        with plait.init() as world:
            while world.size > 1:
                if world.rank == 0:
                    die()
                with pytest.raises(plait.PeerError):
                    world.barrier()
                world = world.shrink()
            assert world.global_ranks == [2]
        assert resources() == before

    succeed(3, body, env=link, wait_for=[2])


@pytest.mark.parametrize("frozen", [0, 1])
def test_of_two_ranks_only_the_lower_goes_on_without_a_silent_one(frozen):
    def body(frozen):
        world = plait.init()
        if world.rank == frozen:
            os.kill(os.getpid(), signal.SIGSTOP)
        with pytest.raises(plait.PeerError):
            world.barrier()
        if frozen == 1:
            assert world.shrink().size == 1
        else:
            with pytest.raises(plait.PeerError, match="no majority: 1 of the 2"):
                world.shrink()

    succeed(2, body, frozen, env={"PLAIT_PEER_TIMEOUT": "2"}, wait_for=[1 - frozen])


@pytest.mark.parametrize("shrunk_before", [0, 1, 2])
def test_shrinking_reaches_a_rank_that_waits_in_an_older_subgroup(shrunk_before):
    def body(shrunk_before):
        world = plait.init()
        pair = world.split(0 if world.rank < 2 else None)
        for _ in range(shrunk_before):
            world = world.shrink()
        if world.rank == 2:
            die()
        with pytest.raises(plait.PeerError, match=r"rank 2 .* (died|has exited)"):
            (pair if world.rank == 1 else world).barrier()
        assert world.shrink().global_ranks == [0, 1]

    succeed(3, body, shrunk_before, wait_for=[0, 1])


def test_a_rank_that_is_slow_to_shrink_is_warned_of():
    def body():
        with plait.init() as world:
            if world.rank == 1:
                logged(0, 'to shrink group "world", and the call is missing from rank 1')
            assert world.shrink().size == 2

    assert succeed(2, body, env={"PLAIT_STALL_WARNING": "1"})[0].err.count("to shrink") == 1
