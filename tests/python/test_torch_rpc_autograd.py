"""Distributed autograd, against one process that does the same."""

import os
import random

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import plait
from jobs import die, launch, succeed, wait_until
from plait.torch import rpc
from plait.torch.rpc import autograd
from rpc_jobs import becomes_empty, counts, join, same

WORKERS = 3
weights = [torch.full((3,), 0.5 + rank, dtype=float, requires_grad=True) for rank in range(WORKERS)]


def program(seed, depth, worker, remotely, *values):
    """Computes with its worker's weight, and calls others. It leaves some values unused."""
    choice = random.Random(seed)
    values = [*values, weights[worker]]
    for _ in range(choice.randint(1, 4)):
        a, b = choice.choices(values, k=2)
        if depth == 0 or choice.random() < 0.4:
            values.append(choice.choice([a * b, a + b, a - b.detach(), a.flip(0)]).sin())
            continue
        to, how = choice.randrange(WORKERS), choice.randrange(3)
        args = (choice.random(), depth - 1, to, remotely, a, b)
        if not remotely:
            values += program(*args)
        elif how == 0:
            values += rpc.rpc_sync(to, program, args)
        elif how == 1:
            values += rpc.rpc_async(to, program, args).then(lambda it: it.wait()).wait()
        else:
            values += rpc.remote(to, program, args).to_here()
    return [values[-1] * 1, choice.choice(values) * 1]


def gradient_of_weight(context):
    try:
        return autograd.get_gradients(context).get(weights[rpc.get_worker_info().id])
    except plait.ArgumentError:
        return None


def test_drawn_programs_give_the_gradients_of_one_process(link):
    def body():
        rank = join(num_worker_threads=2)
        for seed in range(rank, 240, WORKERS):  # All three workers at once.
            x = torch.tensor([0.1, 0.2, 0.3], dtype=float, requires_grad=True)
            loss = program(seed, 3, rank, False, x)[0].sum()
            leaves = [x, *weights]
            wanted = torch.autograd.grad(loss, leaves, allow_unused=True)
            with autograd.context() as context:
                loss = program(seed, 3, rank, True, x)[0].sum()
                autograd.backward(context, [loss])
                got = [autograd.get_gradients(context).get(x)]
                got += [rpc.rpc_sync(to, gradient_of_weight, (context,)) for to in range(WORKERS)]
            torch.testing.assert_close(got, [*wanted], msg=f"seed {seed}")
            assert all(leaf.grad is None for leaf in leaves)
        rpc.api._barrier()
        wait_until(lambda: not counts())
        rpc.shutdown()

    succeed(WORKERS, body, env=link)


def make_parts():
    torch.manual_seed(0)
    return nn.EmbeddingBag(20, 4, sparse=True), nn.Linear(4, 1)


def table():
    return make_parts()[0]


def batch_of(step, rank):
    return torch.tensor([[step, rank + 10, 3], [2 * step, 19, rank]])


@pytest.mark.parametrize("bucket_views", [False, True])
def test_a_sparse_table_trains_beside_ddp_as_in_one_process(bucket_views):
    def body(bucket_views):
        rank = join()
        torch.distributed.init_process_group("plait")
        shared = rpc.RemoteModule("w0/cpu", table) if rank == 0 else None
        shared = rpc.api._all_gather(shared)["w0"].train()  # It has then drawn its weights.
        head = nn.parallel.DistributedDataParallel(
            make_parts()[1], gradient_as_bucket_view=bucket_views
        )
        own = [rpc.RRef(parameter) for parameter in head.parameters()]
        optimizer = rpc.DistributedOptimizer(torch.optim.SGD, shared.remote_parameters() + own, 0.1)
        local = nn.Sequential(*make_parts())
        for step in range(5):
            with autograd.context() as context:
                autograd.backward(context, [head(shared(batch_of(step, rank))).square().sum()])
                rpc.api._barrier()
                optimizer.step(context)
                rpc.api._barrier()
            local.zero_grad()
            sum(local(batch_of(step, it)).square().sum() for it in range(2)).backward()
            with torch.no_grad():
                local[0].weight -= 0.1 * local[0].weight.grad
                for parameter in local[1].parameters():
                    parameter -= 0.1 * parameter.grad / 2
        got = [*shared.get_module_rref().to_here().parameters(), *head.parameters()]
        torch.testing.assert_close(got, [*local.parameters()])
        assert not shared.eval().get_module_rref().to_here().training
        rpc.shutdown()

    succeed(2, body, bucket_views)


class Faulty(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, fault):
        ctx.fault = fault
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        if ctx.fault == "dies":
            die()
        raise OverflowError("too steep")


def faulty(x, fault):
    return Faulty.apply(x, fault)


def through(to, x, fault):
    return rpc.rpc_sync(to, faulty, (x + 1, fault)) * x


def checkpointed(x, reentrant):
    return checkpoint(torch.sin, x, use_reentrant=reentrant)


def test_a_backward_pass_that_cannot_be_right_says_why():
    def body():
        if join() == 0:
            x = torch.ones(2, requires_grad=True)
            with autograd.context() as context:
                earlier = rpc.rpc_sync("w1", same, (x,))
                with pytest.raises(plait.Error, match="use the backward of distributed autograd"):
                    earlier.sum().backward()
                loss = rpc.rpc_sync("w1", checkpointed, (x, True)).sum()
                with pytest.raises(plait.Error, match="use_reentrant=False"):
                    autograd.backward(context, [loss])
                loss = rpc.rpc_sync("w1", through, ("w2", x, "raises")).sum()
                with pytest.raises(plait.Error, match=r'too steep\s+.*failed on worker "w2"') as it:
                    autograd.backward(context, [loss])
                assert it.value.ranks == [2]
            with autograd.context() as context:
                with pytest.raises(plait.Error, match="outside autograd context"):
                    autograd.backward(context, [(earlier * x).sum()])
                autograd.backward(context, [rpc.rpc_sync("w1", checkpointed, (x, False)).sum()])
                torch.testing.assert_close(autograd.get_gradients(context)[x], x.cos())
                loss = rpc.rpc_sync("w1", through, ("w2", x, "dies")).sum()
                with pytest.raises(plait.PeerError, match=r'worker "w2" .* died'):
                    autograd.backward(context, [loss])
            becomes_empty("w0", "w1")
            with autograd.context():
                rpc.rpc_sync("w1", same, (x,))
                open("open", "w").close()
                die()
        elif os.environ["RANK"] == "1":
            wait_until(lambda: os.path.exists("open") and not counts())
        rpc.shutdown()

    outcomes = launch(3, body)
    assert [it.code for it in outcomes] == [-9, 0, -9], outcomes
