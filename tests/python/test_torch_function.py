"""Modules that run as one partitioned call."""

import copy
import inspect
import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import plait
from plait.torch import device_of, function, to
from plait.torch._stages import Cost, balance
from torch_workers import Of, frozen, mlp, same, split
from workers import W0, W1


def gradients(module):
    return {name: weight.grad for name, weight in module.named_parameters()}


def tasks(module):
    return [device_of(weight).partition("/device")[0] for weight in module.parameters()]


def sent(cluster):
    cluster.sync()
    return [row["messages_sent"] for row in cluster.stats().values()]


def test_a_module_runs_as_one_call_each_way(pair):
    local = mlp()
    fast = split(local, {"0": W0, "2": W1})
    assert isinstance(fast, nn.Sequential)
    assert tasks(fast) == [W0] * 2 + [W1] * 4
    for rows in (3, 5, 64):
        x = torch.randn(rows, 4)
        remote, here = x.clone().requires_grad_(), x.clone().requires_grad_()
        outputs = fast(remote), local(here)
        for out in outputs:
            out.square().sum().backward()
        same(*outputs)
        same([remote.grad, gradients(fast)], [here.grad, gradients(local)], 1e-4)
    assert fast.traces == 1
    assert [row["live_functions"] for row in pair.stats().values()] == [2, 2]
    assert all(p.grad.device == p.device for p in fast.parameters())
    assert all(f"{task}/device:CPU:0" in fast.explain(x) for task in (W0, W1))


def test_calls_do_not_wait(pair):
    local = mlp()
    fast = split(local, {"0": W0, "2": W1})
    inputs = torch.randn(5, 3, 4)
    with torch.no_grad():
        fast(inputs[0]).cpu()
        before = sent(pair)
        with frozen(pair):
            outputs = [fast(x) for x in inputs]
        same(outputs, [local(x) for x in inputs])
    assert sent(pair) == [before[0] + 2 * 5, before[1]]  # An activation and the sizes.


def test_buffers_update_and_random_ops_keep_their_order(pair):
    def body(self, x):
        torch.rand(3)
        self.calls += 1
        a, b = self.second(x), self.first(x)
        return (a * b + torch.randn_like(a)).relu_()

    def stage():
        return nn.Sequential(nn.Linear(4, 4, bias=False), nn.BatchNorm1d(4), nn.Dropout(0.3))

    local = Of(body, first=stage(), second=stage(), calls=nn.Buffer(torch.zeros(())))
    fast = split(local, {"first": W0, "second": W1})
    batches = torch.randn(3, 6, 4)
    for model in (local, fast):
        torch.manual_seed(5)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for batch in batches:
            optimizer.zero_grad()
            model(batch).mean().backward()
            optimizer.step()
    same(fast.state_dict(), local.state_dict())
    evaluated = []
    for model in (fast, local):
        torch.manual_seed(5)
        evaluated.append(model.eval()(batch))
    same(*evaluated)
    assert fast.traces == 2


def test_a_buffer_is_reused_only_by_its_sole_owner(pair):
    def body(self, x):
        y = self.first(x)
        kept, view = self.second(y), y[:, :2]
        y.mul_(2)
        late = self.second(y)
        view.zero_()
        return y, view, kept, late

    local = Of(body, first=nn.Linear(4, 4), second=nn.Linear(4, 4))
    fast, x = split(local, {"first": W0, "second": W1}), torch.randn(3, 4)
    with torch.no_grad():
        actual, expected = fast(x), local(x)
        for results in (actual, expected):
            results[1].add_(1)
        same(actual, expected)


@pytest.mark.parametrize("place", [lambda x: x, lambda x: to(x, W0), lambda x: to(x, W1)])
def test_writes_to_arguments_are_seen_outside(pair, place):
    fast = function(Of(lambda _, x: (x.add_(1), x[0], x * 2)), W0)
    whole = place(torch.zeros(3, 4))
    assert fast(whole)[0] is whole
    _, row, doubled = fast(whole[:, 1:3])
    same(
        [whole[0], row, doubled],
        [torch.tensor([1.0, 2, 2, 1]), torch.full((2,), 2.0), torch.full((3, 2), 4.0)],
    )
    with pytest.raises(plait.ArgumentError, match="shares memory"):
        function(Of(lambda _, x, y: x.add_(1) + y), W0)(whole[1:], whole[1:])


def test_tied_parameters_stay_one(pair):
    local = nn.Sequential(nn.Embedding(20, 4), nn.Tanh(), nn.Linear(4, 20))
    local[2].weight = local[0].weight
    fast = split(local, {"0": W0, "2": W1})
    tokens = torch.arange(6)
    for model in (local, fast):
        optimizer = torch.optim.SGD(model.parameters(), 0.5)
        for _ in range(3):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(tokens), tokens).backward()
            optimizer.step()
    assert fast[2].weight is fast[0].weight
    same([fast.state_dict(), gradients(fast)], [local.state_dict(), gradients(local)])
    same(fast(tokens), local(tokens))
    before = sent(pair)
    fast(tokens)
    assert sent(pair)[0] == before[0] + 2  # The activation and the sizes, but not the weight again.


