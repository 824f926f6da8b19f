"""Saving and restoring tables and named variables, and all that can go wrong meanwhile."""

import json
import os
import shutil
import sys
import threading
import time

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from numpy.testing import assert_array_equal

import plait
from jobs import ROOT, run, wait_until
from servers import PS1, Servers, in_threads, ones, rows_of
from workers import started

IDS = np.arange(-50, 50) * 1_000_000_007
OPTIMIZERS = ["sgd", "adagrad", "rowwise_adagrad", "adam", "ftrl"]


def train(tables, steps):
    for step in steps:
        ids = IDS[step % 7 :: 3]
        for table in tables:
            table.update(ids, table.lookup(ids) * 0 + np.float32(step % 3 - 0.75))


def five_tables():
    rules = {"admit_after": 2, "forget_after": 5, "seed": 3, "lr": 0.25}
    return [plait.Table(name, 3, optimizer=name, **rules) for name in OPTIMIZERS]


def files_of(folder):
    return {file.name: file.stat().st_size for file in folder.glob("*.safetensors")}


@pytest.mark.parametrize(("before", "after"), [(2, 3), (3, 1), (1, 2)])
def test_training_goes_on_alike_on_another_number_of_servers(before, after, tmp_path):
    values = [np.arange(6).reshape(2, 3).astype(it) for it in (bool, ml_dtypes.bfloat16, complex)]
    values += [np.float32(2), np.zeros((0, 2), "int8")]
    with plait.in_process(ps=before, data_dir=tmp_path) as cluster:
        tables = five_tables()
        with plait.device(f"/job:ps/task:{before - 1}"):
            for n, value in enumerate(values):
                plait.Variable(value, name=f"v{n}")
        train(tables, range(9))
        tables[1].lr = 0.5
        cluster.save("c")
        train(tables, range(9, 15))
        expected = [(len(table), rows_of(table, IDS).tolist()) for table in tables]
    with plait.in_process(ps=after, data_dir=tmp_path) as cluster:
        cluster.restore("c")
        tables = [plait.Table(name) for name in OPTIMIZERS]
        train(tables, range(9, 15))
        assert [(len(table), rows_of(table, IDS).tolist()) for table in tables] == expected
        assert len(tables[0].devices) == after
        for n, value in enumerate(values):
            assert_array_equal(plait.Variable(np.zeros_like(value), name=f"v{n}").numpy(), value)


def test_a_checkpoint_of_the_first_release_opens_whole(tmp_path):
    """It is incremental, and was saved from two servers after the steps below."""
    shutil.copytree(ROOT / "tests/python/checkpoint_v1", tmp_path / "v1")
    with plait.in_process(ps=3, data_dir=tmp_path) as cluster:
        train(tables := five_tables(), range(15))
        expected = [(len(table), rows_of(table, IDS).tolist()) for table in tables]
        cluster.restore("v1")
        assert plait.Variable([0, 0], name="counts").tolist() == [9, 4]
        train(tables, range(9, 15))
        assert [(len(table), rows_of(table, IDS).tolist()) for table in tables] == expected


def test_other_tools_open_the_files(servers):
    cluster, table = servers.connect(), plait.Table("../t", 3, optimizer="adagrad")
    table.update(IDS, 2 * ones(100, 3))
    calls = []
    cluster.save("étape 1", progress=lambda *bytes: calls.append(bytes))
    assert calls[-1] == (100 * (8 + 24),) * 2
    assert [it.name for it in servers.folder.iterdir()] == ["étape 1"]
    manifest = json.loads((servers.folder / "étape 1/manifest.json").read_text())
    names = [shard["files"][0]["name"] for shard in manifest["tables"]["../t"]["shards"]]
    shards = [safetensors.numpy.load_file(servers.folder / "étape 1" / name) for name in names]
    assert sorted(id for shard in shards for id in shard["ids"]) == IDS.tolist()
    for shard in shards:
        assert_array_equal(shard["values"], rows_of(table, shard["ids"]))
        assert (shard["accumulator"] == 4).all()


def test_an_incremental_one_writes_only_what_has_changed_and_stands_alone(servers):
    cluster, table, ids = servers.connect(), plait.Table("t", 16), np.arange(20_000)
    table.update(ids, ones(20_000, 16))
    totals = {}
    for name, changed in [("a", 0), ("b", 10), ("c", 20), ("c", 30)]:
        table.update(ids[:changed], ones(changed, 16))
        cluster.save(name, incremental=True, progress=lambda _, n, c=changed: totals.update({c: n}))
        if name == "b":
            shutil.rmtree(servers.folder / "a")
    assert totals == {0: 20_000 * 72, 10: 10 * 72, 20: 20 * 72, 30: 30 * 72}
    assert len(files_of(servers.folder / "c")) == 2 * 4
    expected = rows_of(table, ids)
    shutil.rmtree(servers.folder / "b")
    cluster.drop("t")
    cluster.restore("c")
    assert_array_equal(rows_of(table, ids), expected)
    shutil.rmtree(servers.folder / "c")
    cluster.save("d", incremental=True)
    cluster.restore("d")
    assert_array_equal(rows_of(table, ids), expected)


