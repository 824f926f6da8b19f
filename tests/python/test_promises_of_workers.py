"""What the manual says of workers, ops, functions and tables, where no other test holds it."""

import json
import re

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import plait
from jobs import wait_until
from plait import ops
from servers import PS0, PS1, ones, rows_of
from workers import COUNTS, W0, W1, Fleet, on, plugin

IDS = np.arange(100)


@pytest.fixture
def local(tmp_path):
    with plait.in_process(worker=2, ps=2, data_dir=tmp_path) as cluster:
        yield cluster


def test_an_op_without_a_handle_goes_to_the_cluster_that_was_opened_last():
    with plait.in_process(first=1):
        x = plait.tensor(1)
        with plait.in_process(second=1):
            assert ops.add(1, 2).device.startswith("/job:second/")
            assert (x + 1).device.startswith("/job:first/")
        assert ops.add(1, 2).device.startswith("/job:first/")


def test_bitcast_gives_the_same_bytes_in_one_axis(local):
    x = np.arange(6, dtype="float32").reshape(2, 3)
    made = ops.run("bitcast", x, dtype=np.dtype("uint16")).numpy()
    assert_array_equal(made, x.reshape(-1).view("uint16"), strict=True)


def test_the_index_of_a_slice_has_four_numbers_for_each_entry(local):
    x = np.arange(42).reshape(6, 7)
    for index, expected in [
        ([0, 1, 5, 2, 2, 0, 0, 0], x[1:5:2, None]),
        ([3, 0, 0, 0, 1, 4, 0, 0], x[..., 4]),
    ]:
        assert_array_equal(ops.run("slice", x, index=index).numpy(), expected, strict=True)


def test_a_read_is_a_snapshot_and_an_update_takes_the_variables_dtype(local):
    v = plait.Variable(np.zeros(2, "float32"))
    before = v.read()
    v += np.array([0.5, 1], "float64")
    v += np.array([1, 1], "int64")
    assert_array_equal(v.numpy(), np.array([1.5, 2], "float32"), strict=True)
    assert before.tolist() == [0, 0]


def test_numpy_scalars_share_a_trace_and_the_latest_256_are_kept(local):
    f = plait.function(lambda x: ops.add(x, 1))
    f(np.float32(0.1)), f(np.float32(0.2))
    assert f.traces == 1
    with pytest.warns(UserWarning, match="traced 20 times"):
        [f(n) for n in range(256)]
    f(0)
    assert f.traces == 257
    f(np.float32(0.1))
    assert f.traces == 258


def test_a_captured_handle_is_bound_when_the_function_is_traced(local):
    captured = [plait.tensor(1)]
    f = plait.function(lambda: captured[0] + 1)
    assert int(f()) == 2
    captured[0] = plait.tensor(10)
    assert int(f()) == 2


