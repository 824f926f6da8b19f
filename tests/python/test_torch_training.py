"""What PyTorch builds on the collectives, each against the same work in one process."""

import copy
import gc
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

from jobs import succeed


def make_network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 8)).double()


def batches():
    return torch.randn(3, 8, 8, dtype=torch.float64, generator=torch.Generator().manual_seed(1))


def train(model, optimizer, share=lambda x: x.chunk(2)[dist.get_rank()]):
    for x in batches():
        optimizer.zero_grad()
        model(share(x)).square().mean().backward()
        optimizer.step()


def adam(model):
    return torch.optim.Adam(model.parameters(), lr=0.01)


def trained_alone():
    train(network := make_network(), adam(network), lambda x: x)
    return network.state_dict()


def gathered(model):
    return {name: value.full_tensor() for name, value in model.state_dict().items()}


def test_data_parallel_features():
    def body():
        from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
        from torch.distributed.optim import ZeroRedundancyOptimizer

        dist.init_process_group("plait")
        wrap = nn.parallel.DistributedDataParallel

        network = make_network()
        network.register_parameter("unused", nn.Parameter(torch.ones(1, dtype=torch.float64)))
        model = wrap(network, find_unused_parameters=True, gradient_as_bucket_view=True)
        model.register_comm_hook(None, allreduce_hook)
        train(model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01))
        del network.unused
        assert_close(network.state_dict(), trained_alone())

        model, alone = wrap(make_network()), make_network()
        with model.join():  # Rank 1 has no data, and so gives zeros.
            if dist.get_rank() == 0:
                model(batches()[0]).sum().backward()
                (alone(batches()[0]).sum() / 2).backward()
                assert_close(
                    [p.grad for p in model.parameters()], [p.grad for p in alone.parameters()]
                )

        alone = nn.Embedding(10, 3, sparse=True)
        model = wrap(copy.deepcopy(alone))
        model(torch.tensor([1, 2 + dist.get_rank()])).sum().backward()
        (alone(torch.tensor([1, 2, 1, 3])).sum() / 2).backward()
        assert_close(model.module.weight.grad.to_dense(), alone.weight.grad.to_dense())

    succeed(2, body)


def test_a_callback_may_make_a_call_and_wait_for_its_future():
    def body():
        def summed(x):
            return dist.all_reduce(x, async_op=True).get_future()

        dist.init_process_group("plait")
        for _ in range(50):
            twice = summed(torch.ones(3)).then(lambda first: summed(first.value()[0]).wait()[0])
            assert twice.wait().tolist() == [4] * 3

    succeed(2, body)


def test_power_sgd_keeps_equal_buckets_apart():
    def body():
        from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook as power

        def one_at_a_time(state, bucket):
            (future := power.powerSGD_hook(state, bucket)).wait()
            return future

        dist.init_process_group("plait")
        trained = []
        for group, hook in (
            (None, power.powerSGD_hook),
            (dist.new_group(backend="gloo"), one_at_a_time),
        ):
            torch.manual_seed(0)
            layers = nn.Sequential(*(nn.Linear(8, 8, bias=False) for _ in range(12))).double()
            model = nn.parallel.DistributedDataParallel(
                layers, process_group=group, bucket_cap_mb=1e-4
            )
            model.register_comm_hook(power.PowerSGDState(group, start_powerSGD_iter=2), hook)
            for _ in range(3):
                train(model, adam(model))
            trained.append(model.state_dict())
        assert_close(*trained)
        # Gloo's threads free Python objects, and abort the process if Python has ended by then.
        # They are joined when the last reference to their group goes.
        del model, group
        dist.destroy_process_group()
        gc.collect()
        names = [task.read_text() for task in Path("/proc/self/task").glob("*/comm")]
        assert "pt_gloo_runloop\n" not in names

    succeed(2, body, env={"GLOO_SOCKET_IFNAME": "lo"})


def test_sharding_tensor_parallelism_pipelines_and_checkpoints():
    def body():
        import torch.distributed.checkpoint as checkpoint
        from torch.distributed.fsdp import fully_shard
        from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
        from torch.distributed.tensor import parallel

        dist.init_process_group("plait")
        mesh = dist.init_device_mesh("cpu", (2,))
        rank, expected = dist.get_rank(), trained_alone()

        sharded = make_network()
        for module in (sharded[0], sharded[2], sharded):
            fully_shard(module, mesh=mesh)
        train(sharded, adam(sharded))
        assert_close(gathered(sharded), expected)

        checkpoint.save(sharded.state_dict(), checkpoint_id="saved")
        checkpoint.load(loaded := make_network().state_dict(), checkpoint_id="saved")
        assert_close(loaded, expected)

        styles = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
        split = parallel.parallelize_module(make_network(), mesh, styles)
        train(split, adam(split), lambda x: x)
        assert_close(gathered(split), expected)

        if torch.__version__ < "2.10":
            return  # Its pipelines send 8 bytes into 4, which Gloo refuses too.
        part = make_network()[:2] if rank == 0 else make_network()[2:]
        stage = PipelineStage(part, rank, 2, torch.device("cpu"))
        schedule = ScheduleGPipe(stage, 4, loss_fn=nn.functional.mse_loss)
        optimizer = adam(part)
        for x in batches():
            optimizer.zero_grad()
            schedule.step(x) if rank == 0 else schedule.step(target=torch.zeros_like(x))
            optimizer.step()
        assert_close(part.state_dict(), {name: expected[name] for name in part.state_dict()})

    succeed(2, body)
