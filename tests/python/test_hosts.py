"""Two hosts, made of network namespaces."""

import json
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import plait
from jobs import PLAIT, run, script_for, succeed, wait_until
from workers import W0, W1, on, started


@pytest.fixture
def hosts():
    names = [f"plait-test-{os.getpid()}-{side}" for side in "ab"]
    if not shutil.which("ip") or run("ip", "netns", "add", names[0]).code != 0:
        pytest.skip("network namespaces need iproute2 and root")
    try:
        commands = [
            f"netns add {names[1]}",
            f"link add eth0 netns {names[0]} type veth peer eth0 netns {names[1]}",
        ]
        for number, name in enumerate(names, 1):
            commands.append(f"-n {name} addr add 192.0.2.{number}/24 dev eth0")
            commands += [f"-n {name} link set {device} up" for device in ("eth0", "lo")]
        for command in commands:
            outcome = run("ip", *command.split())
            assert outcome.code == 0, outcome.err
        yield names
    finally:
        for name in names:
            run("ip", "netns", "delete", name)


def test_each_pair_gets_its_own_kind_of_link(hosts):
    def body():
        with plait.init() as world:
            for count in (3, 2_000_000):
                assert (world.all_reduce(np.full(count, world.rank)) == 6).all()
                assert (world.broadcast(np.full(count, world.rank), root=3) == 3).all()

    outcomes = succeed(
        4,
        body,
        env={"MASTER_ADDR": "192.0.2.1", "PLAIT_LOG": "debug", "PLAIT_PORTS": "5000-5001"},
        prefix=lambda rank: ["ip", "netns", "exec", hosts[rank // 2]],
    )
    for line in ("shm link to rank 0", "tcp link to rank 2", "tcp link to rank 3"):
        assert line in outcomes[1].err


def test_when_the_network_is_cut_only_the_majority_goes_on(hosts):
    def body():
        world = plait.init()
        world.barrier()
        Path(f"{world.rank}.ready").touch()
        if world.rank == 0:
            wait_until(lambda: len(list(Path().glob("*.ready"))) == 5)
            assert run("ip", "link", "set", "eth0", "down").code == 0
            Path("cut").touch()
        wait_until(Path("cut").exists)
        with pytest.raises(plait.PeerError, match="its network is cut") as caught:
            world.barrier()
        assert (caught.value.ranks[0] < 2) != (world.rank < 2)
        if world.rank < 2:
            with pytest.raises(
                plait.PeerError, match=r"no majority.* rank 2, rank 3 and rank 4 did"
            ):
                world.shrink()
        else:
            assert world.shrink().all_gather(np.array([world.rank])).tolist() == [2, 3, 4]

    succeed(
        5,
        body,
        env={"MASTER_ADDR": "192.0.2.1", "PLAIT_PEER_TIMEOUT": "3"},
        prefix=lambda rank: ["ip", "netns", "exec", hosts[rank >= 2]],
    )


def test_workers_on_two_hosts_and_a_cable_that_is_pulled(hosts, stack, tmp_path):
    def body(file, far_host):
        with plait.connect(file):
            x = on(W1, np.arange(1_000_000))
            assert (x.to(W0) + 1).to(W1).numpy()[-1] == 1_000_000
            assert run("ip", "-n", far_host, "link", "set", "eth0", "down").code == 0
            with pytest.raises(plait.PeerError, match=W1):
                x.to(W0).wait()
            assert int(on(W0, 1) + 1) == 2

    file = tmp_path / "cluster.json"
    file.write_text(json.dumps({"worker": ["192.0.2.1:5000", "192.0.2.2:5000"]}))
    env = {"PLAIT_TOKEN": "secret", "PLAIT_PEER_TIMEOUT": "3"}
    for task, flags in enumerate([[], ["--listen", "0.0.0.0:5000"]]):
        worker = [PLAIT, "worker", "--cluster", file, "--task", task, *flags]
        started(stack, "ip", "netns", "exec", hosts[task], *worker, env=env)
    client = [sys.executable, "-c", script_for(body, str(file), hosts[1])]
    outcome = run("ip", "netns", "exec", hosts[0], *client, env=env)
    assert outcome.code == 0, outcome.err
