"""`@plait.function`: tracing, control flow, and partitioned calls."""

import copy
import gc
import inspect
import re
import threading
from pathlib import Path

import numpy as np
import pytest

import plait
from jobs import wait_until
from plait import ops
from workers import PS, W0, W1, Latch, becomes_empty, leftovers, on, variable_on


def at(device, x):
    with plait.device(device):
        return ops.identity(x)


def test_a_function_is_traced_once_for_each_signature_and_shipped_once(cluster):
    traces = []

    @plait.function
    def scale(pair, factor=2):
        traces.append(factor)
        return {"sum": at(W1, pair[0]) * factor + pair[1], "none": None}

    x = on(W0, [1, 2])
    for _ in range(3):
        assert scale((x, np.array(10)))["sum"].numpy().tolist() == [12, 14]
    assert cluster.stats()[W1]["live_functions"] == 1
    assert scale((x, x), factor=3)["none"] is None
    assert scale((x.astype("float32"), x), factor=3)["sum"].dtype == "float64"
    assert traces == [2, 3, 3]
    cluster.sync()  # A call in flight keeps its function.
    del scale
    gc.collect()
    assert cluster.stats()[W1]["live_functions"] == 0


def test_calls_pipeline_with_each_other_and_with_ops(cluster, latch):
    hop = plait.function(lambda x: at(PS, at(W1, x + 1) * 2))
    y = latch.gate(on(W0, 0)).reshape(())
    for _ in range(10):
        y = hop(y) - 1
    assert not y.done()
    latch.open()
    assert (int(y), y.device) == (1023, f"{PS}/device:CPU:0")


def test_only_the_branch_that_is_taken_runs(cluster):
    hits = variable_on(PS, [0, 0])

    @plait.function
    def choose(x, divisor):
        def divide():
            hits.scatter_add(0, 1)
            return at(W1, x) // divisor, 1

        def leave():
            hits.scatter_add(1, 1)
            return x, 2

        return plait.cond(divisor != 0, divide, leave), hits.read()

    for divisor, expected in [(0, [9, 2, 0, 1]), (3, [3, 1, 1, 1]), (0, [9, 2, 1, 2])]:
        (value, branch), counts = choose(on(W0, 9), np.array(divisor))
        assert [int(value), int(branch), *counts.numpy()] == expected


