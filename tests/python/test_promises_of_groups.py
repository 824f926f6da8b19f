"""What the manual promises of collectives, failures and clusters, where no other test holds it."""

import os
import re
import signal

import numpy as np
import pytest

import plait
from jobs import logged, succeed


def test_a_signal_handler_runs_after_a_blocking_call_even_for_ctrl_c():
    def body():
        with plait.init() as world:
            x, seen = np.ones(100_000), []
            pids = world.all_gather(np.array([os.getpid()]))
            for number in (signal.SIGUSR1, signal.SIGINT):
                signal.signal(number, lambda *_: seen.append(x.min()))
            if world.rank == 1:
                logged(0, r"has waited .* in all_reduce")
                for number in (signal.SIGUSR1, signal.SIGINT):
                    os.kill(int(pids[0]), number)
            world.all_reduce(x)
            world.barrier()
            assert seen == ([2, 2] if world.rank == 0 else [])

    succeed(2, body, env={"PLAIT_STALL_WARNING": "0.2"})


def test_a_forked_child_reads_zeros_once_the_parent_has_freed_an_array():
    def body():
        x = plait.empty(1 << 20, "int8")
        x[:] = 7
        freed, tell = os.pipe()
        if (child := os.fork()) == 0:
            os.close(tell)
            os.read(freed, 1)
            os._exit(int(x.any()))
        del x
        os.close(tell)
        assert os.waitpid(child, 0)[1] == 0

    succeed(1, body)


def test_the_latest_16384_failed_keys_are_remembered():
    def body():
        first, second = plait.init_devices(2)

        def lengths(key, *counts):
            return [
                member.all_reduce(np.ones(count), key=str(key), wait=False)
                for member, count in zip((first, second), counts, strict=True)
            ]

        def fail(futures):
            for future in futures:
                with pytest.raises(plait.MismatchError):
                    future.wait()

        for key in range(16_384):
            fail(lengths(key, 1, 2))
        fail(lengths(0, 1, 1))
        fail(lengths(16_384, 1, 2))
        assert [future.wait()[0] for future in lengths(0, 1, 1)] == [2, 2]

    succeed(1, body)


def test_an_exception_that_is_caught_before_the_group_closes_shows_only_as_leaving():
    def body():
        with plait.init() as world:
            if world.rank == 1:
                with pytest.raises(KeyError):
                    raise KeyError("private")
                return
            with pytest.raises(plait.PeerError, match=r"rank 1 .* left the group") as error:
                world.barrier()
            assert "private" not in str(error.value)

    succeed(2, body)


def test_a_subgroup_goes_on_after_its_parent_has_shrunk():
    def body():
        with plait.init() as world, world.split(0) as subgroup:
            smaller = world.shrink()
            smaller.barrier()
            assert subgroup.all_reduce(np.array(1)) == 2

    succeed(2, body)


def test_a_large_group_on_one_host_doubles_up_to_16_kib_and_then_takes_the_ring():
    def body():
        members = plait.init_devices(9)
        for size in (16_384, 16_385):
            for future in [m.all_reduce(np.ones(size, "int8"), wait=False) for m in members]:
                future.wait()

    [outcome] = succeed(1, body, env={"PLAIT_LOG": "debug"})
    chosen = re.findall(r"\b(recursive_doubling|ring|direct|one_shot|hierarchical)\b", outcome.err)
    assert list(dict.fromkeys(chosen)) == ["recursive_doubling", "ring"]
