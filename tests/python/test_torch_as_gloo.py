"""The ways in which programs say Gloo, and what PyTorch does for Gloo alone."""

import json
import os
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn

import plait.torch
from jobs import PATIENCE, run, succeed, wait_until


def test_a_program_that_does_not_ask_finds_only_the_start_wrapped():
    code = """
import torch
c10d, ddp = torch.distributed.distributed_c10d, torch.nn.parallel.DistributedDataParallel
for holder in (c10d, ddp, c10d.ProcessGroup):
    for name, value in list(vars(holder).items()):
        if type(value) is type(lambda: 0) and "plait" in value.__globals__["__name__"]:
            print(name)
"""
    older = {"monitored_barrier", "_new_process_group_helper"}
    wrapped = set(run(sys.executable, "-I", "-c", code).out.split())
    assert wrapped - (older if torch.__version__ < "2.16" else set()) == {"init_process_group"}


@pytest.mark.parametrize("as_gloo", ["0", "1"])
def test_groups_that_are_built_by_hand(as_gloo):
    def body(as_gloo):
        names = [dist, dist.distributed_c10d, torch._C._distributed_c10d]
        [gloo] = {module.ProcessGroupGloo for module in names}
        kind = gloo if as_gloo == "1" else plait.torch.ProcessGroupPlait
        rank, store = int(os.environ["RANK"]), dist.FileStore("store", 99)

        class Counting(kind):
            def __init__(self, rank):
                super().__init__(store, rank, 2)
                self.calls = 0

            def allreduce(self, tensor):
                self.calls += 1
                return super().allreduce(tensor)

        options = kind._Options()
        options._timeout = limit = timedelta(minutes=7)
        options._devices = [kind.create_device(hostname="127.0.0.1")]
        backends = [
            kind(store, rank, 2, limit),
            kind(store=store, rank=rank, size=2, timeout=limit),
            kind(store, rank, 2, options),
            kind(store, rank, 2, options=options),
            counting := Counting(rank),
        ]
        assert [it.options._timeout.seconds for it in backends] == [420] * 4 + [1800]
        for backend in backends:
            backend.allreduce(x := torch.ones(1)).wait()
            assert (x.item(), backend.name()) == (2, "plait")
            assert isinstance(backend, kind)
            assert isinstance(backend, gloo) == (as_gloo == "1")
            assert isinstance(backend, Counting) == (backend is counting)
        assert counting.calls == 1

        cpu, gloo_type = torch.device("cpu"), dist.ProcessGroup.BackendType.GLOO
        for default_comes_first in (True, False):
            group = dist.ProcessGroup(store, rank, 2)
            if default_comes_first:
                group._set_default_backend(gloo_type)
            group._register_backend(cpu, gloo_type, kind(store, rank, 2))
            if not default_comes_first:
                group._set_default_backend(gloo_type)
            assert isinstance(group._get_backend(cpu), kind)
            layer = nn.Linear(1, 1, bias=False)
            model = nn.parallel.DistributedDataParallel(layer, process_group=group)
            model(torch.full((1, 1), float(rank))).sum().backward()
            assert layer.weight.grad.item() == 0.5
            before = group._get_sequence_number_for_group()
            group.allreduce(x).wait()
            assert group._get_sequence_number_for_group() == before + 1

    succeed(2, body, as_gloo, env={"PLAIT_AS_GLOO": as_gloo})


def test_the_setting_takes_effect_when_it_is_made_late_and_without_autoloading():
    def body():
        os.environ["PLAIT_AS_GLOO"] = "1"
        dist.init_process_group("gloo")
        assert dist.group.WORLD._get_backend(torch.device("cpu")).name() == "plait"

    succeed(1, body, env={"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"})


@pytest.mark.parametrize(("as_gloo", "autoload", "said"), [(1, 0, 1), (0, 0, 0), (1, 1, 0)])
def test_a_setting_that_nothing_would_read_is_reported(as_gloo, autoload, said):
    env = {"PLAIT_AS_GLOO": str(as_gloo), "TORCH_DEVICE_BACKEND_AUTOLOAD": str(autoload)}
    outcome = run(sys.executable, "-I", "-c", "pass", env=env)
    assert outcome.err.count("PLAIT_AS_GLOO has no effect") == len(outcome.err.splitlines()) == said