@pytest.mark.parametrize("parallel", [1, 10])
@pytest.mark.parametrize(
    ("run", "outer", "inner"), [(True, 0, 3), (True, 4, 0), (True, 5, 3), (False, 5, 3)]
)
def test_split_loops_nested_in_a_branch(cluster, parallel, run, outer, inner):
    trips = variable_on(PS, 0)

    def count(limit, body, x):
        step = lambda i, y: (i + 1, body(y))  # noqa: E731
        return plait.while_loop(lambda i, _: i < limit, step, (0, x), parallel_iterations=parallel)[
            1
        ]

    @plait.function
    def nest(x, run, outer, inner):
        def innermost(y):
            trips.assign_add(1)
            return at(W0, at(W1, y) + trips)

        return plait.cond(
            run, lambda: count(outer, lambda y: count(inner, innermost, y), x), lambda: -x
        )

    n = outer * inner if run else 0
    result = nest(on(W0, 100), on(W1, run), on(PS, outer), on(W1, inner))
    assert (int(result), int(trips)) == (100 + n * (n + 1) // 2 if run else -100, n)


def test_loops_outside_a_function_over_variables_and_with_growing_shapes(cluster):
    v = variable_on(W1, 1)

    def triple():
        v.assign(v * 3)

    assert plait.while_loop(lambda: v < 100, triple, []) == []
    assert int(v) == 243
    grow = lambda x: ops.concat([x, at(W1, x) + 1])  # noqa: E731
    [x] = plait.while_loop(lambda x: x.sum() < 10, grow, [on(W0, [0])], varying_shapes=True)
    assert x.numpy().tolist() == [0, 1, 1, 2, 1, 2, 2, 3]
    assert int(plait.cond(v > 0, lambda: v + 1, lambda: v - 1)) == 244


def test_a_variable_is_used_in_program_order_whatever_its_name(cluster):
    own = variable_on(PS, 1)

    @plait.function
    def bump(v):
        v += 1
        return v * 1

    @plait.function
    def mix(a, b):
        first = at(W1, a)
        b.assign(at(W0, first * 10))
        second = bump(a)
        own.assign_add(100)
        return first, second, bump(b)

    other = variable_on(W1, 2)
    assert [int(x) for x in mix(own, own)] == [1, 11, 112]
    assert [int(x) for x in mix(other, other)] == [2, 21, 22]
    assert [int(x) for x in mix(other, own)] == [22, 23, 321]
    assert (int(own), int(other)) == (321, 23)


def test_one_call_site_with_variables_on_different_devices_and_racing_first_calls(cluster):
    @plait.function
    def bump(v):
        with plait.device(W0):
            v.assign_add(1)

    variables = [variable_on(device, 0) for device in cluster.devices]
    threads = [threading.Thread(target=lambda: [bump(v) for v in variables]) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert [int(v) for v in variables] == [4] * 6
    assert [row["live_functions"] for row in cluster.stats().values()] == [2, 2, 2]


def test_a_function_that_is_dropped_while_it_runs_finishes(cluster, latch):
    y = plait.function(lambda x: at(W1, latch.gate(x)) + 1)(on(W0, 1))
    gc.collect()
    latch.open()
    assert int(y) == 2
    assert cluster.stats()[W0]["live_functions"] == 0


def test_collectives_in_parallel_iterations_of_concurrent_calls(cluster):
    devices = [W0, f"{W0}/device:CPU:1", W1]

    @plait.function
    def total(x):
        return ops.all_reduce([at(device, x) * n for n, device in enumerate(devices, 1)])[2]

    @plait.function
    def series(x):
        return plait.while_loop(
            lambda i, _: i < 20, lambda i, s: (i + 1, s + total(x + i)), (0, x * 0)
        )[1]

    results = [series(on(W0, np.full(size, n))) for n in range(4) for size in (1, 10_000)]
    assert [set(r.numpy()) for r in results] == [
        {6 * (20 * n + 190)} for n in range(4) for _ in "ab"
    ]


def test_an_error_names_the_functions_the_node_the_device_and_the_lines(cluster, latch):
    @plait.function
    def inner(x):
        with plait.device(W1):
            return ops.gather(np.arange(3), x), inspect.currentframe().f_lineno

    @plait.function
    def outer(x):
        found, line = inner(x)
        return at(PS, found) + 1, latch.gate(x), at(PS, ops.ones(1_000_000) * x), line

    latch.open()
    line = int(outer(on(W0, 1))[-1])
    latch.path.unlink()
    for result in outer(on(W0, 5)):
        with pytest.raises(plait.OpError) as caught:
            result.numpy()
        assert re.fullmatch(
            r'function "outer", issued at .*test_functions.py:\d+, failed: function "inner": '
            rf"gather#\d+ \(.*test_functions.py:{line}\) on {W1}/device:CPU:0: the index 5 is .*",
            str(caught.value),
        )
        assert (caught.value.task, caught.value.derived) == (W1, False)
    del caught


@pytest.mark.parametrize("how", ["cancel", "deadline"])
def test_an_endless_loop_across_workers_can_be_given_up(cluster, how):
    spin = plait.function(
        lambda x: plait.while_loop(lambda y: y > 0, lambda y: at(W0, at(W1, y)), x)
    )
    with plait.deadline(0.1 if how == "deadline" else 1000):
        y = spin(on(W0, 1))
    if how == "cancel":
        with pytest.raises(plait.WaitTimeoutError):
            y.wait(timeout=0.1)
        y.cancel()
    with pytest.raises(
        plait.CancelledError if how == "cancel" else plait.DeadlineError, match="<lambda>"
    ):
        y.wait()


def test_a_worker_that_dies_mid_step_fails_the_call_and_frees_it_elsewhere(fleet, latch):
    fleet.start_all()
    with plait.connect(fleet.file) as cluster:
        step = plait.function(lambda x: at(W0, latch.gate(at(W1, x))) + ops.ones(1_000_000))
        y = step(on(W0, 1.0))
        latch.reached()
        assert leftovers(cluster)[W0, "live_steps"] == 1
        fleet.kill(1)
        with pytest.raises(
            plait.PeerError, match=rf'function "<lambda>".* {W1} \(host .* was lost'
        ):
            y.wait()
        del y, step
        becomes_empty(cluster)


def test_dead_values_cross_devices_and_calls_but_cannot_be_fetched(cluster):
    route = plait.function(lambda x, p: [at(W1, side) + 1 for side in ops.switch(x, p)])
    pick = plait.function(lambda x, p: ops.merge([at(PS, side) for side in route(x, p)]))
    assert [int(r) for r in pick(on(W0, 5), np.array(True))] == [6, 1]
    live, dead = route(on(W0, 5), np.array(False))
    early = dead + 1
    assert int(live) == 6
    with pytest.raises(plait.OpError, match=r"result 1 of function .* is dead: it comes from add#"):
        dead.numpy()
    with pytest.raises(plait.OpError, match="dead"):
        early.numpy()


@pytest.mark.parametrize(("fuse", "messages"), [(True, 1), (False, 50)])
def test_fusion_explain_and_statistics(cluster, fuse, messages):
    weights = [variable_on(PS, [n], "float32") for n in range(50)]

    @plait.function(fuse=fuse)
    def total():
        ops.exp(weights[0])  # Nothing needs it.
        with plait.device(W1):
            return ops.concat(weights).sum()

    result, stats = total.profile()
    assert (float(result), stats.messages) == (1225, messages)
    assert [(n.node.split("#")[0], n.device, n.bytes) for n in stats.nodes if W1 in n.device] == [
        ("concat", f"{W1}/device:CPU:0", 200),
        ("sum", f"{W1}/device:CPU:0", 4),
    ]
    assert len(stats.nodes) == 52
    assert all(0 <= n.duration < 1e3 and n.start > 1e9 for n in stats.nodes)
    text = total.explain()
    assert (
        f"partitions 2, values that cross 50, transfers {messages}, fused groups {int(fuse)}"
        in text
    )
    assert text.count(f"transfer {PS}/device:CPU:0 -> {W1}/device:CPU:0") == messages
    assert "exp" not in text
    assert total.graphviz().count("style=bold") == messages


def test_random_ops_differ_by_call_and_iteration_but_not_by_device(cluster):
    def draws(device):
        def body(i, seen):
            with plait.device(device):
                return i + 1, ops.concat([seen[1:], ops.random_uniform(1)])

        draw = plait.function(
            lambda: plait.while_loop(lambda i, _: i < 3, body, (0, ops.zeros(3)))[1]
        )
        cluster.seed(1)
        return [*draw().numpy(), *draw().numpy()]

    assert draws(W0) == draws(PS)
    assert len(set(draws(W1))) == 6


def test_the_callers_device_is_the_default_and_methods_work(cluster):
    class Model:
        def __init__(self, bias):
            self.bias = variable_on(PS, bias)

        @plait.function
        def __call__(self, x):
            return x + self.bias

    with plait.device(W1):
        results = [Model(bias)(on(W0, 1)) for bias in (1, 2)]
    assert [(int(y), y.device) for y in results] == [(n, f"{W1}/device:CPU:0") for n in (2, 3)]


def test_a_copy_of_an_object_traces_its_own_methods():
    class Counter:
        @plait.function
        def step(self):
            self.count += 3
            self.count %= 4

    with plait.in_process():
        first = Counter()
        first.count = plait.Variable(0)
        first.step()
        second = copy.copy(first)
        second.count = plait.Variable(3)
        second.step()
        assert (int(first.count), int(second.count)) == (3, 2)


def test_nested_calls_are_placed_as_the_same_calls_alone_would_be(cluster):
    total = plait.function(lambda a, b: ops.all_reduce([a, b])[1])
    on_server = plait.function(lambda x: at("/job:ps", x))

    @plait.function
    def outer(a, b):
        with plait.device(W1):
            served = on_server(a)
        return served, plait.while_loop(lambda y: y < 1, lambda _: total(a, b), 0)

    (served, summed), stats = outer.profile(on(W0, 1), on(W1, 2))
    assert (served.device, int(summed)) == (f"{PS}/device:CPU:0", 3)
    members = sorted(n.device for n in stats.nodes if "all_reduce" in n.node)
    assert members == [f"{W0}/device:CPU:0", f"{W1}/device:CPU:0"]


def test_loops_that_only_read_a_variable_do_not_wait_for_each_other(cluster, latch, tmp_path):
    v = variable_on(PS, 1)
    other = Latch(tmp_path / "other")
    other.open()

    @plait.function
    def both():
        def loop(gate):
            return plait.while_loop(lambda y: y < 1, lambda y: gate(y + v).reshape(()), 0)

        results = loop(latch.gate), loop(other.gate)
        v.assign(5)
        return results

    results = both()
    other.reached()
    latch.open()
    assert [int(x) for x in (*results, v)] == [1, 1, 5]


def test_a_function_follows_its_cluster():
    double = plait.function(lambda x: x * factor)
    for start, value in ((plait.in_process, 2), (plait.local_cluster, 3)):
        with start(worker=1):
            factor = plait.Variable(value)
            assert int(double(np.array(5))) == 5 * value


def leak(x):
    kept = []
    plait.cond(x[0] > 0, lambda: kept.append(x + 1), lambda: None)
    return kept[0]


@plait.function
def endless(x):
    return endless(x)


def deep(x, levels=70):
    return plait.cond(x[0] > 0, lambda: deep(x, levels - 1) if levels else x, lambda: x)


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (
            lambda x: x if x[0] > 0 else -x,
            r"greater#\d+ \(.*test_functions.py:\d+\) is traced.*plait.cond",
        ),
        (lambda x: np.asarray(x), "is traced"),
        (
            lambda x: x @ ops.exp(x[:2]),
            r"matmul at .*py:\d+: .*\(3,\) and \(2,\).*argument#0.*exp#",
        ),
        (
            lambda x: plait.cond(x[0] > 0, lambda: x, lambda: x > 0),
            "branches disagree: .* is bool, but",
        ),
        (
            lambda x: plait.cond(x[0] > 0, lambda: (x, x), lambda: x),
            r"gives \(_, _\), but the false one _",
        ),
        (lambda x: plait.cond(x > 0, lambda: x, lambda: x), r"must be one bool, but greater#\d+"),
        (
            lambda x: plait.while_loop(lambda i: i < 3, lambda i: i + x[0], [0]),
            "is int64 .* makes it float64",
        ),
        (
            lambda x: plait.while_loop(lambda y: y[0] < 3, lambda y: y[1:], [x]),
            "needs varying_shapes",
        ),
        (
            lambda x: plait.while_loop(lambda y: True, lambda y: y, [x], parallel_iterations=0),
            "1 to 1024",
        ),
        (lambda x: plait.Variable(x), "make it outside"),
        (leak, "was made in a branch or a loop"),
        (endless, "deeper than the limit of 64"),
        (deep, "deeper than the limit of 64"),
    ],
)
def test_what_cannot_be_traced(body, words):
    with plait.in_process(), pytest.raises(plait.TraceError, match=words):
        plait.function(body)(np.ones(3))


