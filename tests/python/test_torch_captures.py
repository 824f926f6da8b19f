"""When a partitioned module keeps its capture, makes another, or runs op by op."""

import cProfile
import dataclasses
import datetime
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
