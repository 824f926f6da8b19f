"""The contenders of the case "tables" that train with PyTorch. The first argument chooses one."""

import multiprocessing
import os
import socket
import sys
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from table_work import BATCH, HIDDEN, RATE, ROWS, TABLES, WIDTH, batches, time_steps

NAMES = [f"t{n}" for n in range(TABLES)]

warnings.simplefilter("ignore")


def train(lookup: Callable[[Tensor], Tensor], after: Callable[[], object] = lambda: None) -> None:
    """`lookup` gives the rows side by side, and `after` follows the backward pass."""
    rank = dist.get_rank() if dist.is_initialized() else 0
    ids, labels = map(torch.from_numpy, batches(rank))
    torch.manual_seed(0)
    tower: nn.Module = nn.Sequential(
        nn.Linear(TABLES * WIDTH, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, 1)
    )
    if dist.is_initialized():
        tower = nn.parallel.DistributedDataParallel(tower)
    optimizer = torch.optim.Adagrad(tower.parameters(), RATE)

    def step(number: int) -> float:
        optimizer.zero_grad()
        scores = tower(lookup(ids[number]))[:, 0]
        loss = nn.functional.binary_cross_entropy_with_logits(scores, labels[number])
        loss.backward()
        after()
        optimizer.step()
        return loss.item()

    time_steps(step, rank == 0)


def on_plait() -> None:
    import plait.torch

    if "RANK" in os.environ:
        dist.init_process_group("plait")
    with plait.connect(sys.argv[2]):
        trainers = dist.get_world_size() if dist.is_initialized() else 1
        options: dict[str, Any] = {"optimizer": "adagrad", "lr": RATE, "trainers": trainers}
        tables = {it: plait.Table(it, WIDTH, seed=n, **options) for n, it in enumerate(NAMES)}
        bags = plait.torch.EmbeddingBags(tables)
        train(lambda ids: torch.cat([*bags(dict(zip(NAMES, ids, strict=True))).values()], 1))
        len(tables[NAMES[0]])  # The last update ends before the other trainer finds this one gone.


def new_weights(count: int) -> list[Tensor]:
    return [torch.empty(ROWS, WIDTH).uniform_(-0.05, 0.05).requires_grad_() for _ in range(count)]


def in_one_process() -> None:
    weights = new_weights(TABLES)
    optimizer = torch.optim.Adagrad(weights, RATE)

    def lookup(ids: Tensor) -> Tensor:
        optimizer.zero_grad()
        pairs = zip(ids, weights, strict=True)
        return torch.cat([nn.functional.embedding(*pair, sparse=True) for pair in pairs], 1)

    train(lookup, optimizer.step)


served: list[tuple[Tensor, Tensor]] = []  # A server's tables, each with its accumulator.


def read_rows(ids: Tensor, counts: list[int]) -> Tensor:
    parts = zip(served, ids.split(counts), strict=True)
    return torch.cat([weight.index_select(0, own) for (weight, _), own in parts])


def update_rows(ids: Tensor, counts: list[int], gradients: Tensor) -> None:
    parts = zip(served, *(x.split_with_sizes(counts) for x in (ids, gradients)), strict=True)
    for (weight, sums), own, gradient in parts:
        sums.index_copy_(0, own, now := sums.index_select(0, own).addcmul_(gradient, gradient))
        weight.index_add_(0, own, gradient.div_(now.sqrt_().add_(1e-10)).mul_(-RATE))


def join(rank: int, port: int) -> None:
    from torch.distributed import rpc

    if rank > 0:
        served.extend((it.detach(), torch.zeros_like(it)) for it in new_weights(TABLES // 2))
    # One thread keeps a lookup behind the update before it.
    options = rpc.TensorPipeRpcBackendOptions(
        num_worker_threads=1, init_method=f"tcp://127.0.0.1:{port}"
    )
    rpc.init_rpc(str(rank), rank=rank, world_size=3, rpc_backend_options=options)
    if rank > 0:
        rpc.shutdown()


def behind_rpc() -> None:
    """By hand, and as Plait does it: unique ids, and one message to each server each way."""
    from torch.distributed import rpc

    os.environ["TP_SOCKET_IFNAME"] = "lo"
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    for rank in (1, 2):
        spawn = multiprocessing.get_context("spawn")
        spawn.Process(target=join, args=(rank, port), daemon=True).start()
    join(0, port)
    asked: list[tuple[str, Tensor, list[int], Tensor]] = []

    def lookup(ids: Tensor) -> Tensor:
        requests, columns = [], list[Tensor]()
        for server, own in zip("12", ids.chunk(2), strict=True):
            uniques, places = zip(*(it.unique(return_inverse=True) for it in own), strict=True)
            request = torch.cat(uniques), [len(it) for it in uniques]
            requests.append((server, request, places, rpc.rpc_async(server, read_rows, request)))
        asked.clear()
        for server, request, places, answer in requests:
            asked.append((server, *request, rows := answer.wait().requires_grad_()))
            starts = torch.tensor([0, *request[1][:-1]]).cumsum(0)
            columns.append(rows.index_select(0, (torch.stack(places, 1) + starts).flatten()))
        return torch.cat([it.view(BATCH, -1) for it in columns], 1)

    def update() -> None:
        for server, ids, counts, rows in asked:
            rpc.rpc_async(server, update_rows, (ids, counts, rows.grad))

    train(lookup, update)
    rpc.shutdown()


def on_torchrec() -> None:
    import torchrec
    from torch.distributed.optim import _apply_optimizer_in_backward
    from torchrec.distributed import DistributedModelParallel

    dist.init_process_group("gloo")
    tables = [torchrec.EmbeddingBagConfig(ROWS, WIDTH, it, feature_names=[it]) for it in NAMES]
    bags = torchrec.EmbeddingBagCollection(tables, device=torch.device("meta"))
    weights: Iterable[nn.Parameter] = bags.parameters()
    _apply_optimizer_in_backward(torch.optim.Adagrad, weights, {"lr": RATE})
    model, lengths = DistributedModelParallel(bags), torch.ones(TABLES * BATCH, dtype=torch.int32)
    train(
        lambda ids: model(
            torchrec.KeyedJaggedTensor(NAMES, ids.flatten(), lengths=lengths)
        ).values()
    )


if __name__ == "__main__":
    ways = {"plait": on_plait, "alone": in_one_process, "rpc": behind_rpc, "torchrec": on_torchrec}
    ways[sys.argv[1]]()