def test_what_would_silently_miss_a_variables_updates_is_refused():
    def bump(v):
        v += 1
        return v

    with plait.in_process():
        v = plait.Variable([1.0])
        with pytest.raises(plait.TraceError, match="would be fixed in it for good"):
            plait.function(lambda: ops.mean([v, v]))()
        with pytest.raises(plait.TraceError, match="only read, once"):
            plait.while_loop(lambda y: y < 3, bump, [v])


def test_an_impossible_placement_names_the_node():
    with plait.in_process(worker=1) as cluster:
        far = plait.function(lambda x: at(W1, x))
        with pytest.raises(plait.OpError, match=rf'identity#1 \(.*\) cannot be placed: .* "{W1}"'):
            far(np.ones(1)).wait()
        cluster.add_worker("worker", 1)
        assert far(np.ones(1)).numpy() == 1


def test_a_million_iterations_take_bounded_memory():
    def peak(pid):
        return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) << 10

    with plait.local_cluster(worker=2) as cluster:
        # The counter does not wait for the sum, and so could run ever further ahead of it.
        @plait.function
        def total(n):
            with plait.device(W1):
                zero = ops.zeros((), "int64")
            return plait.while_loop(
                lambda i, _: i < n, lambda i, s: (i + 1, s + at(W1, i)), (0, zero)
            )[1]

        assert int(total(np.array(1000))) == 499_500
        pids = [row["pid"] for row in cluster.stats().values()]
        before = [peak(pid) for pid in pids]
        assert int(total(np.array(1_000_000))) == 499_999_500_000
        assert all(peak(pid) - old < 32 << 20 for pid, old in zip(pids, before, strict=True))


