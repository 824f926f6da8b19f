"""Tables and named variables, without PyTorch."""

import copy
import re
import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import plait
from jobs import PLAIT, run, wait_until
from servers import PS0, PS1, Model, in_threads, ones, rows_of
from workers import becomes_empty

EXTREMES = np.array([0, 1, -1, 2**63 - 1, -(2**63), 2**32, 2**32 + 1])


@pytest.fixture
def local(request):
    """It must be empty once its names have been dropped."""
    with plait.in_process(worker=1, ps=2, devices=2) as cluster:
        failures = request.session.testsfailed
        yield cluster
        for name in cluster.shared():
            cluster.drop(name)
        if request.session.testsfailed == failures:
            becomes_empty(cluster, but="live_functions")


def test_a_new_row_depends_only_on_the_seed_and_its_id(local):
    ids = np.concatenate([EXTREMES, np.arange(2, 2000)])
    wide = plait.Table("wide", 5, seed=7)
    narrow = plait.Table("narrow", 5, seed=7, devices=f"{PS1}/cpu:1", optimizer="adam")
    assert (len(wide.devices), len(narrow.devices)) == (4, 1)
    rows = wide.lookup(ids).numpy()
    assert_array_equal(narrow.lookup(ids[::-1]).numpy()[::-1], rows)
    assert len(np.unique(rows, axis=0)) == len(wide) == len(narrow) == len(ids)
    assert 0.049 < abs(rows).max() <= 0.05
    assert abs(rows.mean()) < 0.001
    assert not np.isin(rows_of(plait.Table("other", 5, seed=8), ids)[0], rows[0]).any()
    assert not rows_of(plait.Table("zeros", 5, init_scale=0), ids).any()


def test_ids_of_any_integer_type_and_shape(local):
    table = plait.Table("t", 3)
    rows = rows_of(table, range(6))
    for ids in (np.arange(6, dtype="uint8").reshape(3, 2).T, 4, [], [[]], plait.tensor([[5], [0]])):
        assert_array_equal(table.lookup(ids).numpy(), rows[np.asarray(ids, int)])
    assert_array_equal(table.lookup(2**64 - 1).numpy(), rows_of(table, -1))
    with pytest.raises(plait.OpError, match="ids must be integers, not float64"):
        table.lookup([1.0]).numpy()
    with pytest.raises(
        plait.OpError, match=r"gradients have the shape \(3,\), but must have \(1, 3"
    ):
        table.update([1], [1.0, 2.0, 3.0]).wait()
    assert_array_equal(rows_of(table, range(6)), rows)


