"""Launchers that take too long for CI, on two hosts. `./dev test launchers` runs them."""

import os
import socket
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from jobs import PATIENCE, ROOT, run, script_for, wait_until
from workers import started

TABLE = "192.0.2.1 host0\n192.0.2.2 host1"
RESTARTS = 20

SLURM_CONF = """
ClusterName=test
SlurmctldHost=host0
SlurmUser=root
AuthType=auth/none
CredType=cred/none
MpiDefault=none
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SlurmdParameters=config_overrides
MailProg=/bin/true
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/controller.pid
SlurmdSpoolDir={folder}/spool-%n
SlurmdPidFile={folder}/%n.pid
NodeName=host[0-1] CPUs=4
PartitionName=all Nodes=ALL Default=YES
"""


def test_the_batch_scripts_on_slurm(hosts, stack, tmp_path):
    (tmp_path / "slurm.conf").write_text(SLURM_CONF.format(folder=tmp_path))
    (tmp_path / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # Or it looks for a mount.
    (tmp_path / "state").mkdir()
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    env = {"SLURM_CONF": str(tmp_path / "slurm.conf"), "PATH": path}
    daemons = []
    for host, daemon in [(0, "slurmctld"), (0, "slurmd"), (1, "slurmd")]:
        process = started(stack, *hosts.enter(host, table=TABLE), daemon, "-D", env=env)
        stack.callback(process.wait, PATIENCE)
        stack.callback(process.terminate)
        daemons.append(process)

    def on_first_host(*command):
        return run(*hosts.enter(0, table=TABLE), *command, env=env, cwd=tmp_path)

    def both_are_idle():
        assert [daemon.poll() for daemon in daemons] == [None] * 3
        return on_first_host("sinfo", "-h", "-o", "%D %t").out == "2 idle\n"

    wait_until(both_are_idle)
    outcome = on_first_host("sbatch", "--wait", "-o", "log", ROOT / "examples/slurm.sh")
    log = (tmp_path / "log").read_text()
    assert outcome.code == 0, outcome.err + log
    assert "8 ranks" in log
    assert str([f"/job:worker/task:{n}/device:CPU:0" for n in range(8)]) in log

    scripts = [ROOT / "examples" / name for name in ("slurm_tables.sh", "recommender.py")]
    outcome = on_first_host("sbatch", "--wait", "-o", "tables", *scripts, 60)
    log = (tmp_path / "tables").read_text()
    assert outcome.code == 0, outcome.err + log
    assert "on the servers: AUC 0.7" in log
    assert (tmp_path / "checkpoints/latest/manifest.json").exists()


def test_torchruns_nodes_meet_again_after_each_of_many_restarts(hosts, stack, tmp_path):
    def trainer(folder, restarts):
        dist.init_process_group("plait", timeout=timedelta(seconds=PATIENCE))
        lives = Path(folder, socket.gethostname())
        life = len(lives.read_text().split()) if lives.exists() else 0
        dist.all_reduce(x := torch.tensor(life))
        assert x.item() == 2 * life
        with lives.open("a") as file:
            print(os.environ["TORCHELASTIC_RESTART_COUNT"], file=file)
        dist.barrier()
        if life < restarts and socket.gethostname() == f"host{int(life % 3 > 0)}":
            os._exit(1)
        wait_until(lambda: life == restarts)  # A long step, which torchrun ends.

    (script := tmp_path / "trainer.py").write_text(script_for(trainer, str(tmp_path), RESTARTS))
    command = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2"]
    command += [
        f"--max-restarts={RESTARTS}",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=host0",
        script,
    ]
    quiet = ["sh", "-c", f'exec "$@" 2>>{tmp_path}/log', "sh"]
    commands = [[*hosts.enter(host, table=TABLE), *quiet, *command] for host in range(2)]
    nodes = [started(stack, *command) for command in commands]
    assert [node.wait(4 * PATIENCE) for node in nodes] == [0, 0], (tmp_path / "log").read_text()
    counts = [(tmp_path / f"host{host}").read_text().split() for host in range(2)]
    assert [len(lives) for lives in counts] == [RESTARTS + 1] * 2
    assert counts[0] != counts[1]
    assert "plait." not in (tmp_path / "log").read_text()
