"""`plait worker` as a process: its files, its token, and its death."""

import json
import os
import re
import signal
import time
from pathlib import Path

import numpy as np
import pytest

import plait
from jobs import PATIENCE, PLAIT, run, wait_until
from plait import ops
from workers import W0, W1, Fleet, becomes_empty, on, plugin, program, variable_on


def test_many_clients_share_a_worker_and_each_frees_its_own(fleet):
    fleet.start_all("--devices", "3")
    with plait.connect(fleet.file) as first:
        kept = variable_on(f"{W1}/device:CPU:2", np.arange(3))
        with plait.connect({"worker": fleet.addresses}) as second:
            other = on(W1, 5)
            assert first.stats()[W1]["contexts"] == second.stats()[W1]["contexts"] == 2
            with pytest.raises(plait.OpError, match="another cluster"):
                (kept + other).wait()
            table = run(PLAIT, "status", fleet.file).out.splitlines()
            assert table[0].split() == [
                "task",
                "address",
                "pid",
                "clients",
                "tensors",
                "bytes",
                "steps",
                "queue",
            ]
            row = [W1, fleet.addresses[1], str(fleet.processes[1].pid), "2", "2", "32", "0", "0"]
            assert table[2].split() == row
            assert run(PLAIT, "status", fleet.addresses[1]).out.splitlines()[1].split() == row
        wait_until(lambda: first.stats()[W1]["live_tensors"] == 1)
        assert (kept + 1).numpy().tolist() == [1, 2, 3]


@pytest.mark.parametrize("blocker", ["gate", "hold"])
def test_sigterm_stops_a_worker_cleanly_and_tells_its_clients(fleet, latch, blocker, capfd):
    fleet.start_all()
    with plait.connect(fleet.file):
        pending = getattr(latch, blocker)(on(W1, 1))
        latch.reached()
        fleet.processes[1].terminate()
        with pytest.raises(plait.PeerError, match=f"{W1} .* was lost: the worker was stopped"):
            pending.wait()
        assert fleet.processes[1].wait(PATIENCE) == 0
        assert int(on(W0, 2) + 1) == 3
    assert capfd.readouterr().err == ""
    outcome = run(PLAIT, "status", fleet.file)
    assert (outcome.code, len(outcome.out.splitlines())) == (1, 2)
    assert f"{W1} at {fleet.addresses[1]}: nothing listens there" in outcome.err


def test_a_killed_worker_is_named_and_a_restarted_one_recognised(fleet, latch, link, monkeypatch):
    monkeypatch.setenv(*link.popitem())
    fleet.start_all()
    with plait.connect(fleet.file) as cluster:
        double = plait.function(lambda x: x.to(W1) * 2)
        old, safe = on(W1, np.ones(100_000)), on(W0, np.ones(100_000))
        with plait.device(W1):
            assert float((safe + old + double(safe)).sum()) == 400_000  # With a mirror of `safe`.
        waiting = latch.gate(old).to(W0) + 1
        latch.reached()
        pid = fleet.processes[1].pid
        fleet.kill(1)
        for handle in (waiting, old, old + 1, on(W1, 1), safe.to(W1), double(safe)):
            with pytest.raises(
                plait.PeerError, match=rf"{W1} \(host .*, pid {pid}\) was lost"
            ) as caught:
                handle.numpy()
            assert caught.value.task == W1
        assert "was lost" in cluster.stats()[W1]["error"]
        assert float(safe.sum()) == 100_000

        fleet.start(1)
        with pytest.raises(plait.PeerError, match=rf"pid {pid}\) has restarted as pid"):
            old.numpy()
        with plait.device(W1):
            assert float((safe + double(safe)).to(W0).sum()) == 300_000
        del old, safe, waiting, handle, caught, double
        becomes_empty(cluster)


def test_a_frozen_worker_is_named_and_serves_again_when_it_wakes(fleet, monkeypatch):
    monkeypatch.setenv("PLAIT_PEER_TIMEOUT", "2")
    fleet.start_all()
    with plait.connect(fleet.file, lease=0) as cluster:
        old = on(W1, 1)
        old.wait()
        fleet.processes[1].send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, fleet.processes[1].pid, os.WSTOPPED)
        big = on(W0, np.ones(1_000_000))
        for handle in [old + 1, old.to(W0), big.to(W1), on(W1, np.ones(1_000_000))]:
            with pytest.raises(plait.PeerError, match=rf"{W1} \(host .*for 2 s|{W1} .* in 2 s"):
                handle.wait()
        wait_until(lambda: "error" in cluster.stats()[W1])
        fleet.processes[1].send_signal(signal.SIGCONT)
        wait_until(lambda: "error" not in cluster.stats()[W1])
        assert float(big.to(W1).sum()) == 1_000_000
        with pytest.raises(plait.PeerError, match="has not answered for 2 s"):
            old.numpy()
        del old, big, handle
        becomes_empty(cluster)


