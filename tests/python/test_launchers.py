"""Jobs and workers under the launchers that users already have."""

import json
import os
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import plait
from jobs import PATIENCE, PLAIT, ROOT, launch, run, script_for, wait_until
from workers import W0, W1, on, started

NO_TORCHRUN = dict.fromkeys(["RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"], "")


def body(size):
    for _ in range(2):
        with plait.init(timeout=PATIENCE / 2) as world:
            assert world.size == size
            assert (
                world.all_reduce(np.full(100_000, world.rank + 1)) == size * (size + 1) // 2
            ).all()
    sys.stdout.write(f"rank {world.rank} is through\n")


@pytest.fixture
def program(tmp_path):
    def write(size):
        (tmp_path / "rank.py").write_text(script_for(body, size))
        return [sys.executable, tmp_path / "rank.py"]

    return write


def mpirun(kind, hosts=None):
    if not shutil.which(launcher := f"mpirun.{kind}"):
        pytest.skip(f"{launcher} is not installed")
    if kind == "mpich":
        flags = ["-launcher-exec", hosts.remote_shell(), "-iface", "eth0"] if hosts else []
        flags += ["-hosts", "192.0.2.2:1,192.0.2.1:2"] if hosts else []
    else:
        flags = ["--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
        flags += ["--mca", "plm_rsh_agent", hosts.remote_shell()] if hosts else []
        flags += ["--host", "192.0.2.2:1,192.0.2.1:2"] if hosts else []
    return [launcher, *flags, "-n", 3]


def all_through(outcome, size):
    assert outcome.code == 0, outcome.out + outcome.err
    assert sorted(outcome.out.splitlines()) == [f"rank {n} is through" for n in range(size)]


@pytest.mark.parametrize("kind", ["openmpi", "mpich"])
@pytest.mark.parametrize("spread", [False, True])
def test_mpirun(kind, spread, hosts, program):
    command = [*hosts.enter(0), *mpirun(kind, hosts if spread else None)]
    all_through(run(*command, *program(3)), 3)
    outcome = run(*command, PLAIT, "bench", "all_reduce", "--sizes", 8, "--seconds", 0.01, "--json")
    assert json.loads(outcome.out)["ranks"] == 3, outcome.err


def test_torchrun_on_two_nodes(hosts, program, stack):
    def node(number):
        command = [
            sys.executable,
            "-m",
            "torch.distributed.run",
            "--nnodes",
            2,
            "--node-rank",
            number,
        ]
        command += ["--nproc-per-node", 2, "--master-addr", "host0", "--no-python", *program(4)]
        # As on Debian, a host's own name stands for loopback.
        table = "127.0.1.1 host0" if number == 0 else "192.0.2.1 host0\n127.0.1.1 host1"
        return [*hosts.enter(number, table=table), *command]

    commands = [node(1), node(0)]
    nodes = [started(stack, *command) for command in commands]
    assert [it.wait(PATIENCE) for it in nodes] == [0, 0]
    assert sum(it.stdout.read().count("is through") for it in nodes) == 4


def test_the_environment_of_srun(hosts):
    step = {"SLURM_JOB_ID": "77", "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "3"}
    step |= {"SLURM_STEP_NODELIST": "gpu[08-09]", "SLURM_JOB_NODELIST": "gpu[01-09]"}

    def task(rank):
        # The first node's name is in no table of its own.
        table = "192.0.2.1 gpu08" if rank == 2 else ""
        return [
            *hosts.enter(rank // 2, f"gpu0{8 + rank // 2}", table),
            "env",
            f"SLURM_PROCID={rank}",
        ]

    outcomes = launch(3, body, 3, env=NO_TORCHRUN | step, prefix=task)
    assert [(it.code, it.err) for it in outcomes] == [(0, "")] * 3


def test_the_environment_of_an_indexed_job(hosts):
    manifest = (ROOT / "examples/kubernetes.yaml").read_text()
    assert all(
        line in manifest for line in ("completionMode: Indexed", "subdomain: train", "WORLD_SIZE")
    )
    table = "\n".join(
        f"192.0.2.{n + 1} train-{n}.train.default.svc.cluster.local" for n in range(2)
    )

    def pod(index):
        lines = table.splitlines()
        lines[index] += f" train-{index}"
        own = [f"JOB_COMPLETION_INDEX={index}", f"HOSTNAME=train-{index}", "WORLD_SIZE=2"]
        return [*hosts.enter(index, f"train-{index}", "\n".join(lines)), "env", *own]

    outcomes = launch(2, body, 2, env=NO_TORCHRUN, prefix=pod)
    assert [(it.code, it.err) for it in outcomes] == [(0, "")] * 2


@pytest.mark.parametrize("kind", ["openmpi", "mpich"])
def test_workers_under_mpirun_write_their_cluster(kind, hosts, stack, tmp_path):
    def client(file):
        with plait.connect(file) as cluster:
            assert len(cluster.devices) == 3
            assert (on(W0, np.arange(100_000)).to(W1) + 1).numpy()[-1] == 100_000

    file, token = tmp_path / "cluster.json", {"PLAIT_TOKEN": "secret"}
    worker = ["env", "PLAIT_TOKEN=secret", PLAIT, "worker", "--save-cluster", file]
    launcher = started(stack, *hosts.enter(0), *mpirun(kind, hosts), *worker)
    stack.callback(launcher.wait, PATIENCE)
    stack.callback(launcher.terminate)
    wait_until(lambda: file.exists() or launcher.poll() is not None)
    addresses = json.loads(file.read_text())["worker"]
    assert sorted(it.partition(":")[0] for it in addresses) == ["192.0.2.1"] * 2 + ["192.0.2.2"]
    outcome = run(*hosts.enter(0), sys.executable, "-c", script_for(client, str(file)), env=token)
    assert outcome.code == 0, outcome.err


def test_a_worker_takes_its_task_from_its_rank(fleet, stack):
    rank = {"JOB_COMPLETION_INDEX": "1"}
    worker = started(stack, PLAIT, "worker", "--cluster", fleet.file, env=rank)
    assert worker.stdout.readline().startswith(W1)


def test_sixty_four_ranks():
    flags = ["--sizes", "8,100K", "--seconds", 0.001, "--json"]
    outcome = run(
        PLAIT, "bench", "all_reduce,reduce_scatter", "-n", 64, *flags, env={"PLAIT_LOG": "debug"}
    )
    assert outcome.code == 0, outcome.err[-2000:]  # It checks every result.
    assert [json.loads(line)["ranks"] for line in outcome.out.splitlines()] == [64] * 4
    assert 0 < max(outcome.err.count(f"rank {n}: shm link") for n in range(64)) <= 12


def test_bound_ranks_broadcast_into_each_numa_node_once():
    cpus = sorted(os.sched_getaffinity(0))[:2]
    host = {"HWLOC_SYNTHETIC": f"package:{cpus[-1] + 1} [numa] pu:1", "PLAIT_LOG": "debug"}
    bind = f'exec taskset -c $((RANK % 2 ? {cpus[-1]} : {cpus[0]})) "$@"'
    bench = [PLAIT, "bench", "broadcast,all_gather", "--sizes", "100K", "--seconds", 0.001]
    outcome = run(PLAIT, "run", "-n", 10, "--", "sh", "-c", bind, "sh", *bench, env=host)
    assert outcome.code == 0, outcome.err[-2000:]
    # Each rank's plan begins with the rank that it receives from.
    by_rank = "\n".join(sorted(outcome.err.splitlines(), key=lambda line: line[: len("[rank 0]")]))
    plans = re.findall(r"rank (\d): broadcast .*\n.*\): (\d)", by_rank)
    assert len(plans) == 9
    assert [rank for rank, source in plans if int(rank) % 2 != int(source) % 2] == ["1"]


def test_the_batch_script_is_valid_shell():
    assert run("bash", "-n", Path(ROOT, "examples/slurm.sh")).code == 0
