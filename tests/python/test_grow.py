"""Real processes that join a running job. Most races are in the simulator's growth_test.cc."""

import os
import re
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import plait
from jobs import (
    PLAIT,
    die,
    listening_addresses,
    logged,
    resources,
    run,
    script_for,
    succeed,
    wait_until,
)

TWO_HOSTS = {"MASTER_ADDR": "192.0.2.1", "PLAIT_TOKEN": "secret"}


def publish(world, name="address"):
    Path("draft" + name).write_text(world.address)
    Path("draft" + name).rename(name)


def published(name="address"):
    wait_until(Path(name).exists)
    return Path(name).read_text()


def enter(founders, **options):
    """The processes after the founders are newcomers."""
    if int(os.environ["RANK"]) >= founders:
        return plait.join(published(), **options)
    os.environ["WORLD_SIZE"] = str(founders)
    world = plait.init()
    if world.rank == founders - 1:
        publish(world)
    return world


def grow_to(world, size):
    """With as many ranks, all of which live."""
    while True:
        try:
            if world.size == size:
                assert (world.all_reduce(np.full(300_000, world.rank)) == sum(range(size))).all()
                return world
            time.sleep(0.002)
            world = world.grow()
        except plait.PeerError:
            world = world.shrink()


def test_newcomers_come_after_the_old_ranks(any_link):
    def body():
        with enter(2) as world:
            assert (world.rank in world.newcomers) == (int(os.environ["RANK"]) >= 2)
            world = grow_to(world, 4)
            assert world.global_ranks == [0, 1, 2, 3]
            assert world.newcomers[-1] == 3
            assert world.all_gather(np.array([int(os.environ["RANK"])])).tolist()[:2] == [0, 1]
            assert world.grow() is world
            assert world.newcomers == []
            assert world.split(world.rank % 2).all_reduce(np.array(1)) == 2
        with pytest.raises(plait.Error, match="closed"):
            world.barrier()

    assert {it.err for it in succeed(4, body, env={**any_link, "PLAIT_IFNAME": "lo"})} == {""}


def test_a_job_on_one_host_takes_newcomers_from_another(hosts):
    def body():
        with enter(2) as world:
            world = grow_to(world, 5)
            mean = world.all_reduce(np.full(1000, 1 / 3, "float32"), "mean", compress="bfloat16")
            assert 0 < abs(mean[0] - 1 / 3) < 0.003

    env = {**TWO_HOSTS, "PLAIT_LOG": "debug"}
    outcomes = succeed(5, body, env=env, prefix=lambda rank: hosts.enter(int(rank in (2, 4))))
    for newcomer in outcomes[2:]:
        assert "shm link to rank" in newcomer.err


def test_without_a_token_the_address_is_for_this_host_and_user_alone():
    def body():
        with plait.init() as world:
            assert world.address.startswith("unix:")
            assert listening_addresses() == []
        with pytest.raises(plait.ArgumentError, match="needs PLAIT_TOKEN or TLS"):
            plait.join("127.0.0.1:1")

    succeed(1, body)


def test_a_newcomer_with_another_token_never_gets_in():
    def body():
        if os.environ["RANK"] == "1":
            os.environ["PLAIT_TOKEN"] = "guess"
            with pytest.raises(plait.MismatchError, match="PLAIT_TOKEN differs"):
                enter(1)
        else:
            world = enter(1)
            logged(0, "dropped a connection")
            assert world.grow() is world

    succeed(2, body, env={"PLAIT_TOKEN": "secret", "PLAIT_IFNAME": "lo"})


def test_a_newcomer_that_is_not_admitted_learns_why():
    def body():
        if os.environ["RANK"] == "0":
            with enter(1):
                wait_until(Path("leave").exists)
            return
        with pytest.raises(plait.DeadlineError, match=r"rank 0 \(host .* have not called grow"):
            enter(1, timeout=2)
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            enter(1)
        Path("leave").touch()
        with pytest.raises(plait.Error, match=r"no member answers.*the job may have ended"):
            enter(1)
        for bad, why in (
            ("host", "neither HOST:PORT"),
            (None, "PLAIT_JOIN is not set"),
            (7, "a string"),
        ):
            with pytest.raises(plait.ArgumentError, match=why):
                plait.join(bad)

    succeed(2, body)


def test_a_rank_that_was_dropped_joins_again():
    def body():
        world = enter(3)
        if world.rank == 0:
            Path("pid").write_text(str(os.getpid()))
            os.kill(os.getpid(), signal.SIGSTOP)
            with pytest.raises(plait.PeerError, match="dropped"):
                world.shrink()
            world = plait.join(published())
        else:
            with pytest.raises(plait.PeerError):
                world.barrier()
            world = world.shrink()
            os.kill(int(Path("pid").read_text()), signal.SIGCONT)
        assert grow_to(world, 3).global_ranks == [1, 2, 3]

    succeed(3, body, env={"PLAIT_PEER_TIMEOUT": "3"})


