"""Compressed calls on real hosts. Their bounds are in the simulator's compression_test.cc."""

import numpy as np
import pytest
import torch
import torch.distributed as dist

import plait
import plait.torch
from jobs import PLAIT, run, succeed


def on_two_hosts(hosts, body):
    succeed(4, body, env={"MASTER_ADDR": "192.0.2.1"}, prefix=lambda rank: hosts.enter(rank // 2))


def test_all_ranks_get_the_same_bits_near_the_exact_sum(hosts):
    def body():
        with plait.init() as world:
            inputs = np.random.default_rng(0).standard_normal((4, 3_000_004), "float32")
            exact, own = inputs.sum(0), inputs[world.rank]
            for kind, bound in (("bfloat16", 0.07), ("int8", 0.15)):
                total = world.all_reduce(own.copy(), compress=kind, wait=False).wait()
                assert 1e-3 < np.abs(total - exact).max() < bound
                assert (world.broadcast(total.copy()) == total).all()
                part = world.reduce_scatter(own, "mean", compress=kind)
                assert 1e-4 < np.abs(part - np.split(exact, 4)[world.rank] / 4).max() < bound / 4
            assert np.abs(world.all_reduce(own.copy()) - exact).max() < 1e-5

    on_two_hosts(hosts, body)


def test_what_cannot_be_compressed_is_refused():
    x = np.ones(8, "float32")
    with plait.init() as world:
        for array, options, why in [
            (x.astype("float64"), {}, "not float64 with sum"),
            (x, {"op": "max"}, "not float32 with max"),
            (x, {"algorithm": "ring"}, "none can be forced"),
            (x, {"compress": "int4"}, "none, bfloat16, int8"),
            (x, {"residual": np.zeros(7, "float32")}, "must have 8 float32"),
            (x, {"residual": np.zeros(16, "float32")[::2]}, "contiguous"),
            (x, {"residual": x}, "overlaps"),
            (
                x,
                {"residual": x.copy(), "compress": None},
                "only to an all_reduce that is compressed",
            ),
        ]:
            with pytest.raises(plait.ArgumentError, match=why):
                world.all_reduce(array, **{"compress": "int8", **options})
        assert world.all_reduce(x / 3, compress=" INT8 ").tolist() == (x / 3).tolist()
    with pytest.raises(plait.ArgumentError, match="bfloat16, int8"):
        plait.torch.compression("int4")
    assert run(PLAIT, "bench", "broadcast", "--compress", "int8").code == 2


def test_the_hook_sends_later_what_it_has_lost(hosts):
    def body():
        dist.init_process_group("plait")
        for dtype in (torch.float32, torch.float64, torch.bfloat16):
            layers = {
                "dense": torch.nn.Linear(512, 1, False),
                "sparse": torch.nn.Embedding(4, 2, sparse=True),
            }
            network = torch.nn.ModuleDict(layers).to(dtype)
            network.forward = lambda x, it=network: it.dense(x) + it.sparse(torch.tensor(1)).sum()
            model = torch.nn.parallel.DistributedDataParallel(network)
            model.register_comm_hook(*plait.torch.compression("int8"))
            x = torch.full((512,), 2**-10, dtype=dtype)
            x[::256] = 1
            gradients = []
            for _ in range(65):
                model.zero_grad()
                model(x).backward()
                gradients.append(network.dense.weight.grad[0].double())
                assert network.sparse.weight.grad.to_dense()[1].tolist() == [1, 1]
            for factor in ([torch.inf, 1, 1e9, 1][dist.get_rank()], 1):  # The first overflows.
                model.zero_grad()
                model(factor * x).backward()
            assert network.dense.weight.grad.abs().max() < 2
            assert gradients[0][1] == 0
            torch.testing.assert_close(sum(gradients), 65 * x.double(), rtol=0.3, atol=0)

    on_two_hosts(hosts, body)


def test_the_digits_end_at_the_same_loss(hosts):
    from clusters import compressed_losses  # The ranks of the other tests lack that folder.

    [losses] = compressed_losses(hosts, 200, "digits")
    assert 0 < abs(losses["int8"] / losses["none"] - 1) < 0.02
