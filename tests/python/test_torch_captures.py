"""When a partitioned module keeps its capture, makes another, or runs op by op."""

import cProfile
import dataclasses
import datetime
import functools
import logging
import queue
import sys
import time
import types
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.backends import mha
from torch.utils.flop_counter import FlopCounterMode

import plait
from plait.torch import function, to
from torch_workers import Of, mlp, same, split
from workers import W0, W1

op_by_op = pytest.mark.filterwarnings("ignore:.*runs op by op")


@pytest.mark.parametrize(
    "is_int", [lambda k: isinstance(k, int), lambda k: type(k) is int, lambda k: k.__class__ is int]
)
def test_a_number_that_varies_is_an_int_in_one_capture(pair, is_int):
    local = Of(lambda _, x, k: x[-k:] * k if is_int(k) and is_int(x.shape[0]) else -x)
    fast = split(local, W0)
    for k in range(2, 9):
        x = torch.randn(k + 9)
        same(fast(x, k), local(x, k))
    assert fast.traces == 2
    assert {"type", "getattr"}.isdisjoint(globals())
    assert "__getattribute__" not in vars(torch.SymInt)


def test_state_that_the_code_does_not_name_costs_no_capture(pair):
    def body(self, x):
        noise = np.random.rand() if self.training else 0
        return x * self.options.gain * self.shape[0] + noise

    options, trainer = types.SimpleNamespace(gain=2.0), types.SimpleNamespace(step=0)
    fast = function(Of(body, options=options, trainer=trainer, data=np.zeros(1 << 22)), W0).eval()
    for step in range(6):
        trainer.step = options.step = fast.data[0] = step
        options.gain, fast.shape = 2.0 + step % 2, [1]
        np.random.rand()
        same(fast(torch.ones(2)), torch.full((2,), options.gain))
    assert fast.traces == 2


@op_by_op
def test_an_array_too_big_to_compare_is_read_in_each_call(pair):
    fast = function(Of(lambda self, x: x * self.data[-1], data=np.zeros(1 << 22)), W0)
    for value in range(3):
        fast.data[-1] = value
        assert fast(torch.ones(1)).item() == value
    assert "array of 33554432 bytes" in fast.explain(torch.ones(1))


def test_a_hook_sees_each_call_and_the_capture_returns_without_it(pair):
    local, x, seen = mlp(), torch.randn(3, 4), []
    fast = split(local, {"0": W0, "2": W1})
    hook = fast[2].register_forward_hook(lambda module, given, result: seen.append(result))
    with pytest.warns(UserWarning, match="Sequential runs op by op.*changes a list") as caught:
        same([fast(x) for _ in range(5)], [local(x)] * 5)
    assert [it.filename for it in caught] == [__file__]
    assert fast.explain(x) == "It runs op by op, because it changes a list.\n"
    same(seen, [local[:3](x)] * 5)
    hook.remove()
    fast[2].register_forward_hook(lambda module, given, result: result * 1)
    same([fast(x), fast(x)], [local(x)] * 2)
    assert (fast.traces, len(seen)) == (1, 5)


@op_by_op
def test_a_module_that_counts_is_not_captured_for_each_call(pair):
    calls = []
    fast = function(Of(lambda _, x: calls.append(None) or x * len(calls)), W0)
    assert [fast(torch.ones(1)).item() for _ in range(100)] == list(range(1, 101))
    assert fast.traces == 3
    assert "only one call, because it changes a list" in fast.explain(torch.ones(1))
    assert len(calls) == 100


@op_by_op
def test_the_world_outside_is_met_once_in_each_call(pair, capsys, caplog):
    messages = queue.SimpleQueue()
    for effect in (
        lambda x: print(x.shape[0]),
        lambda x: logging.getLogger(__name__).warning("%d", x.shape[0]),
        lambda x: messages.put(x.shape[0]),
    ):
        fast = function(Of(lambda self, x: self.effect(x) or x, effect=effect), W0)
        for size in (2, 3, 4):
            fast(torch.ones(size))
    logged = [it.message for it in caplog.records if it.name == __name__]
    assert capsys.readouterr().out.split() == logged == ["2", "3", "4"]
    assert [messages.get() for _ in range(messages.qsize())] == [2, 3, 4]


