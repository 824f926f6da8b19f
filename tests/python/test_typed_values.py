"""Sizes, times, numbers and names, as people type them."""

import re
from datetime import timedelta

import numpy as np
import pytest

import plait
from jobs import PLAIT, run, succeed
from workers import W0, started


@pytest.mark.parametrize("size", ["1.5G", " 1.5 gib ", "1536MB", 1.5 * 2**30, np.int64(3 << 29)])
def test_a_memory_limit(size):
    with plait.in_process(worker=1, memory_limit=size) as cluster:
        assert cluster.stats()[W0]["memory_limit"] == 3 << 29


@pytest.mark.parametrize("size", ["lots", "1,5G", "-1G", "0", 1.5, True, b"4G", [4]])
def test_a_bad_memory_limit_is_quoted(size):
    with pytest.raises(plait.ArgumentError, match=re.escape(repr(size))):
        plait.in_process(memory_limit=size)


def test_a_workers_flags(stack):
    flags = ["--task", "010", "--job", " ps", "--devices", " 010 ", "--memory-limit", "1.5 g"]
    line = started(stack, PLAIT, "worker", *flags).stdout.readline()
    with plait.connect({"ps": {"10": line.split()[-1]}}) as cluster:
        assert len(cluster.devices) == 10
        assert cluster.stats()["/job:ps/task:10"]["memory_limit"] == 3 << 29


@pytest.mark.parametrize(
    "command",
    [
        "worker --task 1.5",
        "worker --task -1",
        "worker --devices two",
        "worker --memory-limit 4X",
        "bench barrier --seconds soon",
        "run -n 1e3",
    ],
)
def test_a_bad_flag_is_quoted(command):
    outcome = run(PLAIT, *command.split())
    assert (outcome.code, f'"{command.split()[-1]}"' in outcome.err) == (2, True), outcome.err


def test_the_flags_of_run_and_bench():
    assert run(PLAIT, "run", "-n", "010", "--", "echo", "here").out.count("here") == 10
    flags = ["--sizes", "1.5k, 8", "--seconds", "5ms", "--algorithm", "Ring", "--json"]
    outcome = run(PLAIT, "bench", "All_Reduce", *flags)
    assert re.findall(r'"bytes": ?(\d+)', outcome.out) == ["1536", "8"], outcome.err


@pytest.mark.parametrize("time", ["50ms", " 0.05 S", timedelta(milliseconds=50), 0.05])
def test_a_timeout(stack, time):
    early, _ = map(stack.enter_context, plait.init_devices(2, "30 min"))
    with pytest.raises(plait.WaitTimeoutError, match=r"in 0\.05 s"):
        early.barrier(key="open", wait=False).wait(time)
    with pytest.raises(plait.DeadlineError, match=r"timeout of 0\.05 s"):
        early.barrier(timeout=time)
    with pytest.raises(plait.ArgumentError, match="'soon'"):
        plait.deadline("soon")


def test_settings_and_words_in_any_case_and_with_stray_spaces():
    def body():
        with plait.init() as world:
            assert world.all_reduce(np.ones(1), " SUM", algorithm="Ring ") == 2

    settings = {"PLAIT_TRANSPORT": " TCP\r", "PLAIT_LOG": "Debug ", "PLAIT_PEER_TIMEOUT": "2 Min"}
    settings |= {"WORLD_SIZE": "02 ", "MASTER_ADDR": " 127.0.0.1", "PLAIT_IFNAME": "lo "}
    settings |= {"PLAIT_STALL_WARNING": "30s", "PLAIT_PORTS": " "}
    assert "tcp link to rank 1" in succeed(2, body, env=settings)[0].err


def test_a_device_name_keeps_only_the_case_of_its_job():
    with plait.in_process(Ps=2), plait.device(" /Job:Ps/ TASK:1/Device:cpu:0 "):
        assert plait.tensor(1).device == "/job:Ps/task:1/device:CPU:0"


@pytest.mark.parametrize("start", [plait.local_cluster, plait.in_process])
def test_an_option_never_names_a_job(start):
    with start(worker=1, timeout=60) as cluster:
        assert list(cluster.stats()) == [W0]
    for name in ("lease", "token", "Timeout", "op_timout", "memory_limt", "device", "plugin"):
        with pytest.raises(plait.ArgumentError, match=f"{name}=5 .*cannot name a job"):
            start(worker=1, **{name: 5})