def test_beside_another_custom_backend_each_serves_its_own_device():
    def body():
        from torch.testing._internal.distributed.fake_pg import _create_fake_pg

        dist.Backend.register_backend("other", _create_fake_pg, extended_api=True, devices=["cuda"])
        for names in ("cpu:plait,cuda:other", "cuda:other,cpu:plait"):
            dist.init_process_group(
                names, store=dist.FileStore("store", 99), world_size=2, rank=int(os.environ["RANK"])
            )
            world = dist.group.WORLD
            served = [world._get_backend(torch.device(device)).name() for device in ("cpu", "cuda")]
            assert served == ["plait", "fake"]
            dist.all_reduce(x := torch.ones(1))
            assert x.item() == 2
            dist.destroy_process_group()

    succeed(2, body)


def test_what_pytorch_builds_on_a_backend():
    def body():
        from torch.distributed._functional_collectives import (
            allow_inflight_collective_as_graph_input_ctx as registering,
        )
        from torch.distributed._shard import sharded_tensor
        from torch.distributed._shard.sharding_spec import ChunkShardingSpec

        dist.init_process_group("plait")
        rank = dist.get_rank()

        x = sharded_tensor.ones(ChunkShardingSpec(0, ["rank:0/cpu", "rank:1/cpu"]), 4, 2)
        x.gather(0, (whole := torch.zeros(4, 2)) if rank == 0 else None)
        assert rank == 1 or whole.eq(1).all()
        on_one = sharded_tensor.ones(ChunkShardingSpec(0, ["rank:0/cpu"]), 4, 2)
        assert on_one.device.type == on_one.to(torch.float64).device.type == "cpu"

        with registering():
            work = dist.all_reduce(y := torch.ones(1), async_op=True)
            assert torch._C._distributed_c10d._get_work_registry_size() == 1
            work.wait()
            assert (torch._C._distributed_c10d._get_work_registry_size(), y.item()) == (0, 2)

        for factor in (rank + 1.0, torch.tensor([rank + 1.0])):
            op = dist._make_nccl_premul_sum(factor)
            dist.all_reduce(y := torch.ones(2), op)
            assert y.tolist() == [3, 3]
            dist.reduce(y := torch.ones(2), 0, op, async_op=True).wait()
            assert y.tolist() == ([1, 1] if rank else [3, 3])
            given, part = torch.tensor([1.0, 2.0]), torch.empty(1)
            dist.reduce_scatter_tensor(part, given, op, async_op=True).wait()
            assert part.item() == 3 * (rank + 1)
            dist.reduce_scatter(part.zero_(), list(given.chunk(2)), op)
            assert (part.item(), given.tolist()) == (3 * (rank + 1), [1, 2])
        with pytest.raises(plait.ArgumentError, match="PREMUL_SUM cannot scale a tensor of Long"):
            dist.all_reduce(torch.ones(1, dtype=torch.int64), op)

    succeed(2, body)


@pytest.mark.skipif(torch.__version__ < "2.16", reason="it records only PyTorch's own backends")
def test_the_flight_recorder_tells_a_stuck_call_from_a_finished_one():
    def body():
        def states():
            text = torch._C._distributed_c10d._dump_fr_trace_json(backend="plait")
            return [entry["state"] for entry in json.loads(text)["entries"]]

        dist.init_process_group("plait", timeout=timedelta(seconds=PATIENCE))
        dist.all_reduce(torch.ones(1))
        if dist.get_rank() == 1:
            wait_until(lambda: os.path.exists("seen"))
        work = dist.all_reduce(torch.ones(1), async_op=True)
        if dist.get_rank() == 0:
            wait_until(lambda: states() == ["completed", "scheduled"])
            os.mkdir("seen")
        work.wait()
        wait_until(lambda: states() == ["completed", "completed"])

    succeed(2, body, env={"TORCH_FR_BUFFER_SIZE": "100"})