def test_any_of_the_results_may_get_a_gradient(pair):
    local = Of(lambda self, x: (self.a(x), self.b(x), x.argmax()), a=mlp(), b=mlp())
    fast, x = split(local, {"a": W0, "b": W1}), torch.randn(3, 4)
    for model in (local, fast):
        model(x)[0].sum().backward()
        assert model.b[0].weight.grad is None
        first, second, _ = model(x)
        assert torch.autograd.grad(
            second.sum(), model.a[0].weight, None, True, allow_unused=True
        ) == (None,)
        second.sum().backward(retain_graph=True)
        (first.sum() + second.square().sum()).backward()
    same(gradients(fast), gradients(local))


def test_results_that_share_memory_do_so_for_autograd(pair):
    fast = function(Of(lambda _, x: ((y := x * 1)[1], y[0], y)), W0)
    x = torch.ones(2, 2, requires_grad=True)
    _, row, whole = fast(x)
    whole.mul_(2)
    row.sum().backward()
    assert (row.tolist(), x.grad.tolist()) == ([2, 2], [[2, 2], [0, 0]])


def test_second_derivatives_are_refused(pair):
    x = torch.ones(2, 4, requires_grad=True)
    with pytest.raises(plait.TraceError, match="create_graph"):
        torch.autograd.grad(function(mlp(), W0)(x).sum(), x, create_graph=True)


def test_a_partitioned_module_may_be_part_of_another(pair):
    local, x = mlp(), torch.randn(2, 4)
    same(function(nn.Sequential(split(local, {"0": W0, "2": W1}), nn.ReLU()))(x), local(x).relu())


@pytest.mark.filterwarnings("ignore:Of runs op by op")
def test_changes_to_the_module_are_followed(pair):
    def body(self, x):
        if not self.ready:
            self.total.add_(1)
            self.ready = True
        self.counts["calls"] += self.step
        return self.act(x).repeat(self.times) + self.total + self.counts["calls"]

    members = {"ready": False, "counts": {"calls": 0}, "step": 0, "act": torch.sin, "times": (1,)}
    local = Of(body, total=nn.Buffer(torch.zeros(1)), **members)
    fast, x = split(local, W0), torch.randn(2)
    for name, value in (
        ("step", 0),
        ("times", (2,)),
        ("act", torch.cos),
        ("ready", False),
        ("step", 1),
    ):
        for model in (local, fast):
            setattr(model, name, value)
        for _ in range(3):
            same(fast(x), local(x))


def test_gradients_that_are_one_value_accumulate_apart(pair):
    a, b = nn.Parameter(torch.ones(3)), nn.Parameter(torch.ones(3))
    fast = function(Of(lambda self, x: (self.a + self.b) * x, a=a, b=b), W0)
    for _ in range(3):
        fast(torch.ones(3)).sum().backward()
    assert a.grad.tolist() == b.grad.tolist() == [3, 3, 3]


class Cache:
    def __init__(self):
        self.rows, self.count = [], 0


def test_objects_among_the_arguments_are_changed_as_by_the_module(pair):
    def body(self, x, *, cache):
        cache.rows = [torch.cat([*cache.rows, self.layer(x)])]
        cache.count += x.shape[0]
        return {"mean": cache.rows[0].sum(0) / cache.count, "cache": cache}

    local = Of(body, layer=mlp())
    fast, mine, theirs = split(local, "auto"), Cache(), Cache()
    with torch.no_grad():
        for x in torch.randn(10, 2, 4):
            result = fast(x, cache=mine)
            same(result["mean"], local(x, cache=theirs)["mean"])
    assert result["cache"] is mine
    assert (mine.count, device_of(mine.rows[0]) is None, fast.traces) == (20, False, 3)


def test_it_is_captured_again_when_what_it_took_for_granted_changes(pair):
    def body(self, x, flip=False):
        y = x * self.scale + self.offset + torch.tensor([1.0]).add_(1)
        return -y if flip or x.shape[0] > 4 else y

    local = Of(body, scale=2.0, offset=torch.zeros(1))
    fast = function(local, W0)
    for scale, rows, flip in itertools.product((2.0, 3.0), (0, 1, 2, 3, 5, 6), (False, True)):
        local.scale = scale
        local.offset += 1
        x = torch.randn(rows, 2)
        same(fast(x, flip=flip), local(x, flip=flip))
    same(fast(x.double()), local(x.double()))
    with torch.inference_mode():
        same(fast(x), local(x))