@pytest.mark.parametrize("how", ["ops", "function", "synchronous"])
def test_each_is_a_consistent_cut_while_training_goes_on(how, servers, stack):
    """Every update adds one to all rows of two tables, so a cut has only equal numbers."""
    ids, stop = np.arange(3000), threading.Event()
    options = {"lr": 1, "init_scale": 0, "trainers": 2 if how == "synchronous" else 1}
    together = threading.Barrier(2, action=lambda: ended.append(stop.is_set()))
    ended = []

    def trainer():
        servers.connect()
        features = [
            (plait.Table(n, 4, devices=d, **options), ids) for n, d in (("a", ""), ("b", PS1))
        ]

        def step(gradient):
            return plait.update(features, [gradient] * 2)

        call = plait.function(step) if how == "function" else step
        gradient = plait.tensor(-ones(3000))
        call(gradient) if how != "synchronous" else None

        def train():
            while not any(ended):
                [call(gradient) for _ in range(3)][-1].wait()
                together.wait()

        return train

    def save():
        try:
            for n in range(30):
                saver.save(str(n), incremental=n % 3 > 0)
        finally:
            stop.set()

    works, saver = [trainer(), trainer()], servers.connect()
    assert in_threads(*works, save) == [None] * 3
    reader = stack.enter_context(plait.in_process(ps=2, data_dir=servers.folder))
    counts = []
    for n in range(30):
        reader.restore(str(n))
        [count] = np.unique([rows_of(plait.Table(name), ids) for name in "ab"])
        counts.append(count)
    assert counts == sorted(counts)
    assert len(set(counts)) > 5


def test_clients_that_save_at_once_take_turns(servers):
    clients = [servers.connect() for _ in range(3)]
    plait.Table("t", 4).update(IDS, ones(100)).wait()
    works = [lambda it=it: [it.save("c") for _ in range(5)] and None for it in clients]
    assert in_threads(*works) == [None] * 3
    assert len(files_of(servers.folder / "c")) == 2
    clients[0].restore("c")


def test_200_kills_leave_the_last_checkpoint_whole(tmp_path, stack):
    """All rows have the number of the save, so a mixture of two would show."""
    servers, draw = Servers(tmp_path, stack), np.random.default_rng(0)
    cluster, ids = servers.connect(), np.arange(4000)
    table, number = plait.Table("t", 8, lr=1, init_scale=0), 0
    table.lookup(ids)
    cluster.save("c")
    outcomes, seconds = [], 0.01
    for _ in range(200):
        table.update(ids, -ones(4000, 8)).wait()
        victim, incremental = int(draw.integers(2)), draw.random() < 0.5
        killer = threading.Timer(draw.random() * 1.3 * seconds, servers.kill, [victim])
        killer.start()
        began, saved = time.monotonic(), False
        try:
            cluster.save("c", incremental=incremental)
            saved, seconds = True, (seconds + time.monotonic() - began) / 2
        except plait.PeerError:
            seconds *= 1.1  # So that the kills go on reaching the end of a save.
        killer.join()
        servers.restart(victim)
        wait_until(
            lambda v=victim: cluster.stats()[f"/job:ps/task:{v}"]["pid"] == servers.processes[v].pid
        )
        cluster.restore("c")
        [found] = np.unique(rows_of(table, ids))
        assert found - number in ([1] if saved else [0, 1])
        outcomes.append(found - number)
        number = found
    assert set(outcomes) == {0, 1}
    cluster.save("c")
    assert len(list((servers.folder / "c").iterdir())) == 3


def test_a_client_that_dies_in_a_save_holds_nothing_up(servers, stack):
    cluster, table = servers.connect(), plait.Table("t", 4, lr=1, init_scale=0)
    table.update(IDS, ones(100))
    cluster.save("c")
    table.update(IDS, ones(100)).wait()
    code = f"plait.connect('{servers.file}').save('c', progress=lambda *_: os._exit(9))"
    assert started(stack, sys.executable, "-c", f"import os, plait; {code}").wait() == 9
    cluster.save("later", incremental=True)
    for name, value in (("c", -1), ("later", -2)):
        cluster.restore(name)
        assert (rows_of(table, IDS) == value).all()


def test_a_full_disk_leaves_the_last_checkpoint_and_no_rubbish(servers, tmp_path):
    mount = f'mount -t tmpfs -o size=1m none {servers.folder} && exec "$@"'
    prefix = ["unshare", "--mount", "--map-root-user", "sh", "-c", mount, "sh"]
    if run(*prefix, "true").code != 0:
        pytest.skip("mount namespaces cannot be made")
    servers.restart(1, prefix=prefix)
    cluster, table = servers.connect(), plait.Table("t", 32)
    table.update(IDS, ones(100, 32))
    expected = rows_of(table, IDS)
    cluster.save("c")
    table.update(np.arange(50_000), ones(50_000, 32))
    for name in "cd":
        with pytest.raises(plait.Error, match=f"{PS1}.*No space left on device"):
            cluster.save(name)
    cluster.restore("c")
    assert_array_equal(rows_of(table, IDS), expected)
    assert len(table) == 100
    for folder in (servers.folder, f"/proc/{servers.processes[1].pid}/root{servers.folder}"):
        assert (os.listdir(folder), len(os.listdir(f"{folder}/c"))) == (["c"], 2)


