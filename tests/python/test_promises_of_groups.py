"""What the manual promises of collectives, failures and clusters, where no other test holds it."""

import os
import re
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
import pytest

import plait
from jobs import PLAIT, listening_addresses, logged, run, succeed, wait_until
from test_stalls import stopped
from test_strangers import hello
from test_tls import Tap
from test_traces import CAPACITY


def test_a_signal_handler_runs_after_a_blocking_call_even_for_ctrl_c():
    def body():
        with plait.init() as world:
            x, seen = np.ones(100_000), []
            pids = world.all_gather(np.array([os.getpid()]))
            for number in (signal.SIGUSR1, signal.SIGINT):
                signal.signal(number, lambda *_: seen.append(x.min()))
            if world.rank == 1:
                logged(0, r"has waited .* in all_reduce")
                for number in (signal.SIGUSR1, signal.SIGINT):
                    os.kill(int(pids[0]), number)
            world.all_reduce(x)
            world.barrier()
            assert seen == ([2, 2] if world.rank == 0 else [])

    succeed(2, body, env={"PLAIT_STALL_WARNING": "0.2"})


def test_a_forked_child_reads_zeros_once_the_parent_has_freed_an_array():
    def body():
        x = plait.empty(1 << 20, "int8")
        x[:] = 7
        freed, tell = os.pipe()
        if (child := os.fork()) == 0:
            os.close(tell)
            os.read(freed, 1)
            os._exit(int(x.any()))
        del x
        os.close(tell)
        assert os.waitpid(child, 0)[1] == 0

    succeed(1, body)


def test_the_latest_16384_failed_keys_are_remembered():
    def body():
        first, second = plait.init_devices(2)

        def lengths(key, *counts):
            return [
                member.all_reduce(np.ones(count), key=str(key), wait=False)
                for member, count in zip((first, second), counts, strict=True)
            ]

        def fail(futures):
            for future in futures:
                with pytest.raises(plait.MismatchError):
                    future.wait()

        for key in range(16_384):
            fail(lengths(key, 1, 2))
        fail(lengths(0, 1, 1))
        fail(lengths(16_384, 1, 2))
        assert [future.wait()[0] for future in lengths(0, 1, 1)] == [2, 2]

    succeed(1, body)


def test_an_exception_that_is_caught_before_the_group_closes_shows_only_as_leaving():
    def body():
        with plait.init() as world:
            if world.rank == 1:
                with pytest.raises(KeyError):
                    raise KeyError("private")
                return
            with pytest.raises(plait.PeerError, match=r"rank 1 .* left the group") as error:
                world.barrier()
            assert "private" not in str(error.value)

    succeed(2, body)


def test_a_subgroup_goes_on_after_its_parent_has_shrunk():
    def body():
        with plait.init() as world, world.split(0) as subgroup:
            smaller = world.shrink()
            smaller.barrier()
            assert subgroup.all_reduce(np.array(1)) == 2

    succeed(2, body)


def test_a_large_group_on_one_host_doubles_up_to_16_kib_and_then_takes_the_ring():
    def body():
        members = plait.init_devices(9)
        for size in (16_384, 16_385):
            for future in [m.all_reduce(np.ones(size, "int8"), wait=False) for m in members]:
                future.wait()

    [outcome] = succeed(1, body, env={"PLAIT_LOG": "debug"})
    chosen = re.findall(r"\b(recursive_doubling|ring|direct|one_shot|hierarchical)\b", outcome.err)
    assert list(dict.fromkeys(chosen)) == ["recursive_doubling", "ring"]


def threads_named(name):
    count = 0
    for task in Path("/proc/self/task").iterdir():
        with suppress(OSError):  # It has just ended.
            count += (task / "comm").read_text() == f"plait-{name}\n"
    return count


def peak_memory():
    return int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1]) << 10


def each(members, call):
    with ThreadPoolExecutor(len(members)) as pool:
        return list(pool.map(call, members))


