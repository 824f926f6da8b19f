"""Faults, and carrying on after them, through torch.distributed."""

import os
import signal
import threading
from contextlib import nullcontext
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

import plait
import plait.torch
from jobs import die, launch, logged, succeed, wait_until


def total(group=None):
    dist.all_reduce(x := torch.tensor(int(os.environ["RANK"])), group=group)
    return x.item()


def test_the_world_goes_on_without_the_rank_that_kept_the_store(link):
    def body():
        dist.init_process_group("plait")
        first = dist.get_rank()
        pair, _ = dist.new_subgroups_by_enumeration([[0, 1], [2, 3]])
        if first == 0:
            die()
        # Rank 3 waits where nobody has died, until rank 2 begins to shrink.
        with pytest.raises(plait.PeerError, match=r"rank 0 .* died"):
            total(None if first == 2 else pair)
        assert plait.torch.shrink() is dist.group.WORLD
        assert (dist.get_rank(), dist.get_world_size(), total()) == (first - 1, 3, 6)
        nn.parallel.DistributedDataParallel(nn.Linear(2, 2))(torch.ones(2)).sum().backward()
        later = dist.new_group([1, 2])
        assert first == 1 or total(later) == 5
        dist.barrier()
        dist.destroy_process_group()

    assert {o.err for o in succeed(4, body, env=link, wait_for=[1, 2, 3])} == {""}


def test_each_fault_is_named_in_a_subgroup_which_then_shrinks(link):
    def body():
        dist.init_process_group("plait")
        rank = dist.get_rank()
        group = dist.new_group([1, 2, 3])
        if rank > 0:
            with pytest.raises(plait.MismatchError, match="Rank 0 of this group is global rank 1"):
                dist.broadcast(torch.ones(1), 1 if rank == 1 else 2, group)
            group = plait.torch.shrink(group)
            if rank == 1:
                for other in (2, 3):
                    logged(other, r"rank 0 \(global rank 1, .*: in no call.*<--")
                group.abort()
            with pytest.raises(plait.CancelledError, match="rank 0 aborted"):
                total(group)
            group = plait.torch.shrink(group)
            assert total(group) == 6
        assert total(dist.new_group()) == 6
        if rank == 1:
            try:
                raise KeyError("lost")
            finally:
                dist.destroy_process_group()
        if rank > 0:
            with pytest.raises(plait.PeerError, match=r"global rank 1, .* raised KeyError: 'lost'"):
                total(group)
            group = plait.torch.shrink(group)
            assert dist.get_process_group_ranks(group) == [2, 3]
            assert total(group) == 5

    outcomes = launch(4, body, env={**link, "PLAIT_STALL_WARNING": "3"})
    assert [o.code for o in outcomes] == [0, 1, 0, 0], "".join(o.err for o in outcomes)


def test_a_frozen_rank_is_named_and_left_out():
    def body():
        dist.init_process_group("plait")
        if dist.get_rank() == 1:
            os.kill(os.getpid(), signal.SIGSTOP)
        with pytest.raises(plait.PeerError, match=r"rank 1 .* has not answered"):
            dist.barrier()
        assert total(plait.torch.shrink()) == 2

    succeed(3, body, env={"PLAIT_PEER_TIMEOUT": "3"}, wait_for=[0, 2])


@pytest.mark.parametrize("absent", [0, 1])
def test_a_rank_that_never_joins_is_named(absent):
    def body(absent):
        if int(os.environ["RANK"]) != absent:
            with pytest.raises(plait.DeadlineError, match=f"rank {absent}") as caught:
                dist.init_process_group("plait", timeout=timedelta(seconds=1))
            assert caught.value.ranks == [absent]

    succeed(2, body, absent)


def test_ctrl_c_ends_a_backward_pass_that_waits_for_a_late_rank():
    def body():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        dist.init_process_group("plait")
        model = nn.parallel.DistributedDataParallel(nn.Linear(2, 2))
        if dist.get_rank() == 1:
            wait_until(Path("returned").exists)
            with pytest.raises(plait.CancelledError, match=r"rank 0 .* interrupted"):
                dist.barrier()
            return

        def interrupt():
            logged(0, "rank 1 has not made the call")
            os.kill(os.getpid(), signal.SIGINT)

        threading.Thread(target=interrupt).start()
        # Python runs a handler at its next call, and older releases make none on their way out.
        calling_out = torch.enable_grad() if torch.__version__ < "2.13" else nullcontext()
        with pytest.raises(KeyboardInterrupt), calling_out:
            model(torch.ones(2)).sum().backward()
        Path("returned").touch()

    succeed(2, body, env={"PLAIT_STALL_WARNING": "2"})


def test_pytorchs_own_split_and_abort():
    def body():
        dist.init_process_group("plait")
        rank, cpu = dist.get_rank(), torch.device("cpu")
        part = dist.group.WORLD.split_group([0, 2] if rank != 1 else [1], group_name="part")
        part.allreduce([x := torch.tensor(rank)]).wait()
        assert x == (1 if rank == 1 else 2)

        group = dist.new_group()
        if rank == 1:
            dist.distributed_c10d._abort_process_group(group)
        else:
            work = dist.barrier(group, async_op=True)
            assert work.get_future_result().wait() == 2
            assert "COMM_ERROR" in str(group._get_backend(cpu).get_error())
        dist.barrier()

    succeed(3, body)


@pytest.mark.skipif(not hasattr(dist, "shrink_group"), reason="this release has no such hook")
def test_pytorchs_own_shrink():
    def body():
        dist.init_process_group("plait")
        dist.barrier()
        if dist.get_rank() == 2:
            die()
        dist.shrink_group([2], shrink_flags=dist.distributed_c10d.SHRINK_ABORT)
        assert (dist.get_world_size(), total()) == (2, 1)
        nn.parallel.DistributedDataParallel(nn.Linear(2, 2))(torch.ones(2)).sum().backward()

    succeed(3, body, wait_for=[0, 1])


@pytest.mark.skipif(not hasattr(dist, "_reconfigure"), reason="this release has no such hook")
def test_pytorchs_own_reconfigure():
    def body():
        rank, store = int(os.environ["RANK"]), dist.FileStore("store", 99)
        dist.init_process_group(
            "plait", store=store, rank=rank, world_size=3, enable_reconfigure=True
        )
        with pytest.raises(plait.Error, match="until it is reconfigured"):
            total()
        store.set(f"handle/{rank}", dist._get_reconfigure_handle())
        handles = [store.get(f"handle/{other}").decode() for other in range(3)]
        if rank < 2:
            dist._reconfigure(1, set(handles[:2])).wait()
            assert total() == 1
        if rank == 0:
            die()
        if rank == 1:
            dist.group.WORLD.register_abort_hook(
                7, lambda: print("hooked") or dist.group.WORLD.abort()
            )
            with pytest.raises(plait.PeerError):
                total()
        dist._reconfigure(2, handles[:0:-1]).wait()
        assert (dist.get_rank(), dist.get_world_size(), total()) == (2 - rank, 2, 3)

    assert [outcome.out for outcome in succeed(3, body, wait_for=[1, 2])] == ["hooked\n", ""]
