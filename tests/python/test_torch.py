import copy
import os
import signal
import socket
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

import plait.torch
from jobs import run, succeed


def test_ddp_follows_one_process(link):
    def body():
        dist.init_process_group("plait")
        rank, size = dist.get_rank(), dist.get_world_size()
        torch.manual_seed(rank)  # DDP must broadcast the weights of rank 0.
        network = nn.Sequential(
            nn.Linear(20, 300), nn.Tanh(), nn.Linear(300, 300), nn.Linear(300, 1)
        )
        model = nn.parallel.DistributedDataParallel(network.double(), bucket_cap_mb=0.1)
        alone = copy.deepcopy(network)
        torch.manual_seed(9)
        for _ in range(5):
            x = torch.randn(4 * size, 20, dtype=torch.float64)
            for each, batch in ((model, x.chunk(size)[rank]), (alone, x)):
                each.zero_grad()
                each(batch).square().mean().backward()
                torch.optim.SGD(each.parameters(), lr=0.05).step()
        torch.testing.assert_close(network.state_dict(), alone.state_dict())

    assert [outcome.err for outcome in succeed(3, body, env=link)] == [""] * 3


def test_calls_types_and_layouts():
    def body():
        for _ in range(2):  # A second world, on the same store.
            dist.init_process_group(
                "plait",
                store=dist.FileStore("store", 99),
                rank=int(os.environ["RANK"]),
                world_size=2,
            )
            rank = dist.get_rank()
            for dtype in (torch.bfloat16, torch.half, torch.int8, torch.int64, torch.cfloat):
                base = torch.full((3, 4), rank + 1, dtype=dtype)
                dist.all_reduce(base[:, 1])
                assert base.tolist() == [[rank + 1, 3, rank + 1, rank + 1]] * 3
            x = torch.full((2,), rank + 1.0).to(torch.float8_e4m3fn)
            parts = [torch.empty_like(x) for _ in range(2)]
            dist.all_gather(parts, x, async_op=True).get_future().wait()
            assert [part.float().tolist() for part in parts] == [[1, 1], [2, 2]]
            work = dist.all_reduce(y := torch.tensor(float(rank)), dist.ReduceOp.AVG, async_op=True)
            while not work.is_completed():
                pass
            assert y == 0.5
            with pytest.raises(plait.ArgumentError, match="float32 has no operator band"):
                dist.all_reduce(y, dist.ReduceOp.BAND)
            with pytest.raises(plait.ArgumentError, match="overlap"):
                dist.all_reduce(y.expand(3), async_op=True)
            dist.barrier(dist.new_group([0, 1]))
            dist.destroy_process_group()

    succeed(2, body)


def test_failures_name_the_rank():
    def body():
        dist.init_process_group("plait")
        rank = dist.get_rank()
        groups = [dist.new_group(timeout=timedelta(minutes=5)) for _ in range(2)]
        with pytest.raises(plait.MismatchError, match=r"rank 2 disagrees .* the length"):
            dist.all_reduce(torch.ones(3 + (rank == 2)), group=groups[0])
        work = dist.all_reduce(torch.ones(3 + (rank == 1)), group=groups[1], async_op=True)
        with pytest.raises(RuntimeError, match="rank 1 disagrees"):
            work.get_future().wait()
        model = nn.parallel.DistributedDataParallel(nn.Linear(2, 2))
        if rank == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(RuntimeError, match=r"rank 2 \(host .* died"):
            model(torch.ones(2)).sum().backward()

    succeed(3, body, wait_for=[0, 1])


def test_the_python_package_takes_tensors_in_place():
    groups = plait.init_devices(2)
    tensors = [
        torch.full((2, 3), rank + 1.0, dtype=torch.bfloat16, requires_grad=True)
        for rank in range(2)
    ]
    for future in [g.all_reduce(x.T, wait=False) for g, x in zip(groups, tensors, strict=True)]:
        future.wait()
    futures = [g.all_gather(x, wait=False) for g, x in zip(groups, tensors, strict=True)]
    torch.testing.assert_close(futures[0].wait(), torch.full((4, 3), 3, dtype=torch.bfloat16))
    with pytest.raises(plait.ArgumentError, match="not a dense one on the CPU"):
        groups[0].all_reduce(torch.empty(2, device="meta"))