def test_joining_again_and_again_leaves_nothing_behind(link):
    def body():
        plait.empty(1)  # The heap's descriptor stays.
        before = resources()
        if os.environ["RANK"] == "1":
            for _ in range(30):
                with enter(1) as world:
                    world.barrier()
        else:
            with enter(1) as world:
                held = set()
                for _ in range(30):
                    while world.size == 1:
                        world = world.grow()
                    world.barrier()
                    with pytest.raises(plait.PeerError):
                        world.barrier()
                    world = world.shrink()
                    held.add(resources()[0])
                assert max(held) - min(held) <= 3  # The newcomer may have dialled again.
        assert resources() == before

    succeed(2, body, env=link)


def test_ranks_that_are_started_again_by_hand_find_the_job_on_any_host(hosts):
    def body():
        with plait.init() as world:
            if not world.newcomers:
                world.barrier()
                if world.rank == 0:
                    subprocess.Popen([sys.executable, *sys.argv])
                    die()
                with pytest.raises(plait.PeerError):
                    world.barrier()
                world = world.shrink()
            world = grow_to(world, 3)
            assert world.global_ranks == [1, 2, 3]

    env = {**TWO_HOSTS, "PLAIT_JOIN": " nowhere:1 a:5000, tcp://b:5000;b:5001 ,"}
    table = "192.0.2.1 a\n192.0.2.2 b"
    succeed(
        3,
        body,
        env=env,
        prefix=lambda rank: hosts.enter(min(rank, 1), table=table),
        wait_for=[1, 2],
    )


def respawning(tmp_path, ranks, body, *flags):
    (script := tmp_path / "rank.py").write_text(script_for(body))
    return run(
        PLAIT, "run", "-n", ranks, "--respawn", *flags, "--", sys.executable, script, cwd=tmp_path
    )


def test_the_job_outlives_all_its_founders(tmp_path):
    def body():
        with plait.init() as world:
            while (world := grow_to(world, 3)).global_ranks[0] < 5:
                if world.rank == 0:
                    die()
                with pytest.raises(plait.PeerError):
                    world.barrier()
                world = world.shrink()
            print(world.global_ranks, os.environ["PLAIT_RESPAWNED"])

    outcome = respawning(tmp_path, 3, body)
    assert outcome.code == 0, outcome.err
    assert sorted(outcome.out.splitlines()) == [
        f"[rank {n}] [5, 6, 7] {lives}" for n, lives in enumerate([2, 2, 1])
    ]


def test_respawning_backs_off_and_has_a_limit(tmp_path):
    def body():
        if os.environ["PLAIT_RESPAWNED"] != "0":
            Path(f"life{os.environ['PLAIT_RESPAWNED']}").write_text(str(os.getpid()))
            sys.exit(9)
        if plait.init().rank == 1:
            os._exit(3)
        pid = wait_until(lambda: Path("life3").exists() and Path("life3").read_text())
        wait_until(lambda: not Path("/proc", pid).exists())

    outcome = respawning(tmp_path, 2, body, "--max-respawns", "3", "--respawn-delay", "10ms")
    assert re.findall(r"code (\d); starting it again in (.*) s", outcome.err) == [
        ("3", "0.01"),
        ("9", "0.02"),
        ("9", "0.04"),
    ]
    assert "has reached the limit of --max-respawns 3" in outcome.err
    assert outcome.err.endswith("exited with code 3, and was not admitted again\n")
    assert outcome.code == 3


def test_a_job_that_fails_in_start_up_is_not_respawned(tmp_path):
    def body():
        if os.environ["RANK"] == "1":
            sys.exit(4)
        plait.init()

    outcome = respawning(tmp_path, 2, body)
    assert (outcome.code, "again" in outcome.err) == (4, False)


def test_a_newcomer_does_not_outlast_the_job(tmp_path):
    def body():
        if os.environ["PLAIT_RESPAWNED"] != "0":
            Path("back").touch()
            time.sleep(1e6)
        if plait.init().rank == 1:
            die()
        wait_until(Path("back").exists)

    assert respawning(tmp_path, 2, body).code == 128 + signal.SIGKILL


def test_a_frozen_rank_is_replaced(tmp_path, monkeypatch):
    def body():
        with plait.init() as world:
            if world.global_ranks[world.rank] == 1:
                os.kill(os.getpid(), signal.SIGSTOP)
            assert grow_to(world, 2).global_ranks == [0, 2]

    monkeypatch.setenv("PLAIT_PEER_TIMEOUT", "2")
    outcome = respawning(tmp_path, 2, body)
    assert (outcome.code, "have dropped rank 1" in outcome.err) == (0, True), outcome.err