@pytest.mark.parametrize("seed", range(6))
def test_admission_and_eviction_follow_a_model_through_checkpoints(seed, tmp_path, stack):
    draw = np.random.default_rng(seed)
    rules = {"admit_after": 1 + seed % 3, "forget_after": [None, 1, 7][seed // 2]}

    def open_table():
        cluster = stack.enter_context(
            plait.in_process(ps=int(draw.integers(1, 4)), data_dir=tmp_path)
        )
        return cluster, plait.Table("t", 4, lr=0.5, **rules)

    cluster, table = open_table()
    fresh = rows_of(table, range(200))
    model = Model(lambda ids: fresh[ids], 0.5, **rules)
    for step in range(150):
        ids = (draw.zipf(1.3, draw.integers(1, 30)) % 200).tolist()
        if draw.random() < 0.7:
            assert_array_equal(table.lookup(ids).numpy(), model.lookup(ids))
        gradients = draw.integers(-3, 4, (len(ids), 4)).astype("float32")
        table.update(ids, gradients)
        model.update(ids, gradients)
        if step % 5 == 4:
            cluster.save(name := f"c{draw.integers(2)}", incremental=draw.random() < 0.9)
            if (choice := draw.random()) < 0.2:
                cluster.close()
                cluster, table = open_table()
            if choice < 0.4:
                cluster.restore(name)
        assert len(table) == len(model.rows)
    assert_array_equal(rows_of(table, range(200)), model.read(list(range(200))))


def test_forgotten_rows_give_their_memory_to_new_ones(local):
    table = plait.Table("t", 8, forget_after=4)
    for step in range(100):
        table.update(np.arange(5000) + 5000 * step, ones(5000, 8))
    assert len(table) == 4 * 5000
    assert local.shared()["t"]["bytes"] < 2 * 4 * 5000 * (4 * 8 + 24)


def rowwise_adagrad(w, state, g, lr):
    state["sum"] = state.get("sum", 0.5) + (g * g).mean()
    return w - lr * g / (np.sqrt(state["sum"]) + 1e-8)


def ftrl(w, state, g, lr):
    n = state.get("n", 0.1)
    state["n"] = n + g * g
    z = state["z"] = state.get("z", 0) + g - (np.sqrt(state["n"]) - np.sqrt(n)) / lr * w
    return np.where(abs(z) > 0.4, (np.sign(z) * 0.4 - z) / (np.sqrt(state["n"]) / lr + 2 * 0.2), 0)


@pytest.mark.parametrize(
    ("rule", "options"),
    [(rowwise_adagrad, {"initial_accumulator": 0.5}), (ftrl, {"l1": 0.4, "l2": 0.2})],
)
def test_the_optimisers_that_pytorch_lacks_follow_their_formulas(local, rule, options):
    draw = np.random.default_rng(0)
    table = plait.Table("t", 6, optimizer=rule.__name__, lr=0.3, **options)
    rows, states = rows_of(table, range(9)).astype(float), [{} for _ in range(9)]
    for step in range(20):
        table.lr = lr = 0.3 / (1 + step)
        ids, gradients = draw.integers(9, size=7), draw.normal(size=(7, 6))
        table.update(ids, gradients)
        for id in set(ids):
            rows[id] = rule(rows[id], states[id], gradients[ids == id].sum(0), lr)
    assert_allclose(rows_of(table, range(9)), rows, 1e-4, 1e-6)
    assert table.lr == lr
    assert (rows == 0).any() == (rule is ftrl)


@pytest.mark.parametrize("traced", [False, True])
def test_features_are_pooled_and_their_gradients_spread(local, traced):
    users, items = plait.Table("users", 2, lr=1), plait.Table("items", 3, lr=1, devices=PS1)
    u, i = rows_of(users, range(9)), rows_of(items, range(9))

    def step(ids, offsets, weights):
        features = [
            plait.Feature(users, ids, "mean", offsets),
            plait.Feature(items, ids, "sum", offsets, weights),
            (users, ids.reshape(2, 2), "sum"),
        ]
        before = plait.lookup(features)
        plait.update(features, [x * 0 + 1 for x in before])
        return before, users.lookup(ids)

    ids = np.array([3, 5, 5, 8])
    given = ids, np.array([0, 0, 1]), np.array([1.0, 2.0, 3.0, 4.0])
    (means, sums, pairs), after = (plait.function(step) if traced else step)(*given)
    assert_allclose(means.numpy(), [0 * u[3], u[3], (2 * u[5] + u[8]) / 3], 1e-5)
    assert_allclose(sums.numpy(), [0 * i[3], i[3], 5 * i[5] + 4 * i[8]], 1e-5)
    assert_allclose(pairs.numpy(), [u[3] + u[5], u[5] + u[8]], 1e-5)
    assert_allclose(after.numpy(), u[ids] - np.array([[2], [8 / 3], [8 / 3], [4 / 3]]), 1e-5)
    assert_allclose(rows_of(items, [3, 5, 8]), i[[3, 5, 8]] - [[1], [5], [4]], 1e-5)
    for offsets in ([1], [0, 5], [0, 2, 1], []):
        with pytest.raises(plait.OpError, match="offsets must start at 0"):
            users.lookup(ids, "sum", offsets).numpy()
    with pytest.raises(plait.ArgumentError, match="weights need a sum"):
        users.lookup(ids, "mean", weights=ids)


def test_updates_keep_their_order_in_loops_branches_and_nested_calls(local):
    table = plait.Table("t", 1, lr=1, init_scale=0)
    ids = np.arange(50)

    @plait.function
    def double():
        table.update(ids, -table.lookup(ids))

    @plait.function
    def steps(n):
        def body(i):
            plait.cond(i % 2 == 0, lambda: (double(), i)[1], lambda: i)
            table.update(ids, -ones(50, 1))
            return i + 1

        plait.while_loop(lambda i: i < n, body, (0,))
        return table.lookup(ids)

    assert steps(plait.tensor(5)).numpy().tolist() == [[13]] * 50


def test_a_step_sends_one_message_to_each_server_for_all_tables():
    with plait.in_process(worker=1, ps=2):
        tables = [plait.Table(f"t{n}", 4) for n in range(26)]
        look = plait.function(lambda ids: plait.lookup([(table, ids) for table in tables]))
        assert look.profile(np.arange(1000))[1].messages == 2 * 2


def test_one_trace_serves_any_number_of_ids(local):
    table = plait.Table("t", 4, lr=1, init_scale=0)

    def step(ids, scale):
        rows = table.lookup(ids)
        table.update(ids, rows * 0 - scale)
        return rows.sum()

    varying, fixed = plait.function(step, varying="ids"), plait.function(step)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        sums = [float(varying(np.arange(n), np.float32(1))) for n in range(40)]
        varying(scale=np.float32(0), ids=np.zeros((2, 2), int))
    assert sums == [2 * n * (n - 1) for n in range(40)]
    assert varying.traces == 1
    with pytest.warns(UserWarning, match='"step" has been traced 20 times') as caught:
        [fixed(np.arange(n), 0.0) for n in range(25)]
    assert (fixed.traces, [it.filename for it in caught]) == (25, [__file__])
    with pytest.raises(plait.ArgumentError, match="has no parameter 'idz'"):
        plait.function(step, varying=["idz"])


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"width": 8}, "it has width 4, but was asked for with 8"),
        ({"optimizer": "sgd"}, 'it has optimizer "adagrad", but was asked for with "sgd"'),
        ({"seed": 1}, "it has seed 0, but was asked for with 1"),
        ({"devices": "/job:worker"}, "it is on /job:ps/task:0.*asked for on /job:worker/task:0"),
    ],
)
def test_a_name_that_exists_must_agree(local, options, words):
    first = plait.Table("t", 4, optimizer="adagrad", lr=0.5)
    with pytest.raises(plait.ArgumentError, match=words):
        plait.Table("t", **{"width": 4, **options})
    with pytest.raises(
        plait.ArgumentError, match=r"table of width 4 with adagrad.*variable of int64"
    ):
        plait.Variable(1, name="t")
    again = plait.Table("t", lr=0.1)
    assert (again.width, again.lr, again.devices) == (4, 0.5, first.devices)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"width": None}, "a new one needs a width"),
        ({"width": 0}, "width is 0, but must be from 1 to 65536"),
        ({"width": 4.0}, "width must be a whole number"),
        ({"optimizer": "adagard"}, "rowwise_adagrad"),
        ({"lr": float("nan")}, "lr must be a finite number"),
        ({"lr": -1}, "lr is -1"),
        ({"l1": 0.1}, "the optimizer sgd has no l1"),
        ({"forget_after": 0}, "at least 1"),
        ({"devices": "/job:sp"}, 'no CPU matches "/job:sp"'),
        ({"name": ""}, "may have 1 to 255"),
        ({"name": "a\nb"}, "control characters"),
        ({"name": "\udcff"}, "not UTF-8"),
    ],
)
def test_a_bad_option_makes_nothing(local, options, words):
    with pytest.raises(plait.ArgumentError, match=words):
        plait.Table(**{"name": "t", "width": 4, **options})
    assert local.shared() == {}


