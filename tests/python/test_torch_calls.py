"""Every call of torch.distributed. A job starts slowly, so each runs many checks."""

import gc
import os
import sys
import threading
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.testing import assert_close

import plait
import plait.torch
from jobs import PLAIT, ROOT, die, run, succeed, wait_until


def check_collectives(async_op):
    rank, size = dist.get_rank(), dist.get_world_size()

    def call(function, *arguments, **options):
        if work := function(*arguments, async_op=async_op, **options):
            work.wait()

    def of(rank, rows=2):
        return (torch.arange(rows * 3.0).view(3, rows) + 100 * rank).T  # Not contiguous.

    everyone = [of(other) for other in range(size)]
    total = sum(everyone)
    call(dist.reduce, x := of(rank), dst=1)
    assert_close(x, total if rank == 1 else of(rank))
    call(dist.all_gather, parts := [of(9, rows) for rows in range(size)], of(rank, rank))
    assert_close(parts, [of(other, other) for other in range(size)])
    call(dist.all_gather_into_tensor, x := of(9, 2 * size), of(rank))
    assert_close(x, torch.cat(everyone))
    parts = [of(9) for _ in range(size)]
    call(dist.gather, of(rank), parts if rank == 2 else None, dst=2)
    call(dist.scatter, x := of(9), parts if rank == 2 else None, src=2)
    assert_close(x, of(rank))
    call(dist.reduce_scatter, x := of(9, rank), [of(rank, rows) for rows in range(size)])
    assert_close(x, sum(of(other, rank) for other in range(size)))
    call(dist.reduce_scatter_tensor, x := of(9), torch.cat(everyone) + rank, dist.ReduceOp.AVG)
    assert_close(x, of(rank) + 1)
    call(dist.all_to_all, parts, [of(rank) * other for other in range(size)])
    assert_close(parts, [each * rank for each in everyone])
    x = torch.empty(size * rank, 3)
    call(dist.all_to_all_single, x, of(rank, 3), [rank] * size, list(range(size)))
    assert_close(x, torch.cat([of(other, 3).split([0, 1, 2])[rank] for other in range(size)]))
    call(dist.all_reduce, x := (of(rank) * (of(0) % 2)).to_sparse())
    assert_close(x.to_dense(), total * (of(0) % 2))

    outputs = [of(9, 2 * size) for _ in range(2)]
    with dist._coalescing_manager():
        for scale, output in enumerate(outputs):
            dist.all_gather_into_tensor(output, of(rank) * scale)
    assert_close(outputs, [torch.cat(everyone) * scale for scale in range(2)])
    call(dist.all_reduce_coalesced, parts := [of(rank), torch.tensor(1.0)])
    assert_close(parts, [total, torch.tensor(3.0)])