def test_a_failed_call_keeps_its_earlier_updates_and_sync_raises_its_error(local):
    v = plait.Variable(0)

    @plait.function
    def step(divisor):
        v.assign_add(1)
        v.assign(v // divisor)

    assert step(np.int64(0)) is None
    with pytest.raises(plait.OpError, match="division by zero"):
        local.sync()
    assert int(v) == 1


@pytest.mark.parametrize(
    ("count", "size", "messages"),
    [(3, 65536, 1), (2, 65537, 2), (7, 32768, 1), (8, 32768, 2), (1000, 1, 1), (1001, 1, 2)],
)
def test_fusion_keeps_to_its_limits(local, count, size, messages):
    @plait.function
    def join(parts):
        with plait.device(W1):
            return [ops.identity(part) for part in parts]

    parts = [on(W0, np.zeros(size, "uint8")) for _ in range(count)]
    assert join.profile(parts)[1].messages == messages


def test_a_table_goes_to_its_block_or_to_the_job_ps_or_to_all(local):
    def tasks(table):
        return [device.removesuffix("/device:CPU:0") for device in table.devices]

    assert tasks(plait.Table("a", 4)) == [PS0, PS1]
    with plait.device(W1):
        assert tasks(plait.Table("b", 4)) == [W1]
    with plait.in_process(worker=2):
        assert tasks(plait.Table("a", 4)) == [W0, W1]


def test_a_restore_keeps_a_tables_options_and_leaves_other_names_alone(local):
    plait.Table("t", 4, lr=1, init_scale=0).update(IDS, ones(100))
    local.save("c")
    local.drop("t")
    table = plait.Table("t", 4, devices=PS1, admit_after=2)
    later = plait.Variable(7, name="later")
    local.restore("c")
    assert (rows_of(table, IDS) == -1).all()
    assert local.shared()["t"]["devices"] == [f"{PS1}/device:CPU:0"]
    table.lookup([1000]).wait()
    assert (len(table), int(later)) == (100, 7)


def test_a_restore_refuses_another_optimizer(local):
    plait.Table("t", 4)
    local.save("c")
    local.drop("t")
    plait.Table("t", 4, optimizer="adam")
    with pytest.raises(plait.ArgumentError, match=r"with adam, but was saved .* with sgd"):
        local.restore("c")


@pytest.mark.parametrize(("changed", "most"), [(1, 64), (100, 4)])
def test_an_incremental_save_starts_afresh_after_too_many_files_or_rows(tmp_path, changed, most):
    with plait.in_process(ps=1, data_dir=tmp_path) as cluster:
        table, counts = plait.Table("t", 4), []
        table.lookup(IDS)
        for _ in range(most + 1):
            table.update(IDS[:changed], ones(changed))
            cluster.save("c", incremental=True)
            manifest = json.loads((tmp_path / "c/manifest.json").read_text())
            counts.append(len(manifest["tables"]["t"]["shards"][0]["files"]))
    assert counts == [*range(1, most + 1), 1]


def test_the_same_number_of_servers_may_each_have_their_own_directory(servers, tmp_path):
    servers.restart(1, folder=tmp_path / "own")
    cluster, table = servers.connect(), plait.Table("t", 4, lr=1, init_scale=0)
    table.update(IDS, ones(100))
    cluster.save("c")
    table.update(IDS, ones(100))
    cluster.restore("c")
    assert (rows_of(table, IDS) == -1).all()
    assert len(list((tmp_path / "own/c").glob("*.safetensors"))) == 1
    with plait.in_process(ps=1, data_dir=servers.folder) as fewer, pytest.raises(plait.Error):
        fewer.restore("c")


def test_synchronous_trainers_go_on_with_a_replacement(servers):
    def trainer():
        return servers.connect(), plait.Table("t", 4, trainers=2, lr=1, init_scale=0, devices=PS0)

    def step(*tables):
        for done in [table.update([1], ones(1)) for table in tables]:
            done.wait()

    (_, stays), (leaving, leaves) = trainer(), trainer()
    step(stays, leaves)
    leaving.close()
    with pytest.raises(plait.PeerError, match="has left"):
        step(stays)
    step(stays, trainer()[1])
    assert rows_of(stays, [1]).tolist() == [[-4] * 4]


def test_an_op_goes_to_its_first_input(local):
    first, second = on(W1, 1), on(PS0, np.ones(1000))
    assert ((first + second).device, (second + first).device) == (first.device, second.device)


def test_the_jobs_of_a_tf_config_that_may_be_trainers(servers, stack, tmp_path):
    def joined(own, **jobs):
        config = {"cluster": jobs, "task": {"type": own[0], "index": own[1]}}
        with plait.connect(config) as cluster:
            return list(cluster.stats())

    ps = [row["address"] for row in servers.connect().stats().values()]
    nobody = Fleet(tmp_path, stack).addresses
    assert joined(("chief", 0), ps=ps, master=nobody[:1], evaluator=nobody[1:], chief=[]) == [
        PS0,
        PS1,
    ]
    assert joined(("ps", 2), ps=[*ps, nobody[0]]) == [PS0, PS1]
    for own, jobs in [("chief", {"chief": nobody[:1], "other": nobody[1:]}), ("a", {"a": nobody})]:
        with pytest.raises(plait.PeerError, match=f"{nobody[1]} .* nothing listens"):
            plait.connect({"cluster": jobs, "task": {"type": own, "index": 0}}, timeout=0.1)


def test_what_ops_do_with_complex_numbers_masks_and_bits(local):
    x = np.array([[1 + 2j, 3j], [2, 1 - 1j]])
    for name in ("negative", "sum", "mean", "prod"):
        assert getattr(ops, name)(x).numpy() == pytest.approx(getattr(np, name)(x))
    whole = plait.tensor([1, 2])
    for refused in (lambda: whole[whole > 1], lambda: whole[[True, False]]):
        with pytest.raises(plait.Error, match="bool"):
            refused().wait()
    for refused in (lambda: whole | whole, lambda: ~whole):
        with pytest.raises(plait.ArgumentError, match="no bitwise ops"):
            refused()
    with pytest.raises(plait.OpError, match='no op "stack"'):
        ops.run("stack", whole).wait()


def test_a_random_op_with_a_seed_repeats(local):
    for draw in (ops.random_uniform, ops.random_normal):
        first, again, other = (draw(4, "float64", seed=seed).tolist() for seed in (1, 1, 2))
        assert first == again != other


def test_a_collective_is_a_cached_function_of_up_to_256_members(local):
    members = [on(task, [n + 2]) for n, task in enumerate((W0, W1))]
    for _ in range(3):
        assert ops.all_reduce(members)[1].tolist() == [5]
        assert local.stats()[W1]["live_functions"] == 1
    for op, expected in [("prod", 6), ("min", 2), ("band", 2), ("bor", 3), ("bxor", 1)]:
        assert ops.all_reduce(members, op)[0].tolist() == [expected]
    assert ops.all_reduce(members * 128)[255].tolist() == [640]
    with pytest.raises(plait.Error, match="256"):
        ops.all_reduce([*members * 128, members[0]])[0].wait()


def test_one_dead_member_makes_all_results_dead(local):
    total = plait.function(lambda a, b, p: ops.all_reduce([a, ops.switch(b, p)[1]]))
    members = on(W0, 1), on(W1, 2)
    assert [int(it) for it in total(*members, np.array(True))] == [3, 3]
    for result in total(*members, np.array(False)):
        with pytest.raises(plait.OpError, match="dead"):
            result.numpy()


def test_a_function_keeps_a_stateful_op_and_does_not_know_a_plugins_shapes():
    @plait.function
    def unused(x):
        ops.run("misbehave", x, how="throw")
        made = ops.run("count", x)[0]
        assert made.dtype == x.dtype
        with pytest.raises(plait.TraceError, match="known only when the function runs"):
            _ = made.shape

    with plait.in_process(plugins=[plugin()]) as cluster:
        before = int(ops.run("count", 0)[1])
        unused(np.ones(2))
        cluster.sync()
        assert int(ops.run("count", 0)[1]) == before + 2


def test_a_varying_shape_fails_only_when_the_function_runs(local):
    add = plait.function(lambda a, b: a + b, varying=["a"])
    assert add(np.ones(3), np.ones(3)).tolist() == [2] * 3
    failed = add(np.ones(2), np.ones(3))
    with pytest.raises(plait.OpError, match="do not broadcast"):
        failed.wait()


def test_control_flow_outside_a_function_is_traced_at_each_call(local):
    def traced(*values):
        calls.append(None)
        return values[0] + 1 if values else 1

    calls = []
    for _ in range(2):
        plait.cond(plait.tensor(True), traced, traced)
        plait.while_loop(lambda i: i < 5, traced, [0])
    assert len(calls) == 2 * 3


@pytest.mark.parametrize("source", ["plain", "plug-in", "update", "unknown size"])
def test_what_is_not_fused(source):
    def send(x):
        if source == "plug-in":
            x = ops.run("tally", x).reshape(1)
        if source == "update":
            x = x + table.update([1], ones(1)).sum()
        values = [x + 1, x + 2]
        with plait.device(W1):
            return [ops.identity(it) for it in values]

    with plait.in_process(worker=2, plugins=[plugin()]):
        table = plait.Table("t", 4, devices=W0)
        f = plait.function(send, varying=["x"] * (source == "unknown size"))
        assert f.profile(on(W0, [1]))[1].messages == (1 if source == "plain" else 2)


def test_explain_shows_the_first_40_nodes_of_a_partition(local):
    @plait.function
    def chain(x):
        for _ in range(50):
            x = ops.tanh(x)
        return x

    x = on(W0, 1.0)
    assert len(re.findall(r"^ +\w+#\d+", chain.explain(x), re.M)) == 40, chain.explain(x)


DEFAULTS = {
    "sgd": {},
    "adagrad": {"eps": 1e-10, "initial_accumulator": 0},
    "rowwise_adagrad": {"eps": 1e-8, "initial_accumulator": 0},
    "adam": {"eps": 1e-8, "betas": (0.9, 0.999)},
    "ftrl": {"l1": 0, "l2": 0, "initial_accumulator": 0.1},
}


def test_the_defaults_of_a_table_are_what_opening_it_again_must_match(local):
    assert plait.Table("t", 4).lr == 0.01
    plait.Table("t", optimizer="sgd", seed=0, init_scale=0.05, admit_after=1, trainers=1)
    with pytest.raises(plait.ArgumentError, match="forget_after"):
        plait.Table("t", forget_after=100_000_000)
    for name, options in DEFAULTS.items():
        plait.Table(name, 4, optimizer=name)
        plait.Table(name, **options)
        for option in options:
            with pytest.raises(plait.ArgumentError, match="but was asked for"):
                plait.Table(name, **{option: (0.5, 0.5) if option == "betas" else 0.5})
    plait.Variable(np.float32(1), name="v")
    with pytest.raises(plait.ArgumentError, match=r"float32 .* float64"):
        plait.Variable(np.float64(1), name="v")


def test_lookups_stay_with_their_ids_or_their_block_and_single_ids_are_bags(local):
    table, ids = plait.Table("t", 4), on(W1, [4, 8, 15])
    features = [plait.Feature(table, ids, "sum"), plait.Feature(table, on(W0, [4]))]
    bags, single = plait.lookup(features)
    assert bags.device == single.device == ids.device
    assert_array_equal(bags.numpy(), rows_of(table, [4, 8, 15]))
    with plait.device(PS1):
        assert {it.device for it in plait.lookup(features)} == {f"{PS1}/device:CPU:0"}
    assert local.shared()["t"]["rows"] == 3


def test_a_table_leaves_an_eighth_of_the_limit_free():
    with plait.in_process(ps=1, memory_limit=8 << 20) as cluster:
        table = plait.Table("t", 32)
        with pytest.raises(plait.OpError, match=f"{1 << 20} must stay free"):
            [table.lookup(np.arange(500) + 500 * n).wait() for n in range(1000)]
        assert 6 << 20 < cluster.shared()["t"]["bytes"] <= 7 << 20


def test_a_restore_follows_saved_devices_and_keeps_the_options_of_an_existing_table(local):
    plait.Table("gone", 4, devices=W1)
    plait.Table("kept", 4, optimizer="adam")
    local.save("c")
    local.drop("gone"), local.drop("kept")
    options = {"forget_after": 9, "trainers": 2, "eps": 0.5}
    plait.Table("kept", 4, optimizer="adam", **options)
    local.restore("c")
    assert plait.Table("gone").devices == [f"{W1}/device:CPU:0"]
    assert plait.Table("kept", **options).trainers == 2


def test_progress_can_be_turned_off(local, monkeypatch, capsys):
    monkeypatch.setattr(plait._progress, "_SECONDS_BETWEEN_LINES", 0)
    plait.Table("t", 4).lookup(IDS)
    for progress in (False, True):
        for use in (local.save, local.restore):
            use("c", progress=progress)
            assert bool(capsys.readouterr().err) == progress


def test_clients_share_a_learning_rate_and_names_need_every_worker(servers):
    servers.connect()
    table = plait.Table("t", 4, devices=PS0, init_scale=0)
    cluster, same = servers.connect(), plait.Table("t")
    same.lr = 2
    cluster.save("c")
    table.update([1], ones(1))
    assert (table.lr, rows_of(table, [1]).tolist()) == (2, [[-2] * 4])

    counts = {*COUNTS, "contexts", "messages_sent"}
    assert set(cluster.stats()[PS1]) == {*counts, "pid", "host", "address", "memory_limit"}
    servers.kill(1)
    wait_until(lambda: "error" in cluster.stats()[PS1])
    assert counts.isdisjoint(cluster.stats()[PS1])
    for use, name in [
        (plait.Table, "t"),
        (cluster.drop, "t"),
        (cluster.save, "d"),
        (cluster.restore, "c"),
    ]:
        with pytest.raises(plait.PeerError, match=PS1):
            use(name)