def test_state_outlives_its_client_until_it_is_dropped(servers):
    with plait.connect(servers.file):
        with plait.device(PS1):
            plait.Variable(np.zeros(3, "float32"), name="bias").assign_add(2.0).wait()
        plait.Table("users", 4, init_scale=0, lr=1).update(EXTREMES, -ones(7)).wait()
    cluster = servers.connect()
    bias, users = plait.Variable(np.ones(3), "float32", name="bias"), plait.Table("users")
    assert bias is plait.Variable(np.ones(3, "float32"), name="bias")
    assert (bias.tolist(), bias.device.startswith(PS1)) == ([2, 2, 2], True)
    assert_array_equal(rows_of(users, EXTREMES), ones(7))
    with pytest.raises(plait.ArgumentError, match=r"float32 \(3,\), but .* float32 \(2,\)"):
        plait.Variable(np.ones(2, "float32"), name="bias")
    with pytest.raises(plait.ArgumentError, match="cannot be pickled or copied"):
        copy.deepcopy(users)
    status = run(PLAIT, "status", servers.file).out
    assert re.search(r"^bias +variable +1 +3 +12\nusers +table +2 +7 +[1-9]\d+$", status, re.M)

    with plait.connect(servers.file) as other:
        other.drop("bias")
        other.drop("users")
        with pytest.raises(plait.ArgumentError, match='"users": nothing has that name'):
            other.drop("users")
        plait.Table("users", 4)
    with pytest.raises(plait.OpError, match="has been dropped"):
        bias.numpy()
    with pytest.raises(plait.PeerError, match='table "users" are gone'):
        rows_of(users, [1])
    cluster.drop("users")
    del bias
    becomes_empty(cluster)