def check_operators():
    merges = {"SUM": torch.add, "PRODUCT": torch.mul}
    ordered = {"MIN": torch.minimum, "MAX": torch.maximum}
    bitwise = {"BAND": torch.bitwise_and, "BOR": torch.bitwise_or, "BXOR": torch.bitwise_xor}
    whole = [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
    real = [torch.half, torch.bfloat16, torch.float, torch.double]
    for dtype in [*whole, *real, torch.cfloat, torch.cdouble]:
        inputs = [((torch.arange(70) + 2 * rank) % 6).to(dtype) for rank in range(3)]
        known = merges | ({} if dtype.is_complex else ordered) | (bitwise if dtype in whole else {})
        for name, merge in known.items():
            if dtype.is_complex and name == "PRODUCT":
                continue  # PyTorch refuses it before any backend sees it.
            dist.all_reduce(x := inputs[dist.get_rank()].clone(), getattr(dist.ReduceOp, name))
            assert torch.equal(x, merge(merge(*inputs[:2]), inputs[2])), (dtype, name)


def check_objects():
    rank = dist.get_rank()
    dist.all_gather_object(names := [None] * 3, "x" * rank)
    dist.gather_object(rank, ranks := [None] * 3 if rank == 0 else None)
    dist.scatter_object_list(own := [None], ranks)
    dist.broadcast_object_list(shared := [{"from": rank}], src=1)
    assert (names, own, shared) == (["", "x", "xx"], [rank], [{"from": 1}])


def check_transfers():
    rank = dist.get_rank()
    x, y = torch.full((100_000,), rank), torch.empty(100_000, dtype=torch.int64)
    pair = [dist.P2POp(dist.isend, x, (rank + 1) % 3), dist.P2POp(dist.irecv, y, (rank - 1) % 3)]
    for work in dist.batch_isend_irecv(pair):
        work.wait()
    assert (y == (rank - 1) % 3).all()
    if rank == 0:
        late = dist.irecv(y, 1, tag=5)
        with pytest.raises(plait.DeadlineError):
            late.wait(timedelta(milliseconds=10))
        assert {(dist.recv(x, tag=2), x[0].item(), x[1].item()) for _ in "ab"} == {
            (1, 1, 0),
            (2, 2, 0),
        }
    else:
        dist.send(x[:1], 0, tag=2)
    dist.barrier()
    if rank == 1:
        dist.send(x, 0, tag=5)
    elif rank == 0:
        late.wait()
        assert (y == 1).all()


def test_every_call(link):
    def body(compiler):
        dist.init_process_group("plait")
        check_collectives(async_op=False)
        check_collectives(async_op=True)
        check_operators()
        check_objects()
        check_transfers()
        dist.monitored_barrier(timeout=timedelta(minutes=5))
        x = plait.torch.empty(300, 400, dtype=torch.bfloat16).fill_(1)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            dist.all_reduce(x)
        assert (x == 3).all()
        assert "plait:all_reduce" in [event.name for event in profile.events()]
        compiled = torch.compile(
            lambda x: functional.all_reduce(x + 1, "sum", dist.group.WORLD) * 2,
            backend=compiler,
            fullgraph=True,
        )
        assert compiled(torch.zeros(2)).tolist() == [6, 6]

    # The default compiler is slow, and one kind of link is enough for it.
    succeed(3, body, "inductor" if "shm" in link.values() else "aot_eager", env=link)


def test_a_sparse_sum_does_not_block_and_ends_in_its_turn(link):
    def body():
        def of(rank, n):
            return (torch.arange(12.0).view(4, 3) % (n % 5 + rank + 1)).to_sparse(1 + n % 2)

        dist.init_process_group("plait")
        rank = dist.get_rank()
        if rank == 1:
            wait_until(lambda: os.path.exists("begun"))
        calls = [(of(rank, n // 2) if n % 2 else torch.tensor(n)) for n in range(100)]
        # One rank may block where another does not.
        works = [dist.all_reduce(x, async_op=rank != 2) for x in calls]
        if rank == 0:
            assert not any(work.is_completed() for work in works)
            os.mkdir("begun")
            for n, work in enumerate(works[1:], 1):
                work.wait()
                assert works[n - 1].is_completed()
        dist.barrier()
        for n, x in enumerate(calls):
            if n % 2:
                assert_close(x.to_dense(), sum(of(other, n // 2).to_dense() for other in range(3)))
            else:
                assert x.item() == 3 * n
        with torch.inference_mode():
            future = dist.all_reduce(x := of(0, 4), async_op=True).get_future()
        assert_close(future.wait()[0].to_dense(), 3 * of(0, 4).to_dense())
        with pytest.raises(plait.MismatchError, match=r"rank 2 has the shape \[3, 3\]"):
            dist.all_reduce(torch.eye(2 + (rank == 2)).to_sparse(), async_op=True).wait()
        with pytest.raises(plait.MismatchError, match="rank 1 disagrees"):
            dist.all_reduce(torch.eye(2, dtype=[torch.float, torch.int][rank % 2]).to_sparse())

    succeed(3, body, env=link)


def test_a_sparse_sum_names_a_rank_that_dies():
    def body():
        dist.init_process_group("plait")
        dist.barrier()
        if dist.get_rank() == 1:
            wait_until(lambda: os.path.exists("begun"))
            die()
        works = [
            dist.all_reduce(x, async_op=True) for x in (torch.eye(2).to_sparse(), torch.eye(2))
        ]
        os.mkdir("begun")
        for work in works:
            with pytest.raises(plait.PeerError, match=r"rank 1 \(host .* died"):
                work.wait()

    succeed(2, body, wait_for=[0])


def test_groups_come_and_go_and_serve_threads_side_by_side():
    def body():
        dist.init_process_group("cpu:plait")

        def churn(times):
            for _ in range(times):
                dist.barrier(group := dist.new_group())
                dist.destroy_process_group(group)
            gc.collect()
            return len(os.listdir("/proc/self/fd"))

        assert churn(2) == churn(2000)
        sums = {}

        def work(number, group):
            for _ in range(200):
                dist.all_reduce(x := torch.full((30_000,), number), group=group)
                sums.setdefault(number, set()).update(x.unique().tolist())

        threads = [threading.Thread(target=work, args=(n, dist.new_group())) for n in range(3)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        assert sums == {0: {0}, 1: {2}, 2: {4}}

    succeed(2, body)


NAMED_GLOO = """
import sys, torch, torch.distributed as dist
dist.init_process_group(sys.argv[1])
group = dist.new_group()
dist.all_reduce(x := torch.ones(1), group=group)
torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))(x).backward()
if sys.argv[1] == "gloo":
    dist.monitored_barrier()
print(x.item(), group.name(), group._get_backend(x.device).name(), "plait" in sys.modules)
dist.destroy_process_group()
"""


@pytest.mark.parametrize("name", ["gloo", "cpu:gloo"])
@pytest.mark.parametrize("replaced", [False, True])
def test_gloo_is_gloo_unless_asked(name, replaced):
    flags = ["--as-gloo"] if replaced else []
    command = [sys.executable, "-I", "-c", NAMED_GLOO, name]
    outcome = run(PLAIT, "run", "-n", 2, *flags, "--", *command, env={"GLOO_SOCKET_IFNAME": "lo"})
    expected = "2.0 custom plait True" if replaced else "2.0 gloo gloo False"
    assert outcome.out.count(expected) == 2, outcome.out + outcome.err
    assert outcome.err.count("PLAIT_AS_GLOO") == int(replaced)


def test_a_sample_of_pytorchs_own_suite():
    sample = "test_all_gather or test_scatter or test_sparse or test_send_recv or test_reduce_sum"
    suite = ROOT / "tests/python/pytorch_suite.py"
    outcome = run(sys.executable, "-I", "-m", "pytest", "-q", "-k", sample, suite)
    assert outcome.code == 0, outcome.out
    assert " passed" in outcome.out.splitlines()[-1]


def test_starting_a_call_runs_no_callback_on_the_callers_thread(link):
    def body():
        dist.init_process_group("plait")
        lock, futures = threading.Lock(), []

        def callback(_):
            with lock:
                return True

        for _ in range(2000):
            with lock:
                work = dist.all_reduce(torch.ones(4), async_op=True)
            futures.append(work.get_future().then(callback))
        assert all(torch.futures.wait_all(futures))

    succeed(2, body, env=link)


def test_destroying_a_subgroup_does_not_wait_for_a_callback_that_wants_the_callers_lock():
    def body():
        dist.init_process_group("plait")
        group, lock, begun = dist.new_group(), threading.Lock(), threading.Event()

        def callback(_):
            begun.set()
            with lock:
                return True

        if dist.get_rank() == 1:
            dist.barrier()
            dist.all_reduce(torch.ones(4), group=group)
            return
        with lock:
            work = dist.all_reduce(torch.ones(4), group=group, async_op=True)
            future = work.get_future().then(callback)
            dist.barrier()
            begun.wait()
            dist.destroy_process_group(group)
        assert future.wait()

    succeed(2, body)
