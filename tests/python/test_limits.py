"""What groups cost, and ranks that run out of something."""

import contextlib
import os
import re
import resource
import sys
from pathlib import Path

import numpy as np
import pytest

import plait
from jobs import PLAIT, run, succeed, wait_until


def use_up_descriptors(but):
    resource.setrlimit(resource.RLIMIT_NOFILE, (200, 200))
    held = []
    with contextlib.suppress(OSError):
        while True:
            held.append(os.open(os.devnull, os.O_RDONLY))
    for descriptor in held[:but]:
        os.close(descriptor)


def use_up_address_space(but=24 << 20):
    size = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (size + but,) * 2)


# Among ten, ranks 2 and 5 have no link until this call.
@pytest.mark.parametrize(
    ("transport", "culprit", "spare"),
    [
        *(("shm", culprit, spare) for culprit in (2, 5) for spare in (0, 3, None)),
        *(("tcp", culprit, 0) for culprit in (2, 5)),
    ],
)
def test_the_rank_that_has_no_room_for_a_link_is_named_with_what_it_lacks(
    transport, culprit, spare
):
    def body(culprit, spare):
        world = plait.init()
        x = np.ones((10, 10_000))
        world.barrier()
        if world.rank == culprit:
            use_up_address_space() if spare is None else use_up_descriptors(but=spare)
        world.barrier()
        words = "cannot map" if spare is None else "Too many open files"
        with pytest.raises(plait.OpError, match=words) as caught:
            world.all_to_all(x)
        assert caught.value.ranks == [culprit]

    succeed(10, body, culprit, spare, env={"PLAIT_TRANSPORT": transport})


@pytest.mark.parametrize("count", [16_000, 2])
def test_the_rank_that_has_no_memory_for_early_messages_is_named(link, count):
    def body(count):
        world = plait.init()
        x = np.ones(count, "float32")
        groups = [world.split(0) for _ in range(3)]
        if world.rank == 1:
            use_up_address_space()
        world.barrier()

        def flood():
            for group in groups if world.rank == 0 else ():
                for _ in range((60 << 20) // (256 + x.nbytes)):
                    group.send(x, 1)
            world.barrier()

        with pytest.raises(plait.OpError, match="no memory for the messages") as caught:
            flood()
        assert caught.value.ranks == [1]

    # With one arena the allocator has no address space in stock.
    succeed(2, body, count, env={**link, "MALLOC_ARENA_MAX": "1"})


def test_the_rank_that_has_no_memory_for_a_calls_buffers_is_named():
    def body():
        world = plait.init()
        x = np.ones(3_000_000, "float32")
        world.all_reduce(x[:4])
        if world.rank == 1:
            use_up_address_space(but=0)
        with pytest.raises(plait.OpError, match="no memory for") as caught:
            world.all_reduce(x)
        assert caught.value.ranks == [1]

    succeed(3, body, env={"PLAIT_TRANSPORT": "tcp", "MALLOC_ARENA_MAX": "1"})


@pytest.mark.parametrize("culprit", [0, 1])
def test_the_worker_that_has_no_descriptor_for_a_link_is_named(culprit):
    with plait.local_cluster(worker=2) as cluster:
        with plait.device(cluster.devices[culprit]):
            x = plait.ops.ones((300_000,))
        cluster.sync()
        task = f"/job:worker/task:{culprit}"
        pid = cluster.stats()[task]["pid"]
        limits = resource.prlimit(pid, resource.RLIMIT_NOFILE)
        resource.prlimit(pid, resource.RLIMIT_NOFILE, (3, limits[1]))
        with pytest.raises(plait.OpError, match=r"no room for its link.*open files") as caught:
            x.to(cluster.devices[1 - culprit]).wait()
        assert caught.value.task == task
        resource.prlimit(pid, resource.RLIMIT_NOFILE, limits)
        assert float(plait.ops.sum(x.to(cluster.devices[1 - culprit]))) == 300_000


def test_a_client_that_has_no_descriptor_for_a_link_blames_no_worker():
    def body():
        with plait.local_cluster(worker=1):
            use_up_descriptors(but=0)
            with pytest.raises(plait.OpError, match=r"this client has no room.*open files"):
                plait.tensor(np.ones(300_000)).wait()

    succeed(1, body)


@pytest.mark.parametrize("lacking", ["descriptors", "threads"])
def test_a_client_works_or_names_what_it_lacks_however_little_that_is(lacking):
    def body(lacking):
        for room in range(64):
            if (child := os.fork()) == 0:
                if lacking == "threads":
                    use_up_address_space(but=(room << 30) + (900 << 20))
                else:
                    use_up_descriptors(but=room + 1)
                try:
                    with plait.local_cluster(worker=1):
                        assert int(plait.tensor(1) + 1) == 2
                except plait.OpError as error:
                    sys.exit(7 if re.search("the thread|open files", str(error)) else str(error))
                sys.exit(0)
            code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
            if code != 7:
                assert (code, room > 3) == (0, True)
                return
        raise AssertionError("it never had enough")

    succeed(1, body, lacking, prefix=lambda rank: ["prlimit", f"--stack={1 << 30}"])


def test_a_closed_cluster_keeps_no_descriptor_though_a_handle_is_kept():
    def body():
        kept, counts = [], []
        for start in [plait.local_cluster, plait.in_process] * 3:
            with start(worker=1):
                kept.append(plait.tensor(np.ones(100_000)))
                kept[-1].wait()
            counts.append(len(os.listdir("/proc/self/fd")))
        wait_until(lambda: len(os.listdir("/proc/self/fd")) <= counts[1])

    succeed(1, body)


def test_a_rank_that_comes_after_another_has_run_out_learns_of_that():
    def body():
        rank = int(os.environ["RANK"])
        if rank == 1:
            use_up_address_space(but=8 << 20)
        if rank == 2:
            wait_until(Path("failed").exists)
        with pytest.raises(plait.OpError, match="cannot start the thread") as caught:
            plait.init()
        assert caught.value.ranks == [1]
        Path("failed").touch()

    succeed(3, body, prefix=lambda rank: ["prlimit", f"--stack={16 << 20}"])


def node_threads():
    names = []
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):  # It has just ended.
            names.append((task / "comm").read_text())
    return names.count("plait-node\n")