def test_racing_creators_get_one(servers):
    def create(client, name, number):
        device = f"/job:ps/task:{number % 2}/device:CPU:0"
        variable = client._native.variable(f"v{name}".encode(), np.array(number), device).handle()
        table = client._native.table(name.encode(), {"devices": "", "width": 1, "lr": number})
        return variable.device(), variable.fetch(None).item(), table.lr(), table.size()

    clients = [servers.connect() for _ in range(4)]
    for name in map(str, range(25)):
        works = [lambda n=n, name=name: create(clients[n], name, n) for n in range(4)]
        [outcome] = set(in_threads(*works))
        assert isinstance(outcome, tuple), outcome
    assert sorted(len(it["devices"]) for it in clients[0].shared().values()) == [1] * 25 + [2] * 25


def of_each_client(servers, count, **options):
    return [(servers.connect(), plait.Table("t", **options)) for _ in range(count)]


def test_trainers_lose_no_update_and_see_no_torn_row(servers):
    ids = np.arange(300)

    def train(table, count):
        for step in range(100):
            table.update(ids, -ones(300, 64))
            count += 1
            rows = rows_of(table, ids)
            assert (rows == rows[:, :1]).all()
            assert rows.min() > step

    works = []
    for _ in range(3):
        servers.connect()
        shared = plait.Table("t", 64, lr=1, init_scale=0), plait.Variable(0, name="count")
        works.append(lambda shared=shared: train(*shared))
    assert in_threads(*works) == [None] * 3
    wait_until(lambda: int(shared[1]) == 300)
    assert (rows_of(shared[0], ids) == 300).all()


def test_synchronous_trainers_equal_one_large_batch(servers):
    options = {"width": 4, "optimizer": "adam", "lr": 0.1, "admit_after": 2}
    tables = [table for _, table in of_each_client(servers, 3, trainers=3, **options)]
    alone = plait.Table("alone", **options)
    draw = np.random.default_rng(0)
    ids, targets = draw.integers(40, size=(20, 3, 8)), draw.normal(size=(20, 3, 8, 4))

    def train(table, share):
        for step in range(20):
            own = ids[step, share]
            table.update(own, table.lookup(own) - targets[step, share])
        return rows_of(table, range(40))

    expected = train(alone, slice(None))
    for rows in in_threads(*(lambda n=n: train(tables[n], n) for n in range(3))):
        assert_allclose(rows, expected, 1e-4, 1e-6)