def test_a_long_op_starves_no_ping(fleet, latch, monkeypatch):
    monkeypatch.setenv("PLAIT_PEER_TIMEOUT", "1")
    fleet.start_all()
    with plait.connect(fleet.file):
        held = latch.hold(on(W0, 3))
        with plait.device(W1):
            endless = plait.while_loop(lambda i: i >= 0, lambda i: i + 1, [0])[0]
        with pytest.raises(plait.WaitTimeoutError):
            held.wait(timeout=3)  # Three timeouts, and three leases.
        latch.open()
        assert (int(held), int(on(W1, 1) + 1), endless.done()) == (3, 2, False)


CLIENT = """
import sys, plait
with plait.connect(sys.argv[1], lease=1):
    x = plait.ops.zeros(1000)
    busy = plait.ops.run("hold", x, path=sys.argv[2])
    x.wait()
    print("ready")
    try:
        busy.wait()
    except plait.PeerError as error:
        print(error)
    print(int(plait.tensor(1) + 1))
"""


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP])
def test_a_client_that_vanishes_loses_its_context(fleet, stack, latch, how):
    fleet.start_all()
    with plait.connect(fleet.file) as watcher:
        client = program(stack, CLIENT, fleet.file, latch.path)
        assert client.stdout.readline() == "ready\n"
        latch.reached()
        client.send_signal(how)
        wait_until(lambda: [row["contexts"] for row in watcher.stats().values()] == [1, 1])
        latch.open()  # The op was still running when its context ended.
        becomes_empty(watcher)
        if how == signal.SIGSTOP:
            client.send_signal(signal.SIGCONT)
            assert re.fullmatch(".*the context expired.*\n2\n", client.stdout.read())


def test_a_worker_can_be_added(fleet):
    fleet.start_all()
    with plait.connect({"worker": fleet.addresses[:1]}) as cluster:
        x = on(W0, 1)
        with pytest.raises(plait.OpError, match="no device"):
            x.to(W1).wait()
        with pytest.raises(plait.MismatchError, match=f"the worker there is {W1}"):
            cluster.add_worker("ps", 0, fleet.addresses[1])
        cluster.add_worker("worker", 1, fleet.addresses[1])
        assert int((x.to(W1) + 1).to(W0)) == 2
        with pytest.raises(plait.ArgumentError, match="in the cluster already"):
            cluster.add_worker("worker", 1, fleet.addresses[1])
        with pytest.raises(plait.ArgumentError, match="needs an address"):
            cluster.add_worker("worker", 2)
    with plait.local_cluster(worker=1) as cluster:
        cluster.add_worker("ps", 3)
        assert int(on(W0, 1).to("/job:ps/task:3")) == 1


def test_connect_waits_for_workers_and_names_those_that_never_come(fleet, stack):
    code = "import sys, plait; print('waiting'); "
    code += "plait.connect(sys.argv[1]); print(plait.ops.add(3, 4).item())"
    early = program(stack, code, fleet.file)
    assert early.stdout.readline() == "waiting\n"
    fleet.start(0)
    with pytest.raises(plait.PeerError, match=f"{W1} at {fleet.addresses[1]} .* nothing listens"):
        plait.connect(fleet.file, timeout=1)
    fleet.start(1)
    assert early.stdout.readline() == "7\n"


def test_local_workers_never_outlive_their_parent(stack):
    code = """
import threading, time, plait
made = []
thread = threading.Thread(target=lambda: made.append(plait.local_cluster(worker=2)))
thread.start()
thread.join()
time.sleep(0.1)
print(*(row["pid"] for row in made[0].stats().values()), int(plait.tensor(1)))
time.sleep(1000)
"""
    parent = program(stack, code)
    *pids, value = parent.stdout.readline().split()
    assert (len(pids), value) == (2, "1")
    os.kill(int(pids[0]), signal.SIGSTOP)
    parent.kill()

    def gone(pid):
        try:
            return Path(f"/proc/{pid}/stat").read_text().rsplit(") ")[-1][0] == "Z"
        except (FileNotFoundError, ProcessLookupError):
            return True

    wait_until(lambda: all(map(gone, pids)))


def test_the_token(fleet):
    refused = run(PLAIT, "worker", "--listen", "0.0.0.0:0", env={"PLAIT_TOKEN": ""})
    assert (refused.code, "Set PLAIT_TOKEN" in refused.err) == (2, True)
    fleet.start_all(env={"PLAIT_TOKEN": "right"})
    for token in (None, "wrong", "righ"):
        began = time.monotonic()
        with pytest.raises(plait.MismatchError, match="the token is wrong or missing"):
            plait.connect(fleet.file, token=token, timeout=PATIENCE)
        assert time.monotonic() - began < PATIENCE  # It has not tried again.
    with pytest.raises(plait.ArgumentError, match="printable ASCII"):
        plait.connect(fleet.file, token="pass\nwörd")
    with plait.connect(fleet.file, token="right"):
        assert float(on(W0, np.ones(100_000)).to(W1).sum()) == 100_000
    with plait.local_cluster(worker=1) as cluster:
        address = cluster.stats()[W0]["address"]
        assert address.startswith("127.0.0.1:")
        assert "the token is wrong" in run(PLAIT, "status", address).err