def test_jobs_clients_and_workers_share_one_node_and_a_forked_child_has_its_own(link):
    def body():
        def add():
            with plait.device("/task:1"):
                return float(plait.tensor(np.ones(300_000)).to("/task:0").sum())

        with plait.init() as first, plait.init() as second, plait.in_process(worker=2):
            with second.shrink() as third:
                assert third.all_reduce(np.ones(1)) == 2
                assert add() == 300_000
                assert node_threads() == 1
            if os.fork() == 0:
                with plait.in_process(worker=2):
                    os._exit(add() != 300_000 or node_threads() != 1)
            assert os.wait()[1] == 0
            assert first.all_reduce(np.ones(1)) == 2
        wait_until(lambda: node_threads() == 0)

    succeed(2, body, env=link)


@pytest.mark.parametrize("threads", [0, 1])
def test_a_rank_that_cannot_start_a_thread_is_named(threads):
    def body(threads):
        if os.environ["RANK"] == "1":
            use_up_address_space(but=(8 + 16 * threads) << 20)
        with pytest.raises(plait.Error, match="cannot start the thread"):
            plait.init()

    succeed(2, body, threads, prefix=lambda rank: ["prlimit", f"--stack={16 << 20}"])


def test_128_ranks_run_on_one_host_without_privileges_and_with_the_usual_limit():
    command = ["prlimit", "--nofile=1024:", PLAIT, "bench", "all_to_all", "-n", 128]
    if os.geteuid() == 0:
        command = ["setpriv", "--bounding-set=-all", "--inh-caps=-all", *command]
    outcome = run(*command, "--sizes", "64K", "--seconds", "0.01")
    assert outcome.code == 0, outcome.err


@pytest.mark.parametrize("backend", ["plait", "gloo"])
def test_a_thousand_process_groups_add_no_descriptor_no_thread_and_little_memory(link, backend):
    def body(backend):
        import torch
        import torch.distributed as dist

        def use():
            pages = int(Path("/proc/self/statm").read_text().split()[1])
            folders = [len(os.listdir(f"/proc/self/{name}")) for name in ("fd", "task")]
            return np.array([*folders, pages * resource.getpagesize()])

        def add_group():
            dist.all_reduce(x := torch.ones(1), group=dist.new_group())
            assert x.item() == 4

        dist.init_process_group(backend)
        add_group()
        before = use()
        for _ in range(1000):
            add_group()
        assert (use() - before <= [0, 0, 1000 << 16]).all(), use() - before

    succeed(4, body, backend, env={**link, "PLAIT_AS_GLOO": str(int(backend == "gloo"))})


def test_making_a_group_does_not_wait_for_a_rank_that_has_died():
    def body():
        import torch.distributed as dist

        dist.init_process_group("plait")
        if dist.get_rank() == 2:
            Path("dying").touch()
            os._exit(0)
        wait_until(Path("dying").exists)
        with pytest.raises(plait.PeerError, match=r"making group .*rank 2 .* died"):
            dist.new_group()
        dist.barrier(dist.new_group([0, 1]))

    succeed(3, body)


def test_ranks_that_list_different_members_for_a_new_group_are_told_so():
    def body():
        import datetime

        import torch.distributed as dist

        dist.init_process_group("plait")
        rank = dist.get_rank()
        if rank == 2:
            wait_until(Path("told").exists)
            return
        if rank == 1:
            with pytest.raises(plait.PeerError):
                dist.new_group([0, 1, 2])
            return
        with pytest.raises(plait.DeadlineError, match="another group of that name"):
            dist.new_group([0, 1], timeout=datetime.timedelta(seconds=3))
        Path("told").touch()

    succeed(3, body)