def test_closing_loses_no_update(servers):
    ids = np.arange(20_000)
    with servers.connect():
        table = plait.Table("t", 16, lr=1, init_scale=0)
        count = plait.Variable(np.float32(0), name="count")
        for _ in range(20):
            table.update(ids, ones(len(ids), 16))
            count.assign_add(1)
    with servers.connect():
        assert (rows_of(plait.Table("t"), ids) == -20).all()
        assert plait.Variable(np.float32(0), name="count").numpy() == 20


def test_a_trainer_that_never_comes_is_not_held_against_the_server_alone(servers):
    servers.connect(op_timeout=1)
    with pytest.raises(plait.DeadlineError, match="waits for its other trainers"):
        plait.Table("t", 4, trainers=2).update([1], ones(1)).wait()


def test_a_synchronous_trainer_is_told_of_one_that_leaves_or_disagrees(servers):
    (first, a), (second, b) = of_each_client(servers, 2, width=4, trainers=2, lr=1, init_scale=0)
    other = plait.Table("other", 4, trainers=2)
    for done in [table.update([1], ones(1)) for table in (a, b)]:
        done.wait()
    for done in (a.update([1], ones(1)), other.update([1], ones(1))):
        with pytest.raises(plait.MismatchError, match="must update the same tables together"):
            done.wait()
    first.stats(), second.stats()
    waiting = a.update([1], ones(1))
    wait_until(lambda: "1 of 2 trainers wait: (host" in run(PLAIT, "status", servers.file).out)
    second.close()
    with pytest.raises(plait.PeerError, match=r"the trainer \(host .*, pid \d+\) has left"):
        waiting.wait()
    assert rows_of(a, [1]).tolist() == [[-2] * 4]


def test_a_table_at_the_memory_limit_refuses_new_rows_and_keeps_the_rest():
    with plait.in_process(ps=1, memory_limit="8M"):
        table = plait.Table("t", 32, lr=1, init_scale=0)
        steps = iter(range(1000))
        with pytest.raises(plait.OpError, match=r'"t" has no room for new rows: .* is 8388608'):
            [table.update(np.arange(500) + 500 * n, -ones(500, 32)).wait() for n in steps]
        step = next(steps) - 1
        assert 6e6 < 500 * step * 4 * 37 < 8e6
        for first in range(0, 500 * step, 500):
            table.update(ids := np.arange(500) + first, -ones(500, 32))
            assert (table.lookup(ids).numpy() == 2).all()
        assert not rows_of(table, np.arange(500) + 500 * step).any()


def test_a_restarted_server_never_hands_out_fresh_rows(servers):
    cluster = servers.connect()
    table, ids = plait.Table("t", 4), np.arange(100)
    with plait.device(PS1):
        bias = plait.Variable(1.0, name="bias")
    step = plait.function(lambda ids: table.lookup(ids) + bias)
    table.update(ids, ones(100))
    bias += 1
    expected = step(ids).numpy()
    cluster.save("c")
    servers.kill(1)
    with pytest.raises(plait.PeerError, match=PS1):
        table.lookup(ids).numpy()
    with pytest.raises(plait.PeerError, match=rf"has not come back in 0\.1 s: {PS1}"):
        cluster.wait_for_workers(0.1)
    servers.restart(1)
    cluster.wait_for_workers()

    with plait.connect(servers.file):
        opened_later = plait.Table("t", 4)
        for use in (lambda: rows_of(opened_later, ids), lambda: len(table), bias.numpy):
            with pytest.raises(plait.PeerError, match=r"gone: the worker has restarted") as caught:
                use()
            assert caught.value.task == PS1
    with pytest.raises(plait.PeerError, match='"bias" is gone'):
        cluster.save("c")
    with plait.connect(servers.file) as other:
        with pytest.raises(plait.PeerError, match=f'{PS1}.* lacks its rows of the table "t"'):
            other.save("c")
        other.restore("c")
    assert_array_equal(step(ids).numpy(), expected)
    assert bias.device.startswith(PS1)
    assert table.devices == [f"{task}/device:CPU:0" for task in (PS0, PS1)]
