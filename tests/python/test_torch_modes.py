"""Autocast and the generator's state, for remote tensors and partitioned modules."""

import copy
import io

import pytest
import torch
from torch import get_rng_state, nn, set_rng_state
from torch.utils.checkpoint import checkpoint

import plait
from plait.torch import device, function, to
from torch_workers import same
from workers import W0, W1


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("named", [lambda x: "cpu", lambda x: x.device.type])
def test_remote_tensors_follow_autocast(pair, dtype, named):
    def work(x, w):
        with torch.autocast(named(x), dtype):
            lowered = nn.functional.linear(x, w)
            with torch.autocast(named(x), enabled=False):
                whole = x @ w
            results = [lowered, whole, x.double() @ w.double(), torch.cat([lowered, x])]
            results += [lowered.prod(), nn.functional.mse_loss(lowered, x), lowered + lowered]
        return [*results, x @ w, *torch.autograd.grad(lowered.float().square().sum(), w)]

    x, w = torch.randn(4, 4), torch.randn(4, 4, requires_grad=True)
    for there in (to(w, W1), w):
        same(work(to(x, W0), there), work(x, w), 0)


def with_dropout(move):
    """One module, on a worker and here."""
    local = nn.Sequential(nn.Linear(16, 16), nn.Dropout())
    return move(copy.deepcopy(local), W0), local


@pytest.mark.parametrize(
    ("get", "put"),
    [
        (get_rng_state, set_rng_state),
        (
            lambda: torch.default_generator.get_state(),
            lambda s: torch.default_generator.set_state(s),
        ),
        (lambda: torch.plait.get_rng_state(), lambda s: torch.plait.set_rng_state(s)),
    ],
)
@pytest.mark.parametrize("move", [to, function])
def test_a_saved_state_restores_the_workers_dropout(pair, move, get, put):
    def work(model):
        torch.default_generator.manual_seed(3)
        drawn = [model(x)]
        torch.save(get(), file := io.BytesIO())
        drawn += [model(x), model(x)]
        put(torch.load(io.BytesIO(file.getvalue())))
        drawn.append(model(x))
        with torch.random.fork_rng([]):
            drawn.append(model(x))
        return [*drawn, model(x), get(), torch.rand(3)]

    x = torch.ones(4, 16)
    same(*map(work, with_dropout(move)))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("move", [to, function])
def test_a_checkpoint_of_local_inputs_draws_the_same_again(pair, move, reentrant):
    def work(model):
        torch.manual_seed(3)
        x = torch.ones(4, 16, requires_grad=True)
        for _ in range(3):
            checkpoint(model, x, use_reentrant=reentrant).square().sum().backward()
        return x.grad

    same(*map(work, with_dropout(move)))


def test_the_default_generator_may_be_named(pair):
    def work(where):
        generator = torch.manual_seed(3)
        return [torch.rand(3, device=where, generator=it) for it in (None, generator, None)]

    same(work(device(W0)), work("cpu"))


def test_the_state_can_be_read_when_its_worker_is_gone(pair):
    with plait.local_cluster(worker=1):
        torch.rand(3, device=device(W0)).cpu()
    state, drawn = get_rng_state(), torch.rand(3)
    set_rng_state(state)
    same(torch.rand(3, device=device(W0)), drawn)