def test_a_damaged_file_is_refused_by_name_before_anything_changes(tmp_path):
    with plait.in_process(ps=2, data_dir=tmp_path) as cluster:
        tables, variable = five_tables()[:2], plait.Variable([1, 2], name="v")
        train(tables, range(3))
        cluster.save("c")
        train(tables, range(3, 6))
        variable += 1

        def state():
            return variable.tolist(), [rows_of(table, IDS).tolist() for table in tables]

        draw, before = np.random.default_rng(0), state()
        for file in (tmp_path / "c").iterdir():
            whole = file.read_bytes()
            marks = [at for at, byte in enumerate(whole) if byte not in b" \n"]
            flipped = [
                whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]
                for at in draw.choice(marks, 12)
            ]
            for damaged in [b"", whole[: len(whole) // 2], whole + b"x", b"[" * 10**5, *flipped]:
                file.write_bytes(damaged)
                with pytest.raises(plait.ArgumentError, match=file.name):
                    cluster.restore("c")
            file.unlink()
            with pytest.raises(plait.Error, match=f"{file.name}|has a checkpoint of that name"):
                cluster.restore("c")
            file.write_bytes(whole)
        manifest = tmp_path / "c/manifest.json"
        text = manifest.read_text()
        manifest.write_text(text.replace('"version": 1', '"version": 2'))
        with pytest.raises(plait.ArgumentError, match=r"manifest\.json has the version 2.*upgrade"):
            cluster.restore("c")
        with pytest.raises(plait.ArgumentError, match="has the version 2"):
            cluster.save("c")
        assert state() == before
        # As an editor on another system would leave it.
        manifest.write_text(text, encoding="utf-8-sig", newline="\r\n")
        cluster.restore("c")
        assert variable.tolist() == [1, 2]


def test_what_does_not_fit_is_refused_with_both_sides(tmp_path):
    with plait.in_process(ps=1, data_dir=tmp_path) as cluster:
        plait.Table("t", 64).lookup(np.arange(20_000)).wait()
        cluster.save("c")
    with plait.in_process(ps=1, data_dir=tmp_path, memory_limit="4M") as cluster:
        plait.Table("t", 8, optimizer="adam")
        words = "is a table of width 8 with adam, but was saved as a table of width 64 with sgd"
        with pytest.raises(plait.ArgumentError, match=words):
            cluster.restore("c")
        cluster.drop("t")
        with pytest.raises(plait.OpError, match='no room for "t"'):
            cluster.restore("c")
        assert cluster.shared() == {}


@pytest.mark.parametrize("name", ["../out", "/tmp/out", "a/b", "..", ".", "", "a\0b", "x" * 256])
def test_a_name_cannot_leave_the_folder(name, tmp_path):
    with plait.in_process(data_dir=tmp_path / "data") as cluster:
        plait.Table("t", 4)
        begin = json.dumps({"do": "begin", "id": 1, "name": name})
        for use in (cluster.save, cluster.restore):
            with pytest.raises(plait.ArgumentError, match="the name of a checkpoint"):
                use(name)
        with pytest.raises(plait.OpError, match="the name of a checkpoint"):
            plait.ops.run("shared_state", request=begin).wait()
    assert list(tmp_path.rglob("*")) == [tmp_path / "data"]


def test_workers_need_a_data_folder():
    with plait.in_process(ps=1) as cluster:
        plait.Table("t", 4)
        for use in (cluster.save, cluster.restore):
            with pytest.raises(plait.ArgumentError, match="--data-dir"):
                use("c")


def test_a_long_one_shows_its_progress(tmp_path, monkeypatch, capsys):
    with plait.local_cluster(ps=1, data_dir=tmp_path) as cluster:
        plait.Table("t", 64).lookup(np.arange(20_000)).wait()
        cluster.save("c")
        assert capsys.readouterr().err == ""
        monkeypatch.setattr(plait._progress, "_SECONDS_BETWEEN_LINES", 0)
        cluster.restore("c")
        assert capsys.readouterr().err.endswith('plait: restoring "c": 5 of 5 MB\n')


def test_a_save_does_not_replace_the_only_copy_of_a_table(tmp_path):
    with plait.in_process(ps=1, data_dir=tmp_path) as cluster:
        plait.Table("a", 4), plait.Table("b", 4)
        cluster.save("c")
    with plait.in_process(ps=1, data_dir=tmp_path) as cluster:
        plait.Table("a", 4)
        with pytest.raises(plait.Error, match='it has "b", which the workers lack'):
            cluster.save("c")
        cluster.restore("c")
        cluster.drop("b")
        cluster.save("c")
