"""PyTorch's side of tables, and its own sparse embeddings on workers, against one process."""

import copy
import sys
import warnings

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import plait.torch
from jobs import run, succeed
from servers import PS1, rows_of
from workers import W0, W1

OPTIMIZERS = {
    "sgd": torch.optim.SGD,
    "adagrad": torch.optim.Adagrad,
    "adam": torch.optim.SparseAdam,
}
ROWS = 30

pytestmark = pytest.mark.filterwarnings("ignore:Sparse invariant checks")


@pytest.fixture
def local():
    with plait.in_process(ps=2) as cluster:
        yield cluster


def weights_of(table):
    return torch.from_numpy(rows_of(table, range(ROWS)))


def ragged(bags):
    lengths = torch.randint(4, (bags,))
    return torch.randint(ROWS, (int(lengths.sum()),)), lengths.cumsum(0) - lengths


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_one_trainer_matches_pytorch(local, optimizer):
    torch.manual_seed(0)
    a, b = (plait.Table(it, 4, optimizer=optimizer, lr=0.1, seed=ord(it)) for it in "ab")
    modes = {"sum": "sum", "mean": "mean", "scaled": "sum", "learnt": "sum", "unused": "sum"}
    bags = plait.torch.EmbeddingBags(dict(zip(modes, (a, b, b, a, b), strict=True)), modes)
    single = plait.torch.Embedding(a)
    plain = {it: weights_of(it).requires_grad_() for it in (a, b)}
    stepper = OPTIMIZERS[optimizer](plain.values(), lr=0.1)

    def plain_bags(batch):
        def pooled(name, ids, offsets=None, weights=None):
            how = {"mode": modes[name], "sparse": True, "per_sample_weights": weights}
            return nn.functional.embedding_bag(ids, plain[bags.tables[name]], offsets, **how)

        return {
            name: pooled(name, *it if type(it) is tuple else [it]) for name, it in batch.items()
        }

    for step in range(15):
        a.lr = b.lr = stepper.param_groups[0]["lr"] = 0.1 / (1 + step)
        ids, offsets = ragged(6)
        scales, target = torch.rand(len(ids), requires_grad=True), torch.randn(6, 4)
        batch = {"sum": ragged(6), "mean": torch.randint(ROWS, (6, 3)), "unused": ragged(2)}
        batch |= {"scaled": (ids, offsets, scales.detach()), "learnt": (ids, offsets, scales)}
        more, seen = torch.randint(ROWS, (2, 6)), []
        stepper.zero_grad()
        for rows, others in [
            (bags(bags.prefetch(batch) if step % 2 else batch), single(more)),
            (plain_bags(batch), nn.functional.embedding(more, plain[a], sparse=True)),
        ]:
            scales.grad = None
            (sum(rows[it] for it in list(modes)[:4]) + others - target).square().sum().backward()
            seen.append((rows, others, scales.grad))
        stepper.step()
        assert_close(*seen, atol=1e-5, rtol=1e-4)
    assert_close([weights_of(it) for it in plain], list(plain.values()), atol=1e-5, rtol=1e-4)


def test_evaluation_changes_nothing_and_mistakes_are_named(local):
    table = plait.Table("t", 4)
    bags, batch = plait.torch.EmbeddingBags({"user": table}), {"user": torch.tensor([1, 2])}
    with torch.no_grad():
        assert_close(bags(batch)["user"], weights_of(table)[1:3])
        early = bags.prefetch(batch)
    assert not bags.eval()(batch)["user"].requires_grad
    assert len(table) == 0
    with pytest.raises(plait.ArgumentError, match="prefetched without gradients"):
        bags.train()(early)
    with pytest.raises(plait.ArgumentError, match="serves one call"):
        bags(early)
    with pytest.raises(plait.ArgumentError, match='no feature "usr"; did you mean "user"'):
        bags({"usr": batch["user"]})
    with pytest.raises(plait.ArgumentError, match="ids must be integers"):
        bags({"user": torch.ones(2)})