def planned(members, call, size, dtype="int8", **options):
    """The algorithm that the log shows for a call with so many bytes."""
    log = Path(f"{os.environ['RANK']}.err")
    before = log.stat().st_size
    arrays = [np.ones(size // np.dtype(dtype).itemsize, dtype) for _ in members]
    calls = [
        getattr(m, call)(x, wait=False, **options) for m, x in zip(members, arrays, strict=True)
    ]
    for future in calls:
        future.wait()
    return re.search(rf"{call} of .*: (\w+)", log.read_text()[before:])[1]


def test_the_default_algorithm_on_one_host():
    def body():
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        assert planned(plait.init_devices(2), "all_reduce", 1 << 20) == "one_shot"
        small = plait.init_devices(8)
        assert planned(small, "all_reduce", 96 << 10) == "one_shot"
        assert planned(small, "all_reduce", (96 << 10) + 1) == "direct"
        large = plait.init_devices(9)
        for call, other in [
            ("broadcast", "tree"),
            ("reduce", "tree"),
            ("all_gather", "ring"),
            ("reduce_scatter", "ring"),
            ("all_to_all", "direct"),
        ]:
            assert [planned(it, call, 72 << 10) for it in (small, large)] == ["direct", other]

    succeed(1, body, env={"PLAIT_LOG": "debug"})


def check_algorithms_between_hosts(group_of):
    def check(members, *cases):
        for call, size, expected, *dtype in cases if members else ():
            assert planned(members, call, size, *dtype) == expected, (members, call, size)

    limit = 32 << 10
    check(
        group_of(hosts=4, each=1),
        ("all_reduce", limit, "one_shot"),
        ("all_reduce", limit + 1, "direct"),
        ("broadcast", limit, "direct"),
        ("broadcast", limit + 1, "tree"),
    )
    check(
        group_of(hosts=5, each=1),
        ("all_reduce", limit, "recursive_doubling"),
        ("all_reduce", limit + 1, "hierarchical"),
        ("all_reduce", limit + 2, "direct", "float16"),
        ("all_reduce", (5 << 16) - 1, "hierarchical"),
        ("all_reduce", 5 << 16, "ring"),
    )
    check(
        group_of(hosts=2, each=2),
        ("all_reduce", limit, "recursive_doubling"),
        *(
            (call, 1 << 20, "hierarchical")
            for call in ("all_reduce", "all_gather", "reduce_scatter")
        ),
    )


def check_what_is_rounded_between_four_hosts(members):
    def reduced(values, op, **options):
        def call(member):
            x = np.full(40_000, values[member.rank], "float16")
            return set(member.all_reduce(x, op, **options).tolist())

        return each(members, call)[0]

    # The first host's sum is odd, and float16 has no odd numbers above 2,048.
    for op, algorithm, threshold, exact in [
        ("sum", "hierarchical", 8192, -31),
        ("sum", "ring", 4096, -31),
        ("mean", "hierarchical", 32_768, -31 / 8),
    ]:
        for large in (threshold, threshold - 32):
            results = reduced([large, 1, 0, 0, 0, 0, -large - 32, 0], op, algorithm=algorithm)
            assert (results == {exact}) == (large == threshold), (op, algorithm, large, results)
    assert reduced([2**-14, 2**-14, 1, 1, 1, 1, 2**14, 2**14], "prod") == {1}


def check_what_travels_uncompressed(members):
    for odd in (np.inf, 2.0**127):
        x = np.full(1 << 20, 1 / 3 if members[0].rank == 0 else 0, "float32")
        x[0] *= 3 * odd if members[0].rank == 0 else 1
        exact = members[0].all_reduce(x, compress="bfloat16") == np.float32(1 / 3)
        assert exact[1]
        assert exact.sum() < 65_536


def test_algorithms_rounding_and_compression_between_hosts(make_hosts):
    def body():
        def group_of(hosts, each, split=each):
            def color(member):
                return 0 if member.rank < 2 * hosts and member.rank % 2 < each else None

            return list(filter(None, split(world, lambda member: member.split(color(member)))))

        world = plait.init_devices(2)
        check_algorithms_between_hosts(group_of)
        if members := group_of(hosts=4, each=2):
            check_what_is_rounded_between_four_hosts(members)
        if members := group_of(hosts=2, each=1):
            check_what_travels_uncompressed(members)
        each(world, plait.Group.barrier)

    env = {"MASTER_ADDR": "192.0.2.1", "PLAIT_LOG": "debug"}
    succeed(5, body, env=env, prefix=make_hosts(5).enter)


def test_the_threads_of_a_rank():
    def body():
        with plait.init() as world:
            wait_until(lambda: threads_named("callback") == 2)
            x = np.ones(1 << 20)
            world.all_reduce(np.ones(1 << 15))
            assert threads_named("copy") == 0
            background = world.all_reduce(x, wait=False)
            wait_until(lambda: (x == 2).all())  # Asking the future would be a short wait.
            assert threads_named("copy") == 0
            background.wait()
            world.all_reduce(x)
            wait_until(lambda: threads_named("copy") == 2)

    succeed(2, body, env={"PLAIT_THREADS": "3"})


def test_over_ucx_a_send_waits_to_be_acknowledged_and_a_link_buffers_4_mib():
    def body():
        with plait.init() as world:
            wait_until(lambda: threads_named("ucx") == 1)
            x, pid = np.ones(1 << 13), int(world.broadcast(np.array(os.getpid()), 1))
            world.barrier()
            if world.rank == 1:
                os.kill(pid, signal.SIGSTOP)
                for _ in range(800):
                    world.recv(x, 0)
                return
            wait_until(lambda: stopped(pid))
            before = peak_memory()
            sends = [world.send(x, 1, wait=False) for _ in range(800)]
            with pytest.raises(plait.WaitTimeoutError):
                sends[0].wait(0.2)
            assert peak_memory() - before < 8 << 20  # With the 800 calls themselves.
            os.kill(pid, signal.SIGCONT)
            sends[-1].wait()

    succeed(2, body, env={"PLAIT_TRANSPORT": "ucx"}, wait_for=[0])


def port_of_the_store(variables):
    os.environ.update(variables, WORLD_SIZE="2")
    with pytest.raises(plait.DeadlineError) as caught:
        plait.init(timeout=0.02)
    for name in variables:
        del os.environ[name]
    return int(re.search(r"pod-0:(\d+)", str(caught.value))[1])


def test_where_the_store_is(hosts):
    def body():
        os.environ.update(WORLD_SIZE="2", MASTER_ADDR="localhost")
        with ThreadPoolExecutor(2) as pool:
            first = pool.submit(plait.init)
            [address] = wait_until(listening_addresses)
            code = "import plait; plait.init().barrier()"
            second = pool.submit(run, sys.executable, "-c", code, env={"RANK": "1"})
            with first.result() as world:
                world.barrier()
                assert int(address.split(":")[0], 16) == 0
                assert (second.result().code, listening_addresses()) == (0, [])

        for name in ("RANK", "MASTER_ADDR", "MASTER_PORT"):
            del os.environ[name]
        assert port_of_the_store({"JOB_COMPLETION_INDEX": "1", "HOSTNAME": "pod-1"}) == 29501
        step = {
            "SLURM_PROCID": "1",
            "SLURM_STEP_NUM_TASKS": "2",
            "SLURM_STEP_NODELIST": "pod-[0-1]",
        }
        for job in ("0", "89", "987654321"):
            ids = {"SLURM_JOB_ID": job, "SLURM_STEP_ID": "11"}
            assert 20_000 <= port_of_the_store(step | ids) <= 29_000

    table = "192.0.2.1 pod-0\n192.0.2.2 pod-1"
    succeed(1, body, prefix=lambda rank: hosts.enter(1, "pod-1", table))


def test_ucx_takes_its_own_settings():
    env = {"PLAIT_TRANSPORT": "ucx", "UCX_TLS": "tcp", "UCX_NET_DEVICES": "absent0"}
    outcome = run(PLAIT, "bench", "barrier", "--seconds", "1ms", env=env)
    assert (outcome.code, "UCX_NET_DEVICES" in outcome.err) == (1, True), outcome.err


def test_the_handshake_does_not_send_the_token_and_an_address_stays_the_same():
    def body():
        os.environ["PLAIT_JOIN"] = f"127.0.0.1:{os.environ['MASTER_PORT']}"
        with plait.init() as world, ExitStack() as stack, ThreadPoolExecutor(1) as pool:
            address = world.address
            tap = Tap(stack, address.removeprefix("tcp:"))
            joining = pool.submit(plait.join, f"unix:absent, {tap.address}")
            while (world := world.grow()).size == 1:
                pass
            assert (joining.result().rank, world.address) == (1, address)
            assert b"plait" in tap.seen
            assert os.environ["PLAIT_TOKEN"].encode() not in tap.seen

    succeed(1, body, env={"PLAIT_TOKEN": "a-long-secret"})


@pytest.mark.usefixtures("hosts")  # Changing the user needs the same privileges.
def test_a_unix_socket_answers_only_its_own_user():
    def body():
        def answers(user):
            if (child := os.fork()) == 0:
                os.setuid(user)
                with socket.socket(socket.AF_UNIX) as caller, suppress(ConnectionError):
                    caller.connect(address.replace("unix:", "\0"))
                    caller.sendall(hello(purpose=4))
                    os._exit(len(caller.recv(1)))
                os._exit(0)
            return os.waitpid(child, 0)[1] != 0

        _members = plait.init_devices(2)
        address = logged(0, r"plait status (\S+)\n")[1]
        assert [answers(user) for user in (os.getuid(), 65534)] == [True, False]

    succeed(1, body, env={"PLAIT_LOG": "info"})


def test_which_certificates_and_keys_serve(authority, tmp_path, monkeypatch):
    def openssl(words):
        assert run("openssl", *words.split(), cwd=tmp_path).code == 0

    def sign(name, issuer, extension):
        (tmp_path / "extension").write_text(extension)
        openssl(
            f"x509 -req -in {name}.csr -CA {issuer}.pem -CAkey {issuer}.key -out {name}.pem "
            "-extfile extension"
        )

    authority("ca").settings("middle")
    for name, value in authority("ca").settings("own").items():
        monkeypatch.setenv(name, value)
    for only in ("serverAuth", "clientAuth"):  # The same files, which each start-up reads anew.
        plait.init().close()
        good = (tmp_path / "own.pem").read_text()
        sign("own", "ca", f"extendedKeyUsage={only}")
        with pytest.raises(plait.ArgumentError, match="CN=own"):
            plait.init()
        (tmp_path / "own.pem").write_text(good)

    sign("middle", "ca", "basicConstraints=CA:true")
    sign("own", "middle", "extendedKeyUsage=serverAuth,clientAuth")
    with (tmp_path / "own.pem").open("a") as file:
        file.write((tmp_path / "middle.pem").read_text())
    outcome = run(PLAIT, "bench", "barrier", "--seconds", "1ms", env={"PLAIT_TRANSPORT": "tcp"})
    assert outcome.code == 0, outcome.err

    openssl("pkey -in own.key -aes128 -passout pass:phrase -out locked.key")
    monkeypatch.setenv("PLAIT_TLS_KEY", str(tmp_path / "locked.key"))
    with pytest.raises(plait.ArgumentError, match="passphrase"):
        plait.init()


def test_each_run_adds_traces_and_one_that_has_wrapped_leaves_out_keyed_calls(tmp_path):
    def body(wrapped):
        first, second = plait.init_devices(2)
        alone = each([first, second], lambda member: member.split(member.rank))[0]
        for _ in range(CAPACITY * wrapped):
            alone.barrier()
        first.barrier(key="missed", wait=False)
        each([first, second], plait.Group.barrier)

    for wrapped in (False, True):
        succeed(1, body, wrapped, env={"PLAIT_TRACE": str(tmp_path)})
        assert len(list(tmp_path.glob("*.trace"))) == 2 + 2 * wrapped
        said = run(PLAIT, "trace", "merge", tmp_path, "-o", os.devnull).out
        assert ('never made barrier "missed"' in said) != wrapped, said


def test_split_orders_its_ranks_and_a_timeout_aborts_only_its_own_queue():
    members = plait.init_devices(3)
    groups = each(members, lambda member: member.split(0, order=-member.rank))
    assert [group.rank for group in groups] == [2, 1, 0]
    hanging = [members[0].barrier(key="hangs", wait=False), members[0].barrier(wait=False)]
    with pytest.raises(plait.DeadlineError):
        members[0].barrier(key="own", timeout=0.01)
    with pytest.raises(plait.DeadlineError, match="rank 0 reached its timeout"):
        members[1].barrier(key="own")
    assert not any(call.done() for call in hanging)
    for group in groups + members:
        group.close()
