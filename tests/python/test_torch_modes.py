"""Autocast and the generator's state, for remote tensors and partitioned modules."""

import copy
import io

import pytest
import torch
from torch import get_rng_state, nn, set_rng_state
from torch.utils.checkpoint import checkpoint

import plait
from plait.torch import device, function, to
from torch_workers import Of, same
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


def encoder_layer(x):
    layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
    return layer.eval().requires_grad_(False), [x[None].detach()]


CAST_INSIDE = {
    "bilinear": lambda x: (nn.Bilinear(8, 8, 3), [x, x * 2]),
    "pinv": lambda x: (Of(lambda _, x: torch.linalg.pinv(x)), [x]),
    "grid": lambda x: (
        Of(lambda _, x: nn.functional.affine_grid(x, [1, 1, 5, 5], False)),
        [x[None, :2, :3]],
    ),
    "encoder": encoder_layer,
}
if hasattr(torch.linalg, "polar"):
    CAST_INSIDE["polar"] = lambda x: (Of(lambda _, x: tuple(torch.linalg.polar(x))), [x])


@pytest.mark.filterwarnings("ignore:.*runs op by op")
@pytest.mark.parametrize("move", [to, function])
@pytest.mark.parametrize("name", CAST_INSIDE)
def test_autocast_reaches_inside_a_kernel(pair, name, move):
    local, given = CAST_INSIDE[name](torch.randn(8, 8))
    remote = move(copy.deepcopy(local), W0)
    for dtype in (torch.bfloat16, torch.float16, None):
        with torch.autocast("cpu", dtype, dtype is not None):
            same(remote(*(to(x, W0) for x in given)), local(*given))


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_the_autocast_of_no_named_device_is_still_a_gpus(pair):
    def work(x: torch.Tensor):
        return x + 1 if torch.is_autocast_enabled() else x

    def named(x):
        return x + (torch.get_autocast_dtype("cpu") != torch.bfloat16)

    device(W0)
    forms = [work, *(torch.compile(it, backend="eager", fullgraph=True) for it in (work, named))]
    forms += [torch.jit.script(work)] if hasattr(torch.jit, "script") else []
    with torch.autocast("cpu"):
        assert [it(torch.zeros(1)).item() for it in forms] == [0] * len(forms)
    torch.compiler.reset()


@pytest.mark.parametrize("casts", [False, True])
def test_a_chunked_loss_has_the_precision_of_the_cpu(pair, casts):
    def work(where):
        x, w = (it.to(where).requires_grad_() for it in (inputs, weight))
        options = nn.LinearCrossEntropyOptions(batch_chunk_size=4)
        with torch.autocast("cpu", enabled=casts):
            loss = nn.functional.linear_cross_entropy(x, w, target.to(where), options=options)
        return loss, *torch.autograd.grad(loss, (x, w))

    inputs, weight = torch.randn(2, 16, 8).bfloat16()
    target = torch.randint(16, (16,))
    same(work(device(W0)), work("cpu"), 0)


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


@pytest.mark.parametrize("move", [to, function])
def test_a_loader_shuffles_each_epoch_as_in_one_process(pair, move):
    def work(model):
        torch.manual_seed(3)
        return [model(batch) for _ in range(3) for batch in loader]

    loader = torch.utils.data.DataLoader(torch.randn(8, 16), batch_size=4, shuffle=True)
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


def test_a_clone_of_the_generator_includes_the_workers_draws(pair):
    def work(where):
        torch.manual_seed(0)
        torch.rand(4, device=where)
        return torch.rand(2, generator=torch.default_generator.clone_state())

    same(work(device(W0)), work("cpu"))