def test_tf_config_is_enough(fleet, stack, monkeypatch):
    task = {"type": "chief", "index": 0}
    config = {"cluster": {"chief": fleet.addresses[:1]}, "task": task, "environment": "cloud"}
    monkeypatch.setenv("TF_CONFIG", json.dumps(config))
    program(stack, f"import os; os.execv({PLAIT!r}, ['plait', 'worker'])")
    with plait.connect() as cluster:
        assert cluster.devices == ["/job:chief/task:0/device:CPU:0"]
        assert int(ops.add(1, 2)) == 3


@pytest.mark.parametrize("own", ["chief", "worker"])
def test_a_trainers_own_tf_config_waits_for_no_trainer(fleet, monkeypatch, own):
    fleet.file.write_text(json.dumps({"ps": fleet.addresses[:1]}))
    fleet.start(0, "--job", "ps")
    jobs = {"ps": fleet.addresses[:1], "chief": fleet.addresses[1:]}
    if own == "worker":
        jobs["worker"] = [fleet.addresses[1].replace(".0.1:", f".0.{n}:") for n in (2, 3)]
    config = {"cluster": jobs, "task": {"type": own, "index": 0}}
    monkeypatch.setenv("TF_CONFIG", json.dumps(config))
    with plait.connect() as cluster:
        assert list(cluster.stats()) == ["/job:ps/task:0"]


def test_a_tf_config_that_is_a_workers_joins_that_worker_too(fleet):
    fleet.start_all()
    config = {"cluster": {"worker": fleet.addresses}, "task": {"type": "worker", "index": 0}}
    with plait.connect(config) as cluster:
        assert cluster.devices == [f"{task}/device:CPU:0" for task in (W0, W1)]


def test_a_job_whose_own_task_is_a_worker_is_awaited_whole(tmp_path, stack):
    fleet = Fleet(tmp_path, stack, 3)
    jobs = {"ps": fleet.addresses[:1], "worker": fleet.addresses[1:]}
    fleet.file.write_text(json.dumps(jobs))
    for job, address in [("ps", jobs["ps"][0]), ("worker", jobs["worker"][0])]:
        fleet.addresses[0] = address
        fleet.start(0, "--job", job)
    config = {"cluster": jobs, "task": {"type": "worker", "index": 0}}
    with pytest.raises(plait.PeerError, match=f"{W1} at {jobs['worker'][1]} cannot be reached"):
        plait.connect(config, timeout=3)


def test_a_client_with_a_token_uses_workers_that_have_none(fleet):
    fleet.start_all()
    with plait.connect(fleet.file, token="invented"):
        assert on(W0, np.ones(100_000)).to(W1).numpy().sum() == 100_000


def test_what_keeps_a_worker_from_starting(fleet, tmp_path):
    fleet.start(0)
    for flags, words in [
        (["--cluster", fleet.file], "Address already in use"),
        (["--cluster", fleet.file, "--task", "2"], "has no task 2"),
        (["--cluster", fleet.file, "--job", "ps"], "must be one of: worker"),
        (["--cluster", tmp_path / "none.json"], "No such file"),
        (["--listen", "localhost"], "is not an address"),
        (["--devices", "0"], "from 1 to 256"),
        (["--plugin", fleet.file], "cannot load the plug-in"),
        (["--plugin", plugin(), "--plugin", plugin()], 'an op "gate" already'),
    ]:
        outcome = run(PLAIT, "worker", *flags)
        assert outcome.code != 0
        assert words in outcome.err
    with pytest.raises(plait.ArgumentError, match=f"cannot start {W0}: cannot load the plug-in"):
        plait.local_cluster(worker=1, plugins=["none.so"])
    for jobs in ({"worker": 0}, {"worker": -1}, {"worker": 1.5}, {"a/b": 1}, {"op_timeout": 0}):
        with pytest.raises(plait.ArgumentError):
            plait.local_cluster(**jobs)


def test_values_travel_on_any_kind_of_link_and_a_lost_worker_is_named(any_link, monkeypatch, capfd):
    for name, value in {**any_link, "PLAIT_LOG": "debug"}.items():
        monkeypatch.setenv(name, value)
    with plait.local_cluster(worker=2) as cluster:
        x = on(W0, np.arange(3_000_000))
        assert (x.to(W1) + 1).numpy()[-1] == 3_000_000
        os.kill(cluster.stats()[W1]["pid"], signal.SIGKILL)
        with pytest.raises(plait.PeerError, match=W1):
            x.to(W1).wait()
        assert x.numpy()[-1] == 2_999_999
    assert set(re.findall(r"(\w+) link to task", capfd.readouterr().err)) == {
        any_link["PLAIT_TRANSPORT"]
    }