@pytest.mark.parametrize("parallel", [1, 4])
def test_values_that_cross_in_a_loop_share_a_message_in_each_iteration(cluster, parallel):
    def run(first):
        def body(i, *values):
            # Half of them are dead in each iteration.
            sides = [ops.switch(value, (i + n) % 2 == 0) for n, value in enumerate(values)]
            there = [ops.merge([at(W1, no) + 1, at(W1, yes) * 2])[0] for no, yes in sides]
            return i + 1, *[at(W0, value) for value in there]

        start = (at(W0, 0), *[first + n for n in range(200)])
        return plait.while_loop(lambda i, *_: i < 5, body, start, parallel_iterations=parallel)[1:]

    expected = list(range(200))
    for i in range(5):
        expected = [x * 2 if (i + n) % 2 == 0 else x + 1 for n, x in enumerate(expected)]
    # There are six iterations, and each sends its predicate too.
    for fuse, messages in ((True, 6 * 3), (False, 6 * 601)):
        results, stats = plait.function(run, fuse=fuse).profile(on(W0, 0))
        assert ([int(result) for result in results], stats.messages) == (expected, messages)


@pytest.mark.parametrize("ending", ["success", "failure", "cancellation"])
def test_a_steps_resources_are_shared_on_each_device_and_released_on_every_path(
    cluster, latch, ending
):
    devices = [f"{W0}/device:CPU:0", f"{W0}/device:CPU:1", f"{W1}/device:CPU:0"]

    def tally(n):
        return ops.run("tally", n).reshape(())

    def live():
        return [int(ops.run("live_tallies", on(task, 0))) for task in (W0, W1)]

    @plait.function
    def use(x):
        for device in devices:
            with plait.device(device):
                x = x * 10 + plait.while_loop(lambda n: n < 3, tally, x * 0)
        x = latch.gate(x)
        return ops.run("misbehave", x, how="throw") if ending == "failure" else x

    result = use(on(W0, 0))
    latch.reached()
    assert live()[1] > 0
    result.cancel() if ending == "cancellation" else latch.open()
    if ending == "success":
        assert [int(result), int(use(on(W0, 0)))] == [333, 333]
    else:
        with pytest.raises(plait.Error):
            result.wait()
        wait_until(lambda: live() == [0, 0])
    assert live() == [0, 0]