def test_a_warning_fires_in_each_call(pair):
    def body(_, x):
        if x.shape[0] > 3:
            warnings.warn(f"{x.shape[0]} rows", stacklevel=1)
        return x + 1

    fast = function(Of(body), W0)
    with pytest.warns(UserWarning, match="rows|op by op.*calls warn") as caught:
        assert [fast(torch.zeros(n)).sum().item() for n in (2, 4, 4, 4, 3)] == [2, 4, 4, 4, 3]
    assert [str(it.message) for it in caught].count("4 rows") == 3
    assert fast.traces == 1
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        with pytest.raises(UserWarning, match="4 rows"):
            fast(torch.zeros(4))


@op_by_op
@pytest.mark.parametrize("clock", [time.monotonic_ns, datetime.datetime.now])
def test_the_clock_is_read_in_each_call(pair, clock):
    fast = function(Of(lambda _, x: (x + 1, clock())), W0)
    for _ in range(4):
        assert clock() <= fast(torch.ones(1))[1] <= clock()


@op_by_op
def test_objects_keep_their_identity_and_hold_no_fake_tensor(pair):
    @dataclasses.dataclass(slots=True, frozen=True)
    class Result:
        value: torch.Tensor

    x, default = torch.ones(2), types.SimpleNamespace()
    same(function(Of(lambda _, x: Result(x + 1)), W0)(x).value, x + 1)
    fast = function(Of(lambda _, x, option: x * (option is default)), W0)
    same([fast(x, it) for it in (types.SimpleNamespace(), default)], [x * 0, x])


def test_a_write_reaches_an_argument_only_if_it_would_locally(pair):
    fast = function(Of(lambda _, x: x.contiguous().add_(1)), W0)
    rows, columns = torch.zeros(2, 3), torch.zeros(3, 2).t()
    fast(rows), fast(columns)
    assert (rows.sum(), columns.sum()) == (6, 0)


def test_a_backward_pass_that_gains_an_effect_too_late_is_refused(pair):
    def body(self, x):
        y = x * 2
        y.register_hook(lambda gradient: seen.append(gradient) if self.collects else None)
        return y

    seen, fast = [], function(Of(body, collects=False), W0)
    y = fast(torch.ones(2, requires_grad=True))
    fast.collects = True
    with pytest.raises(plait.TraceError, match=r"changes a list.*plait.torch.to"):
        y.sum().backward()
    assert seen == []


def test_the_backward_pass_has_the_autocast_of_its_own_time(pair):
    def body(self, x):
        with torch.autocast("cpu", enabled=False):
            return self.layers(x)

    local, x = Of(body, layers=mlp()), torch.randn(3, 4)
    fast = split(local, W0)
    for forwards, backwards in ((True, False), (False, True)):
        found = []
        for model in (fast, local):
            with torch.autocast("cpu", enabled=forwards):
                loss = model(x).sum()
            with torch.autocast("cpu", enabled=backwards):
                found.append(torch.autograd.grad(loss, model.layers[0].weight))
        same(*found)


def test_torch_compile_leaves_a_partitioned_module_as_it_is(pair):
    local, x = mlp(), torch.randn(3, 4)
    fast, inner = split(local, "auto"), split(local, W0)
    for compiled in (
        torch.compile(fast),
        torch.compile(lambda x: fast(x * 1) + 0, backend="eager"),
        function(nn.Sequential(torch.compile(inner, backend="eager"))),
    ):
        for _ in range(2):
            result = compiled(x)
            assert type(result) is torch.Tensor
            same(result, local(x))
    assert fast.traces == 1
    torch.compiler.reset()


@pytest.mark.parametrize("work", [lambda x: x.sin() + 1, lambda x: x @ x])
def test_inductor_says_what_to_do_with_remote_tensors(pair, work):
    x = torch.randn(3, 3)
    with pytest.raises(RuntimeError, match=r'Inductor cannot .*torch.function.*backend="eager"'):
        torch.compile(work)(to(x, W0))
    same(torch.compile(work, backend="eager")(to(x, W0)), work(x))
    torch.compiler.reset()


