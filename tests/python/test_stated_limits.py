"""The limits and settings that the manual lists, where no other test holds them."""

import contextlib
import os
import re
from pathlib import Path

import numpy as np
import pytest

import plait
from jobs import PLAIT, run
from plait import _torch_build, ops
from workers import W0


def refused(words):
    return pytest.raises(plait.Error, match=words)


def test_the_limits_of_groups(monkeypatch):
    with refused("257.* 256"):
        plait.init_devices(257)
    with refused("64 TiB"):
        plait.empty((64 << 40) + 1, "uint8")
    with plait.init() as world:
        world.all_reduce(np.ones(1), key="k" * 1024, subdivisions=64)
        with refused("1026.*1024"):
            world.barrier(key="é" * 513)
        with refused("root is '0'"):
            world.broadcast(np.ones(1), root="0")
    with refused("65 addresses, but must have from 1 to 64"):
        plait.join(",".join(["unix:absent"] * 65))
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "65537")
    with refused("1 to 65536"):
        plait.init()


def test_the_limits_of_workers(fleet):
    with refused("1 to 1024"):
        plait.in_process(worker=1000, ps=25)
    for token in ("x" * 1025, "two words"):
        with refused("at most 1,024 printable ASCII characters, without spaces"):
            plait.connect(fleet.file, token=token)
    with plait.in_process(worker=1) as cluster:
        x = plait.tensor([1])
        assert ops.concat([x] * 65_536).numpy().sum() == 65_536
        with refused("65536"):
            ops.concat([x] * 65_537).wait()
        limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE")]
        for name in ("memory.max", "memory/memory.limit_in_bytes"):
            with contextlib.suppress(OSError, ValueError):
                limits.append(int(Path("/sys/fs/cgroup", name).read_text()))
        assert 0 < cluster.stats()[W0]["memory_limit"] <= min(limits)


def test_the_limits_of_shared_state():
    with plait.in_process(ps=1):
        most = {"admit_after": 10**9, "forget_after": 10**8, "trainers": 65_536}
        plait.Table("é" * 127 + "x", 65_536, **most)
        with refused("256 bytes, but may have 1 to 255"):
            plait.Table("é" * 128, 4)
        for option, limit in most.items():
            with refused(f"{option} is {limit + 1}, .* to {limit}$"):
                plait.Table("t", 4, **{option: limit + 1})


def test_the_limits_of_functions():
    with plait.in_process(worker=1):
        x = plait.tensor(1)
        with refused("takes at most 65536"):
            plait.function(lambda parts: parts[0])([x] * 65_537)
        with refused("gives at most 65536"):
            plait.function(lambda x: [x] * 65_537)(x)
        with refused(f"limit of {256 << 20}"):
            plait.function(lambda: ops.identity(np.zeros((256 << 20) + 1, "uint8")))()


def test_a_profile_records_at_most_1048576_ops():
    @plait.function
    def count():
        return plait.while_loop(lambda n: n < 600_000, lambda n: n + 1, [0])

    with plait.in_process(worker=1):
        assert len(count.profile()[1].nodes) == 1_048_576


def test_the_first_launcher_in_the_table_wins(monkeypatch):
    ranks = ["RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID", "JOB_COMPLETION_INDEX"]
    sizes = ["WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"]
    for name in [*ranks, *sizes, "MPI_LOCALNRANKS"]:
        monkeypatch.setenv(name, "2")
    for name in ranks:
        with refused(f'\\b{name} is "2"'):
            plait.init()
        monkeypatch.delenv(name)


def test_a_respawned_rank_never_starts_a_job(monkeypatch):
    monkeypatch.setenv("PLAIT_JOIN", f"unix:absent-{os.getpid()}")
    monkeypatch.setenv("PLAIT_RESPAWNED", "1")
    with pytest.raises(plait.DeadlineError, match="no member has answered"):
        plait.init(timeout=0.05)


def test_the_folder_of_the_cache(monkeypatch, tmp_path):
    torch = _torch_build.installed()
    for name in ("XDG_CACHE_HOME", "PLAIT_CACHE"):
        monkeypatch.delenv(name, raising=False)
    for name, inside in [
        ("HOME", ".cache/plait"),
        ("XDG_CACHE_HOME", "plait"),
        ("PLAIT_CACHE", ""),
    ]:
        monkeypatch.setenv(name, str(tmp_path / name))
        path = _torch_build.cached_path(_torch_build.BACKEND, torch)
        assert path.parents[1] == tmp_path / name / inside


def test_the_doctor_counts_descriptors():
    env = {"PLAIT_TRANSPORT": "none", "PLAIT_PYTHON": "false"}  # They spare it the slow checks.
    outcome = run("prlimit", "--nofile=100", PLAIT, "doctor", env=env)
    assert re.search(r"descriptors +FAILED +100 .* ulimit -n", outcome.out)
    assert re.search(r"PyTorch +absent", outcome.out)