def test_an_op_outside_a_function_has_resources_of_its_own(cluster):
    x = on(W0, 0)
    assert [int(ops.run("tally", x)) for _ in range(2)] == [1, 1]
    with pytest.raises(plait.OpError, match='resource "tally" has another type'):
        ops.run("tally", x, mistyped=True).wait()
    assert int(ops.run("live_tallies", x)) == 0


def test_collectives_in_overlapping_calls_and_iterations_keep_apart(cluster):
    devices = [f"{W0}/device:CPU:0", f"{W0}/device:CPU:1", W1, PS]

    @plait.function
    def mix(*members):
        def body(i, *values):
            sums = ops.all_reduce(list(values), algorithm="ring")
            kept = plait.cond(i % 2 == 0, lambda: ops.all_to_all(sums), lambda: sums)
            return i + 1, *[value + rank for rank, value in enumerate(kept)]

        return plait.while_loop(lambda i, *_: i < 4, body, (0, *members))[1:]

    def expected(values):
        for i in range(4):
            sums = [sum(values)] * 4
            kept = (
                [np.concatenate(p) for p in np.split(np.array(sums), 4, 1)] if i % 2 == 0 else sums
            )
            values = [value + rank for rank, value in enumerate(kept)]
        return values

    inputs = np.random.default_rng(0).integers(100, size=(6, 4, 80_000))
    calls = [mix(*map(on, devices, values)) for values in inputs]
    for results, values in zip(calls, inputs, strict=True):
        np.testing.assert_array_equal([it.numpy() for it in results], expected(list(values)))


def test_a_member_that_fails_or_never_comes_ends_the_collective_for_all(cluster, latch):
    @plait.function
    def total(a, b, fails):
        return ops.all_reduce([a, ops.run("misbehave", b, how="throw") if fails else latch.gate(b)])

    a, b = on(W0, np.ones(100_000)), on(W1, np.ones(100_000))
    with pytest.raises(plait.OpError, match="out of luck"):
        total(a, b, True)[0].wait()
    with plait.deadline(0.1), pytest.raises(plait.DeadlineError, match=W1):
        total(a, b, False)[0].wait()
    latch.open()
    assert (total(a, b, False)[0].numpy() == 2).all()