def test_modes_and_profilers_see_what_they_would_locally(pair):
    local, x = mlp(), torch.randn(3, 4)
    fast, counts = split(local, W0), []
    with cProfile.Profile() as profile:
        fast(x)
        assert sys.getprofile() in (profile, None)  # From Python 3.12 on it uses no such function.
        sorted([])
    assert "sorted" in str(profile.getstats())
    for model in (fast, local):
        with FlopCounterMode(display=False) as counter:
            model(x)
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] > 0


@pytest.mark.parametrize(
    "work", [lambda a, b: int(a / 2), lambda a, b: a // 2 // b, lambda a, b: round(a, -1)]
)
def test_arithmetic_on_numbers_that_vary_is_pythons(pair, work):
    fast = function(Of(lambda _, x, a, b: x + work(a, b)), W0)
    for a, b in ((6, 2), (7, 3), (-5, 2), (-3, 2), (9, -2), (25, 2)):
        assert fast(torch.zeros(1), a, b).item() == work(a, b)


def chained(self, x):
    h = x * self.w
    return h, (h * h).sum()


GRADIENT_USES = [
    lambda h, loss: torch.autograd.grad(loss + h.sum(), h),
    lambda h, loss: torch.autograd.grad(loss, torch.autograd.graph.get_gradient_edge(h)),
    lambda h, loss: loss.backward(inputs=[h]),
    lambda h, loss: (h.retain_grad(), loss.backward()),
    lambda h, loss: (h.register_hook(torch.zeros_like), loss.backward()),
]


def test_a_gradient_that_stays_inside_a_call_is_refused(pair):
    for use in GRADIENT_USES:
        model = Of(chained, w=nn.Parameter(torch.ones(2)))
        with pytest.raises(plait.TraceError, match=r"miss a part of the gradient.*call the module"):
            use(*function(model, W0)(torch.ones(2)))
        assert model.w.grad is None
        use(*model(torch.ones(2)))


def test_the_whole_gradients_of_results_are_given(pair):
    def work(model):
        h, loss = model(torch.ones(2))
        found = [torch.autograd.grad(h.square().sum(), h), torch.autograd.grad(loss * 3, loss)]
        h.register_hook(torch.zeros_like).remove()
        loss.register_hook(lambda gradient: gradient * 2)
        loss.backward(retain_graph=True)
        h.retain_grad()
        h.sum().backward()
        return found, model.w.grad

    local = Of(chained, w=nn.Parameter(torch.tensor([1.0, 2.0])))
    fast = split(local, W0)
    same(work(fast), work(local))
    assert fast.traces == 1
    h, loss = fast(torch.ones(2))
    h.register_hook(torch.zeros_like)
    del h
    with pytest.raises(plait.TraceError, match="register_hook would miss"):
        loss.backward()


@pytest.mark.parametrize(
    "body",
    [
        lambda _, x: (y := x * 2, y.retain_grad(), (y * y).sum())[::2],
        lambda _, x: (row := (y := x * 2)[0], y, (row * row).sum()),
        lambda _, x: (y := x * (2 + 1j), (y.detach() * x * 1j).imag.sum()),
    ],
)
def test_gradients_of_kept_viewed_and_complex_results(pair, body):
    def work(model):
        x = torch.ones(2, 2, requires_grad=True)
        first, *others = model(x)
        if len(others) > 1:
            first.retain_grad()
        (others[-1] + first.abs().sum()).backward()
        return x.grad, first.grad if first.retains_grad else None

    same(work(function(Of(body), W0)), work(Of(body)))


def test_a_view_among_the_results_gets_the_gradient_of_its_views(pair):
    def body(_, x):
        rows = (x * 2).view(-1, 2)
        tail = rows[1:]
        return tail[:, 0], rows, tail

    def work(model):
        x = torch.arange(6.0, requires_grad=True)
        results = model(x)
        return torch.autograd.grad(sum(it.square().sum() for it in results), [x, *results])

    fast = function(Of(body), W0)
    same(work(fast), work(Of(body)))
    assert fast.traces == 1


def spawned():
    generator = np.random.default_rng(0)
    return lambda: generator.spawn(1)[0].random(), lambda n: None


def structured_row():
    table = np.zeros(1, [("k", "f4")])
    row = table[0]
    return lambda: float(row["k"]), table["k"].fill


def refilled(maxsize):
    source = {}
    read = functools.lru_cache(maxsize)(lambda: source["k"])
    return read, lambda n: (source.update(k=n), read.cache_clear(), read())


def cached_list():
    get = functools.lru_cache(lambda: [0])
    return lambda: get()[0], lambda n: get().insert(0, n)


def log_level():
    def read():
        return logging.getLogger("levels.child").isEnabledFor(logging.INFO)

    return read, lambda n: logging.getLogger("levels").setLevel(10 if n % 2 else 30)


def setting(read, write, *values):
    return lambda: read() == values[1], lambda n: write(values[n % 2])


@op_by_op
@pytest.mark.parametrize(
    "make",
    [
        spawned,
        structured_row,
        *(functools.partial(refilled, size) for size in (None, 0, 8)),
        cached_list,
        log_level,
        *(
            functools.partial(setting, *it)
            for it in (
                (mha.get_fastpath_enabled, mha.set_fastpath_enabled, True, False),
                (lambda: torch.backends.mkldnn.enabled, torch._C._set_mkldnn_enabled, True, False),
                (
                    torch.are_deterministic_algorithms_enabled,
                    torch._C._set_deterministic_algorithms,
                    False,
                    True,
                ),
                (
                    torch.get_float32_matmul_precision,
                    torch.set_float32_matmul_precision,
                    "highest",
                    "high",
                ),
            )
        ),
    ],
)
def test_hidden_state_is_not_frozen(pair, make):
    def work(wrap):
        read, change = make()
        model, found = wrap(Of(lambda _, x: x * float(read()))), []
        try:
            for n in range(3):
                change(n)
                found.append(model(torch.ones(1)).item())
        finally:
            change(0)
        return found

    assert work(lambda it: function(it, W0)) == work(lambda it: it)


FAILING_AT_ZERO = [
    lambda n: 6 // n,
    lambda n: 6 % n,
    lambda n: 6 / n,
    lambda n: 6 / (n * 0.5),
    lambda n: n**-1,
    lambda n: 8 >> (n - 1),
]


def test_arithmetic_raises_where_python_does(pair):
    def guarded(work, x, n):
        try:
            return x * work(n - 1)
        except (ZeroDivisionError, ValueError):
            return -x

    for work in FAILING_AT_ZERO:
        x = torch.ones(2)
        fast = function(Of(lambda self, x, n: guarded(self.work, x, n), work=work), W0)
        unused = function(Of(lambda self, x, n: (self.work(n - 1), x)[1], work=work), W0)
        for n in (3, 4, 5):
            same([fast(x, n), unused(x, n)], [guarded(work, x, n), x])
        same(fast(x, 1), -x)
        with pytest.raises(plait.TraceError, match=r"ZeroDivisionError|negative shift"):
            unused(x, 1)


def test_a_number_that_varies_has_only_the_attributes_of_an_int(pair):
    fast = function(Of(lambda _, x, n: x * hasattr(n, "node") + getattr(n, "hint", n)), W0)
    assert [fast(torch.ones(1), n).item() for n in (2, 3, 4)] == [2, 3, 4]
    assert fast.traces == 2


@op_by_op
def test_a_setting_that_the_module_changes_is_changed_in_each_call(pair):
    fast = function(Of(lambda _, x: torch.set_float32_matmul_precision("high") or x + 1), W0)
    for _ in range(3):
        fast(torch.ones(1))
        found = torch.get_float32_matmul_precision()
        torch.set_float32_matmul_precision("highest")
        assert found == "high"