def test_a_grad_scaler_changes_no_step_and_an_overflow_is_skipped(local):
    table = plait.Table("t", 4, lr=1, init_scale=0)
    embedding, scaler = plait.torch.Embedding(table), torch.amp.GradScaler("cpu")
    for factor in (2.0, 1e38):
        scaler.scale(embedding(torch.tensor([0])).sum() * factor).backward()
        assert rows_of(table, [0]).tolist() == [[-2] * 4]
    embedding(torch.tensor([0])).sum().backward()
    assert rows_of(table, [0]).tolist() == [[-3] * 4]


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_changes_neither_steps_nor_sightings(local, reentrant):
    def trained(name, call):
        table = plait.Table(name, 4, optimizer="adagrad", lr=0.1, admit_after=2)
        embedding, x = plait.torch.Embedding(table), torch.ones(4, requires_grad=True)
        first = call(lambda x: (embedding(torch.tensor([1, 1, 2])) * x).sum(0), x)
        call(lambda x: (embedding(torch.tensor([1, 1, 3])) + x).square(), first).sum().backward()
        return len(table), weights_of(table)

    assert_close(
        trained("repeated", lambda f, x: checkpoint(f, x, use_reentrant=reentrant)),
        trained("plain", lambda f, x: f(x)),
    )


def test_the_modules_can_be_frozen_and_cast(local):
    table, ids = plait.Table("t", 4, lr=1, init_scale=0), torch.tensor([1])
    single, bags = plait.torch.Embedding(table), plait.torch.EmbeddingBags({"x": table})
    nn.ModuleList([single, bags]).double()
    for thawed in (False, True):
        rows = single.requires_grad_(thawed)(ids), bags.requires_grad_(thawed)({"x": ids})["x"]
        assert [(it.dtype, it.requires_grad) for it in rows] == [(torch.float64, thawed)] * 2
        assert len(table) == thawed
    sum(rows).sum().backward()
    assert rows_of(table, [1]).tolist() == [[-2] * 4]
    with pytest.raises(AttributeError):
        table.learning_rate = 0.1


def test_a_prefetched_batch_has_the_rows_of_its_time(local):
    bags = plait.torch.EmbeddingBags({"x": plait.Table("t", 1, lr=1, init_scale=0)})
    batch = {"x": torch.tensor([7])}
    first, ahead = bags(batch), bags.prefetch(batch)
    first["x"].sum().backward()
    behind = bags.prefetch(batch)
    assert [bags(it)["x"].item() for it in (ahead, behind)] == [0, -1]


def test_an_update_that_fails_is_raised_by_the_next_forward_pass(servers):
    cluster = servers.connect()
    lost = plait.torch.Embedding(plait.Table("lost", 4, devices=PS1))
    kept = plait.torch.Embedding(plait.Table("kept", 4, devices="/task:0"))
    rows = lost(ids := torch.arange(9))
    servers.kill(1)
    rows.sum().backward()
    with pytest.raises(plait.PeerError):
        cluster.sync()
    with pytest.raises(plait.PeerError, match=f"table_update on {PS1}.*issued at {__file__}"):
        kept(ids)
    kept(ids)


def test_synchronous_trainers_beside_ddp_equal_one_process(servers):
    def body(file):
        def model_of(embedding):
            torch.manual_seed(0)
            return nn.Sequential(embedding, nn.Flatten(), nn.Linear(8, 1))

        dist.init_process_group("plait")
        plait.connect(file)
        table = plait.Table("t", 4, optimizer="adagrad", lr=0.1, trainers=2)
        alone = model_of(nn.Embedding.from_pretrained(weights_of(table), freeze=False))
        shared = nn.parallel.DistributedDataParallel(model_of(plait.torch.Embedding(table)))
        steppers = {it: torch.optim.Adagrad(it.parameters(), 0.1) for it in (alone, shared)}
        for ids in torch.randint(ROWS, (20, 16, 2)):
            for model, own in ((alone, ids), (shared, ids.chunk(2)[dist.get_rank()])):
                model.zero_grad()
                (model(own) - own[:, :1] / ROWS).square().mean().backward()
                steppers[model].step()
        assert_close(weights_of(table), alone[0].weight, atol=1e-4, rtol=1e-3)
        assert_close(shared.module[2].weight, alone[2].weight, atol=1e-4, rtol=1e-3)
        dist.barrier()

    succeed(2, body, str(servers.file))


