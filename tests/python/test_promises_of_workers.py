"""What the manual says of workers, ops, functions and tables, where no other test holds it."""

import json

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import plait
from plait import ops
from servers import PS0, PS1, ones, rows_of
from workers import W0, W1, on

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