def test_importing_torch_registers_the_name_and_loads_no_native_code():
    code = "import sys, torch; print(torch.distributed.Backend.PLAIT, 'plait' in sys.modules)"
    assert run(sys.executable, "-I", "-c", code).out == "plait False\n"


def test_a_missing_compiler_is_explained(tmp_path):
    code = "import torch, plait.torch; torch.__version__ = '2.99.0'; plait.torch.build_adapter()"
    outcome = run(
        sys.executable, "-I", "-c", code, env={"PLAIT_CACHE": str(tmp_path), "CXX": "nocc"}
    )
    assert 'no C++ compiler "nocc"' in outcome.err


def test_a_home_that_cannot_be_written_gives_way_to_a_private_temporary_folder(tmp_path):
    code = "from plait._torch_build import *; print(cached_path(BACKEND, installed()))"
    env = {"XDG_CACHE_HOME": "/dev/null", "TMPDIR": str(tmp_path), "PLAIT_CACHE": ""}
    folder = tmp_path / f"plait-{os.geteuid()}"
    assert run(sys.executable, "-I", "-c", code, env=env).out.startswith(f"{folder}/")
    folder.chmod(0o777)
    assert f"other users can change {folder}" in run(sys.executable, "-I", "-c", code, env=env).err


def test_a_release_that_is_too_old_is_explained():
    code = "import torch, plait.torch; torch.__version__ = '2.8.0'; plait.torch.build_adapter()"
    advice = '2.8.0 is installed: run pip install "torch>=2.9"'
    assert advice in run(sys.executable, "-I", "-c", code).err


@pytest.mark.parametrize(("slow", "by_hand"), [(0, False), (1, True)])
def test_a_host_that_compiles_is_waited_for(slow, by_hand):
    def body(slow, by_hand):
        rank, limit = int(os.environ["RANK"]), timedelta(seconds=3)
        store = dist.FileStore("store", 99)
        if rank == slow:
            from plait._torch_build import BACKEND, build

            # Its compiler gives the real adapter, long after the other rank's deadline.
            wait = f"until grep -q waiting {1 - slow}.err; do sleep 0.1; done; sleep 4"
            copy = f'while [ "$1" != -o ]; do shift; done; cp "{build(BACKEND)}" "$2"'
            Path("compiler").write_text(f"{wait}\n{copy}\n")
            os.environ |= {"CXX": "sh compiler", "PLAIT_CACHE": "cache"}
            torch.__version__ = type(torch.__version__)("2.99.0")
        store.set(str(rank), "")
        store.wait(["0", "1"])
        if by_hand:
            group = plait.torch.ProcessGroupPlait(store, rank, 2, limit)
        else:
            dist.init_process_group("plait", None, limit, 2, rank, store)
            group = dist.group.WORLD
        group.allreduce(x := torch.ones(1)).wait()
        assert x.item() == 2

    waiter = succeed(2, body, slow, by_hand)[1 - slow]
    assert f"host {socket.gethostname()} is compiling" in waiter.err


def test_cpu_tensors_get_plait_beside_another_backend_for_gpus():
    def body():
        import torch.testing._internal.distributed.fake_pg

        # NCCL refuses to start without a GPU, so there PyTorch's stand-in takes its place.
        dist.init_process_group(
            "cpu:plait,cuda:" + ("nccl" if torch.cuda.is_available() else "fake")
        )
        for group in (dist.group.WORLD, dist.new_group([0, 1])):
            dist.all_reduce(x := torch.ones(2), group=group)
            assert (x.tolist(), group._get_backend(x.device).name()) == ([2, 2], "plait")
        dist.broadcast_object_list(names := [dist.get_rank()], device=x.device)
        assert names == [0]

    succeed(2, body)
