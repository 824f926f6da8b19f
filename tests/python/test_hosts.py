"""Several hosts, made of network namespaces."""

import contextlib
import json
import math
import os
import re
import resource
import socket
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import plait
from jobs import PLAIT, launch, listening_addresses, run, script_for, succeed, wait_until
from workers import W0, W1, on, started


def test_each_pair_gets_its_own_kind_of_link(hosts):
    def body():
        with plait.init() as world:
            for count in (3, 2_000_000):
                assert (world.all_reduce(np.full(count, world.rank)) == 6).all()
                assert (world.broadcast(np.full(count, world.rank), root=3) == 3).all()

    outcomes = succeed(
        4,
        body,
        env={"MASTER_ADDR": "192.0.2.1", "PLAIT_LOG": "debug", "PLAIT_PORTS": "5000-5002"},
        prefix=lambda rank: hosts.enter(rank // 2),
    )
    for line in ("shm link to rank 0", "tcp link to rank 3"):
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
        prefix=lambda rank: hosts.enter(rank >= 2),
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
        started(stack, *hosts.enter(task), *worker, env=env)
    client = [sys.executable, "-c", script_for(body, str(file), hosts.names[1])]
    outcome = run(*hosts.enter(0), *client, env=env)
    assert outcome.code == 0, outcome.err


def total():
    with plait.init(timeout=120) as world:
        assert world.all_reduce(np.ones(300_000))[-1] == world.size
        print(*listening_addresses())


def sent_bytes():
    return int(Path("/proc/net/dev").read_text().partition("eth0:")[2].split()[8])


@pytest.mark.parametrize("layout", [[0, 0, 1, 1], [0, 1, 0, 1], [1, 0, 1, 1, 1]])
def test_a_tensor_crosses_the_link_once_each_way(hosts, layout):
    def body(layout):
        with plait.init() as world:
            x = np.full(1 << 20, world.rank, "float64")
            here = layout.count(layout[world.rank]) / world.size
            for call, share in [
                (lambda: world.all_reduce(x), 1),
                (lambda: world.all_gather(x[: len(x) // world.size]), here),
                (lambda: world.reduce_scatter(x[: len(x) // world.size * world.size]), 1 - here),
                (lambda: world.broadcast(x), layout[world.rank] == layout[0]),
            ]:
                world.barrier()
                before = sent_bytes()
                world.barrier()
                call()
                world.barrier()
                assert abs((sent_bytes() - before) / x.nbytes - share) < 0.1
            assert (x == sum(range(world.size))).all()

    env = {"MASTER_ADDR": hosts.addresses[layout[0]]}
    succeed(len(layout), body, layout, env=env, prefix=lambda rank: hosts.enter(layout[rank]))


@pytest.mark.parametrize("transport", ["auto", "ucx"])
def test_three_uneven_hosts(make_hosts, transport):
    def body():
        with plait.init() as world:
            for count in (1, 1000, 1_000_003):
                x = np.arange(count, dtype="int32")
                assert (world.all_reduce(x * world.rank, op="mean") == x * 15 // 6).all()
                noise = world.all_reduce(np.random.default_rng(world.rank).random(count, "float32"))
                assert (world.all_gather(noise[None]) == noise).all()

    three, layout = make_hosts(3), [0, 1, 2, 1, 1, 2]
    env = {"MASTER_ADDR": "192.0.2.1", "PLAIT_TRANSPORT": transport, "PLAIT_LOG": "debug"}
    log = succeed(6, body, env=env, prefix=lambda rank: three.enter(layout[rank]))[1].err
    assert set(re.findall(r"(\w+) link to", log)) == {"shm", "ucx" if transport == "ucx" else "tcp"}


def add_a_dead_end(hosts):
    """An interface that comes first, and by which nothing can be reached."""
    for host in (0, 1):
        hosts.ip(host, "addr flush dev eth0")
        hosts.ip(host, "link add docker0 index 2000 up type veth peer vacant index 2001")
        hosts.ip(host, "addr add 198.51.100.1/24 dev docker0")
    hosts.ip(0, f"link add ib0 index 3000 type veth peer ib0 index 3000 netns {hosts.names[1]}")
    for host in (0, 1):
        hosts.ip(host, f"addr add 192.0.2.{host + 1}/24 dev ib0")
        hosts.ip(host, "link set ib0 up")


@pytest.mark.parametrize("own", ["127.0.1.1 host0", ""])
def test_a_name_that_means_loopback_or_nothing_does_no_harm(hosts, own):
    add_a_dead_end(hosts)
    tables = [own, "192.0.2.1 host0"]
    prefixes = [hosts.enter(rank // 2, table=tables[rank // 2]) for rank in range(4)]
    succeed(4, total, env={"MASTER_ADDR": "host0"}, prefix=lambda rank: prefixes[rank])


def test_rank_0_alone_may_call_its_host_localhost(hosts):
    names = ["localhost", "192.0.2.1"]
    succeed(2, total, prefix=lambda rank: [*hosts.enter(rank), "env", f"MASTER_ADDR={names[rank]}"])


def on_a_clone(hosts, host):
    """Without /proc, a host is known by nothing but its name."""
    hide = ["sh", "-c", 'mount -t tmpfs none /proc && exec "$@"', "sh"]
    return [*hosts.enter(host, "clone"), *hide]


def test_ranks_on_clones_of_one_machine_find_out_who_shares_a_host(hosts):
    def body():
        with plait.init(timeout=120) as world:
            assert world.all_to_all(np.full(4, world.rank)).tolist() == [0, 1, 2, 3]

    env = {"MASTER_ADDR": "192.0.2.1", "PLAIT_LOG": "debug"}
    log = succeed(4, body, env=env, prefix=lambda rank: on_a_clone(hosts, rank % 2))[1].err
    assert "shm link to rank 3" in log
    assert "tcp link to rank 2" in log


def test_a_worker_on_a_clone_of_its_clients_machine_is_reached(hosts, stack):
    def body():
        with plait.connect({"worker": ["192.0.2.2:5000"]}):
            assert plait.ops.ones((100_000,)).numpy().sum() == 100_000

    # Without /proc, the loader does not know where a program lies.
    env = {"PLAIT_TOKEN": "secret", "LD_LIBRARY_PATH": str(Path(plait.__file__).parent / "lib")}
    worker = [sys.executable, "-m", "plait", "worker", "--listen", "192.0.2.2:5000"]
    started(stack, *on_a_clone(hosts, 1), *worker, env=env)
    outcome = run(*on_a_clone(hosts, 0), sys.executable, "-c", script_for(body), env=env)
    assert outcome.code == 0, outcome.err


def test_a_rank_that_is_given_the_port_that_it_dials_goes_on_waiting(hosts):
    def body():
        Path("/proc/sys/net/ipv4/ip_local_port_range").write_text("40001 40001")
        with pytest.raises(plait.DeadlineError, match=r"rank 0 of 2 did not join.*refused"):
            plait.init(timeout=0.5)

    env = {"RANK": "1", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "1", "MASTER_PORT": "40000"}
    succeed(1, body, env=env, prefix=hosts.enter)


def test_pytorch_finds_the_way_from_its_store_alone(hosts):
    def body():
        import torch
        import torch.distributed as dist

        rank = int(os.environ["RANK"])
        dist.init_process_group("plait", "tcp://192.0.2.1:5000", rank=rank, world_size=2)
        dist.all_reduce(x := torch.ones(1))
        assert x.item() == 2

    add_a_dead_end(hosts)
    succeed(2, body, env={"MASTER_ADDR": ""}, prefix=hosts.enter)


def test_ipv6_alone(hosts):
    for host in (0, 1):
        hosts.ip(host, "addr flush dev eth0")
        hosts.ip(host, f"addr add 2001:db8::{host + 1}/64 dev eth0 nodad")
    succeed(4, total, env={"MASTER_ADDR": "2001:db8::1"}, prefix=lambda rank: hosts.enter(rank % 2))


def test_an_interface_can_be_chosen(hosts):
    hosts.ip(0, f"link add ib0 type veth peer ib0 netns {hosts.names[1]}")
    for host in (0, 1):
        hosts.ip(host, f"addr add 203.0.113.{host + 1}/24 dev ib0")
        hosts.ip(host, "link set ib0 up")
    for choice in ({"PLAIT_IFNAME": "ib"}, {"PLAIT_IFNAME": "^eth"}, {"GLOO_SOCKET_IFNAME": "ib0"}):
        outcomes = succeed(2, total, env={"MASTER_ADDR": "192.0.2.1", **choice}, prefix=hosts.enter)
        assert outcomes[1].out.startswith("027100CB:")  # 203.0.113.2
    [outcome] = launch(1, total, env={"GLOO_SOCKET_IFNAME": "wlan0"}, prefix=hosts.enter)
    assert re.search(r'GLOO_SOCKET_IFNAME is "wlan0".* eth0 \(192.0.2.1\), ib0', outcome.err)


@pytest.mark.parametrize("transport", ["auto", "ucx"])
def test_nothing_listens_outside_plait_ports(hosts, stack, transport):
    def ports():
        rows = run(*hosts.enter(0), "ss", "-Hltn").out.splitlines()
        return {int(row.split()[3].rpartition(":")[2]) for row in rows}

    env = {"PLAIT_PORTS": "6000-6019", "PLAIT_TRANSPORT": transport}
    job = {"WORLD_SIZE": "2", "MASTER_ADDR": "192.0.2.1", "MASTER_PORT": "29500", **env}
    code = "import plait, signal; world = plait.init(); print(flush=True); signal.pause()"
    first = started(stack, *hosts.enter(0), sys.executable, "-c", code, env={"RANK": "0", **job})
    seen = wait_until(ports)  # The store, which closes once all have come.
    started(stack, *hosts.enter(1), sys.executable, "-c", code, env={"RANK": "1", **job})
    workers = [started(stack, *hosts.enter(0), PLAIT, "worker", env=env) for _ in range(3)]
    assert all(process.stdout.readline() for process in (first, *workers))
    assert len(seen := seen | ports()) >= 4  # The rank's, and one for each worker.
    assert seen <= set(range(6000, 6020))


@pytest.mark.parametrize("how", ["unreachable", "blackhole"])
def test_a_pair_that_cannot_connect_is_named_with_its_address(make_hosts, how):
    three = make_hosts(3)
    for host, other in ((1, "192.0.2.3"), (2, "192.0.2.2")):
        if how == "unreachable":
            three.ip(host, f"route add unreachable {other}")
        else:
            three.ip(host, f"neigh add {other} lladdr 02:00:00:00:00:99 dev eth0")
    env = {"MASTER_ADDR": "192.0.2.1", "PLAIT_PORTS": "5000-5001", "PLAIT_PEER_TIMEOUT": "2"}
    pairs = r"rank 1 \(host host1.*rank 2.*2.2:5000|rank 2 \(host host2.*rank 1.*2.3:5000"
    for outcome in launch(3, total, env=env, prefix=three.enter):
        assert re.search(f"plait.PeerError.*({pairs})", outcome.err), outcome.err


def test_no_connection_goes_idle(hosts):
    def body():
        with plait.init() as world:
            world.barrier()

            def idle():
                rows = run("ss", "-Htno", "state", "established").out.splitlines()
                return len(rows) >= 3 and all(
                    re.search(r"keepalive,(\d+ms|[1-5]\b)", r) for r in rows
                )

            wait_until(idle)
            world.barrier()

    succeed(2, body, env={"MASTER_ADDR": "192.0.2.1"}, prefix=hosts.enter)


@pytest.mark.parametrize("call", ["all_gather", "send", "send alone"])
def test_a_link_that_passes_only_small_packets_is_named_on_every_rank(make_hosts, call):
    def body(call):
        with plait.init() as world:
            x = np.ones(2000)
            with pytest.raises(plait.PeerError, match=r"(?s)no working link.*MTU") as caught:  # noqa: PT012
                if call == "all_gather":
                    world.all_gather(x)
                elif world.rank > 0:
                    world.send(x, 2) if world.rank == 1 else world.recv(x, 1)
                if call == "send alone" and world.rank == 1:
                    world.recv(x, 0)  # So all that the others hear comes with rank 2's shrink.
                world.barrier()
            assert caught.value.ranks == [1, 2]
            assert world.shrink().all_reduce(np.array(1)) == 3

    # The switch drops what is longer than 1,500 bytes, and only one route makes that.
    three = make_hosts(3)
    for host in (1, 2):
        three.ip(host, "link set eth0 mtu 9000")
        three.ip(host, "route add 192.0.2.1 dev eth0 mtu 1500")
        three.ip(host, "link set eth0 gso_max_segs 1")
    env = {"MASTER_ADDR": "192.0.2.1", "PLAIT_PEER_TIMEOUT": "3"}
    succeed(3, body, call, env=env, prefix=three.enter)


# Ranks 1 and 4 are no neighbours, and need no link until then.
def test_a_pair_that_is_first_found_to_be_blocked_in_a_call_is_named(make_hosts):
    def body():
        with plait.init() as world:
            with pytest.raises(plait.PeerError, match=r"no link to tcp:192.0.2.[23]:500\d") as e:
                world.all_to_all(np.ones((6, 100_000)))
            assert e.value.ranks == [1, 4]

    three, layout = make_hosts(3), [0, 1, 0, 0, 2, 0]
    for host, other in ((1, "192.0.2.3"), (2, "192.0.2.2")):
        three.ip(host, f"route add unreachable {other}")
    env = {
        "MASTER_ADDR": "192.0.2.1",
        "PLAIT_PORTS": "5000-5009",
        "PLAIT_PEER_TIMEOUT": "3",
        "PLAIT_TRANSPORT": "tcp",
    }
    prefixes = [three.enter(host) for host in layout]
    succeed(6, body, env=env, prefix=prefixes.__getitem__)


@pytest.mark.parametrize("tls", [False, True])
def test_one_published_port_is_enough_for_a_worker(make_hosts, stack, authority, tls):
    def body():
        with plait.connect({"worker": ["192.0.2.1:7000", "192.0.2.2:7000"]}):
            x = on(W1, np.arange(1_000_000))
            assert (x.to(W0) + 1).to(W1).numpy()[-1] == 1_000_000
            assert plait.ops.all_reduce([x.to(W0), x])[0].numpy()[-1] == 1_999_998

    # Like two containers, both believe that they are at one address, where each finds itself.
    three = make_hosts(3)
    env = {"PLAIT_TOKEN": "secret", **(authority("ca").settings("own") if tls else {})}
    for task in (0, 1):
        three.ip(task, "link add inner up type veth peer vacant")
        three.ip(task, "addr add 198.51.100.1/24 dev inner")
        worker = [
            PLAIT,
            "worker",
            "--job",
            "worker",
            "--task",
            task,
            "--listen",
            "198.51.100.1:2222",
        ]
        forward = [sys.executable, "-u", "-c", script_for(publish, 7000, "198.51.100.1", 2222)]
        for command in (worker, forward):
            assert started(stack, *three.enter(task), *command, env=env).stdout.readline()
    outcome = run(*three.enter(2), sys.executable, "-c", script_for(body), env=env)
    assert outcome.code == 0, outcome.err


def test_a_link_that_a_proxy_confirms_and_does_not_pass_on_is_named(fleet, stack, monkeypatch):
    monkeypatch.setenv("PLAIT_PEER_TIMEOUT", "2")
    monkeypatch.setenv("PLAIT_TRANSPORT", "tcp")
    fleet.start(0)
    inner, outer = (int(address.split(":")[1]) for address in fleet.addresses)
    forward = script_for(publish, outer, "127.0.0.1", inner, 100_000)
    assert started(stack, sys.executable, "-u", "-c", forward).stdout.readline()
    with plait.connect({"worker": [fleet.addresses[1]]}):
        with pytest.raises(plait.PeerError, match=rf"{W0}.*nothing came on it for 2 s"):
            on(W0, np.ones(1_000_000)).wait()
        assert float(on(W0, 1) + 1) == 2


def publish(port, host, inner_port, most_bytes=math.inf):
    """Each direction of a connection swallows what comes after `most_bytes`."""

    def pump(source, sink):
        with contextlib.suppress(OSError):
            passed = 0
            while data := source.recv(1 << 16):
                if (passed := passed + len(data)) <= most_bytes:
                    sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)

    listener = socket.create_server(("" if host != "127.0.0.1" else host, port))
    print("ready")
    while True:
        ends = listener.accept()[0], socket.create_connection((host, inner_port))
        for pair in (ends, ends[::-1]):
            threading.Thread(target=pump, args=pair).start()


def test_a_store_that_cannot_be_reached_is_named(hosts):
    def body():
        with pytest.raises(plait.DeadlineError, match=r"rank 1 cannot .*192.0.2.1:5001: .*refused"):
            plait.init(timeout=0.5)

    env = {"MASTER_ADDR": "192.0.2.1", "MASTER_PORT": "5000"}
    succeed(2, body, env=env, prefix=lambda n: hosts.enter(1) if n else ["true"], wait_for=[1])


@pytest.mark.parametrize("spare", [1, 4, 7])
def test_too_few_descriptors_is_an_error_that_says_so(hosts, spare):
    def body(spare):
        if os.environ["RANK"] == "1":
            most = len(os.listdir("/proc/self/fd")) - 1 + spare
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        with pytest.raises(plait.Error, match=r"Too many open files .*ulimit -n"):
            plait.init(timeout=120)

    env = {"MASTER_ADDR": "192.0.2.1"}
    succeed(2, body, spare, env=env, prefix=hosts.enter, wait_for=[1])