def branches(_, x):
    return x if x.sum() > 0 else -x


def selects(_, x):
    return x[x > 0]


def leaves_pytorch(_, x):
    return x.numpy()


@pytest.mark.parametrize("body", [branches, selects, leaves_pytorch])
def test_what_cannot_be_captured_names_its_line(pair, body):
    module = Of(body, weight=nn.Parameter(torch.ones(1)))
    line = inspect.getsourcelines(body)[1] + 1
    with pytest.raises(plait.TraceError, match=rf"function.py:{line} \(return x.*plait.torch.to"):
        function(module, W0)(torch.ones(3))
    assert module.weight.item() == 1


@pytest.mark.parametrize(
    ("body", "why"),
    [
        (lambda self, x: setattr(self, "state", x + 1), "assigns to Of.state"),
        (lambda self, x: setattr(self, "count", self.count + 1), "assigns to Of.count"),
        (lambda self, x: self.history.append(x), "assigns to Of.history"),
        (lambda self, x: setattr(self, "mean", self.mean + x), "assigns to Of.mean"),
        (lambda self, x: setattr(self.cache, "count", x), "assigns to Of.cache"),
        (lambda self, x: torch.manual_seed(1) and torch.rand(1), "seeds the generator"),
        (lambda self, x: self.plain.add_(x), "no buffer or argument"),
        (lambda self, x: torch.rand(1, generator=torch.Generator()), "generator of its own"),
    ],
)
def test_effects_that_would_happen_once_are_refused(pair, body, why):
    module = Of(
        body,
        count=0,
        cache=Cache(),
        history=[],
        mean=nn.Buffer(torch.zeros(1)),
        plain=torch.zeros(1),
    )
    with pytest.raises(plait.TraceError, match=why):
        function(module, W0)(torch.ones(1))
    assert (module.count, module.history, module.mean.item()) == (0, [], 0)
    assert module.cache.count == 0
    assert not hasattr(module, "state")


def test_an_op_that_fails_names_its_line_and_worker(pair):
    def body(self, x):
        return self.table(x)

    fast = function(Of(body, table=nn.Embedding(3, 2)), {"table": W1})
    line = inspect.getsourcelines(body)[1] + 1
    with pytest.raises(plait.OpError, match=rf"function.py:{line}.* on {W1}.*out of range"):
        fast(torch.tensor([1, 5])).cpu()
    assert fast(torch.tensor([1, 2])).cpu().shape == (2, 2)


def test_wrong_devices_are_refused_before_anything_moves(pair):
    module = Of(None, encoder=mlp())
    with pytest.raises(plait.ArgumentError, match=r'no submodule "encodr".*encoder'):
        function(module, {"encoder": W0, "encodr": W1})
    with pytest.raises(plait.ArgumentError, match="no device"):
        function(module, {"encoder.0": W0, "encoder.2": "/job:ps"})
    with pytest.raises(plait.ArgumentError, match="not list"):
        function(module, [W0])
    assert all(weight.is_cpu for weight in module.parameters())


def test_a_module_stays_on_its_workers_and_can_be_copied(pair):
    local = mlp()
    remote = copy.deepcopy(local)
    to(remote[0], W1), to(remote[2:], W0)
    fast, x = function(remote), torch.randn(2, 4)
    assert tasks(fast) == [W1] * 2 + [W0] * 4
    same(function(fast, W1)(x), local(x))
    same(copy.deepcopy(fast)(x), local(x))


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LSTM(4, 4),
        lambda: nn.GRU(4, 4),
        lambda: nn.TransformerEncoderLayer(4, 2, 8, batch_first=True),
        lambda: nn.utils.parametrizations.weight_norm(nn.Conv1d(3, 3, 2)),
    ],
)
def test_pytorchs_own_layers(pair, make):
    local, x = make().eval(), torch.randn(2, 3, 4)
    fast = split(local, "auto")
    with torch.no_grad():
        same(fast(x), local(x))
    for model in (fast, local):
        model(x)[0].sum().backward()
    same(gradients(fast), gradients(local), 1e-4)


def test_auto_gives_consecutive_stages_of_equal_weight(pair):
    fast = function(nn.Sequential(*(nn.Linear(8, 8) for _ in range(6))), "auto")
    assert tasks(fast) == [W0] * 6 + [W1] * 6


@given(st.lists(st.integers(0, 20), min_size=1, max_size=7), st.integers(1, 4))
def test_no_consecutive_split_is_better_balanced(sizes, count):
    def largest(stages):
        return max(sum(n for n, s in zip(sizes, stages, strict=True) if s == it) for it in stages)

    stages = balance([Cost(n, n) for n in sizes], count)
    assert stages == sorted(stages)
    assert stages[-1] < count
    others = itertools.combinations_with_replacement(range(count), len(sizes))
    assert largest(stages) == min(map(largest, others))