class Sparse(nn.Module):
    def __init__(self):
        super().__init__()
        self.rows = nn.Embedding(ROWS, 4, padding_idx=0, sparse=True)
        self.bags = nn.EmbeddingBag(ROWS, 4, mode="mean", sparse=True)
        self.sums = nn.EmbeddingBag(ROWS, 4, mode="sum", sparse=True)

    def forward(self, ids):
        twice = self.rows(ids).sum(1) * self.rows(ids[:, 0])
        return (twice + self.bags(ids) * self.sums(ids)).square().mean()


@pytest.mark.parametrize("partitioned", [False, True])
@pytest.mark.parametrize(
    "make",
    [*OPTIMIZERS.values(), lambda weights, lr: torch.optim.SGD(weights, lr, momentum=0.9)],
    ids=[*OPTIMIZERS, "momentum"],
)
def test_plain_sparse_embeddings_train_on_workers(pair, make, partitioned):
    alone, places = Sparse(), {"rows": W0, "bags": W1, "sums": W1}
    remote = copy.deepcopy(alone)
    for name, device in places.items():
        plait.torch.to(getattr(remote, name), device)
    call = plait.torch.function(remote, devices=places) if partitioned else remote
    batches = torch.randint(ROWS, (4, 5, 3))
    for model, forward in ((alone, alone), (remote, call)):
        stepper = make(list(model.parameters()), lr=0.01)
        for ids in batches:
            stepper.zero_grad()
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*op by op.*sparse gradients")
                forward(ids).backward()
                forward(ids.flip(1)).backward()
            stepper.step()
    for own, expected in zip(remote.parameters(), alone.parameters(), strict=True):
        assert own.grad.is_sparse
        assert_close(own.grad.cpu().to_dense(), expected.grad.to_dense())
        assert_close(own.grad.to_dense().cpu(), expected.grad.to_dense())
        assert_close(own.cpu(), expected)


def test_sparse_gradients_can_be_added_scaled_and_coalesced(pair):
    def results(device):
        indices = torch.tensor([[2, 0, 2], [1, 1, 1]], device=device)
        x = torch.sparse_coo_tensor(indices, torch.arange(6.0, device=device).view(3, 2), (3, 2, 2))
        dense = torch.arange(12.0, device=device).view(3, 2, 2)
        found = [
            -x,
            x / 4,
            3 * x,
            x + x * 2,
            dense + x,
            x.clone().div_(2).neg_(),
            x.clone().zero_(),
        ]
        found += [x.coalesce().values(), dense.sparse_mask(x.coalesce()), x.isnan()]
        return [it.cpu().to_dense() for it in found]

    assert_close(results(plait.torch.device(W1)), results("cpu"))


def test_handles_and_remote_tensors_become_each_other_on_their_worker(pair):
    with plait.device(W1):
        variable = plait.Variable(np.arange(6, dtype="float32").reshape(2, 3))
        handle = variable + 0
    sent = sum(row["messages_sent"] for row in pair.stats().values())
    tensor = plait.torch.from_handle(handle).mul_(2)
    back = plait.torch.to_handle(tensor.T[1:].to(torch.int16))
    tensor += plait.torch.from_handle(variable)
    assert sum(row["messages_sent"] for row in pair.stats().values()) == sent
    assert back.device == plait.torch.device_of(tensor) == handle.device
    assert (back.tolist(), back.dtype) == ([[2, 8], [4, 10]], "int16")
    assert tensor.tolist() == (3 * handle.numpy()).tolist() == (3 * variable.numpy()).tolist()
    assert plait.torch.to_handle(tensor[:0]).shape == (0, 3)
    with pytest.raises(plait.ArgumentError, match="expected a dense remote tensor"):
        plait.torch.to_handle(torch.ones(1))


def test_sparse_gradients_need_no_first_device():
    program = """
import torch, plait, plait.torch
with plait.in_process(worker=2):
    device = plait.torch.device("/job:worker/task:1")
    embedding = torch.nn.Embedding(5, 2, sparse=True).to(device)
    embedding(torch.tensor([1, 1]).to(device)).sum().backward()
    print(device, embedding.weight.grad.detach().cpu().to_dense()[1].tolist())
"""
    assert run(sys.executable, "-c", program).out == "plait:1 [2.0, 2.0]\n"
