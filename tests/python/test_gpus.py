"""GPUs from Python and PyTorch: without one, with the mock of CUDA's runtime, and with a real one.

The C++ device suite covers the runtime itself.
"""

import functools
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist

import plait
import plait.torch
from jobs import PLAIT, ROOT, succeed

GPU = "/job:worker/task:0/device:GPU:0"
FAR_GPU = "/job:worker/task:1/device:GPU:0"
BUILD = ROOT / "build/release"
WITH_GPUS = {"CUDA_VISIBLE_DEVICES": os.environ["TESTS_CUDA_DEVICES"]}
HAS_CUDA = (Path(plait._core.__file__).parent / "lib/libplait_cuda.so").exists()


def test_the_cuda_library_is_built_where_there_is_nvcc():
    assert HAS_CUDA or shutil.which("nvcc") is None


def test_a_gpu_that_is_missing_is_an_error_that_says_why():
    why = "no NVIDIA driver|finds no GPU" if HAS_CUDA else "built without CUDA"
    with plait.local_cluster(worker=1) as cluster:
        assert cluster.devices == ["/job:worker/task:0/device:CPU:0"]
        with pytest.raises(plait.Error, match=f"no device .*GPU:0.*({why})"), plait.device(GPU):
            plait.tensor(1.0).numpy()
        with pytest.raises(plait.Error, match=why):
            plait.torch.to(torch.ones(1), GPU)
        assert plait.tensor(1.0).numpy() == 1
    with pytest.raises(plait.Error, match=why):
        plait.local_cluster(worker=1, gpus=1)
    refusal = subprocess.run([PLAIT, "worker", "--gpus=-1"], capture_output=True, text=True)
    assert "gpus is -1" in refusal.stderr


@pytest.fixture
def mock_gpus(monkeypatch):
    if not HAS_CUDA:
        pytest.skip("Plait was built without CUDA")
    # `./dev test` may still be building there.
    subprocess.run(["flock", BUILD, "cmake", "--build", BUILD, "--target", "mock_cuda"], check=True)
    monkeypatch.setenv("LD_PRELOAD", str(BUILD / "tests/device/libmock_cuda.so"))
    with plait.local_cluster(worker=2) as cluster:
        yield cluster


def test_workers_in_other_processes_offer_their_gpus(mock_gpus):
    assert mock_gpus.devices[1::2] == [GPU, FAR_GPU]

    @plait.function
    def twice_and_one(x):
        with plait.device(FAR_GPU):
            return x * 2 + 1

    for count in (3, 1_000_000):
        values = np.arange(count, dtype="float32")
        with plait.device(GPU):
            result = twice_and_one(plait.tensor(values))
        assert result.device == FAR_GPU
        assert np.array_equal(result.numpy(), values * 2 + 1)
    with pytest.raises(plait.Error, match=f'"tanh" has no kernel for {FAR_GPU}'):
        plait.ops.tanh(result).numpy()


def test_a_pytorch_that_cannot_use_the_gpu_says_so_and_the_worker_goes_on(mock_gpus):
    x = plait.torch.to(torch.arange(4.0), GPU)
    with pytest.raises(plait.Error, match=f"aten::mul.*no kernel for {GPU}.*PyTorch"):
        (x * 2).cpu()
    assert (plait.torch.to(x, "/task:0") * 2).tolist() == [0, 2, 4, 6]


def test_attention_on_gpus_does_without_the_cpus_own_op(mock_gpus):
    class Attends(torch.nn.Module):
        def forward(self, x):
            return torch.nn.functional.scaled_dot_product_attention(x, x, x)

    def ops_on(device):
        with torch.profiler.profile() as profile:
            plait.torch.function(Attends(), device).explain(torch.ones(1, 2, 4, 8))
        return " ".join(event.name for event in profile.events())

    assert "for_cpu" in ops_on("/task:0")
    assert "for_cpu" not in ops_on(GPU)
    for device, fused in (("/task:0", True), (GPU, False)):
        with torch.profiler.profile() as profile:
            Attends()(plait.torch.to(torch.ones(1, 2, 4, 8), device))
        assert any("for_cpu" in event.name for event in profile.events()) == fused


def test_groups_serve_cuda_and_can_be_made_in_a_world_that_is_bound_to_a_device():
    def body():
        dist.init_process_group("plait")
        world, rank = dist.group.WORLD, dist.get_rank()
        assert {device.type for device in world._device_types} == {"cpu", "cuda"}
        world.bound_device_id = torch.device("cuda", 0)
        if rank == 1:
            assert dist.new_group([0]) == dist.GroupMember.NON_GROUP_MEMBER
        world.bound_device_id = None
        dist.barrier()
        if rank == 0:
            shrunk = dist.shrink_group([1])
            assert {device.type for device in shrunk._device_types} == {"cpu", "cuda"}

    succeed(2, body)


@functools.cache
def has_real_gpu():
    ask = [sys.executable, "-I", "-c", "import torch; exit(not torch.cuda.is_available())"]
    return HAS_CUDA and subprocess.run(ask, env=os.environ | WITH_GPUS).returncode == 0


@pytest.fixture
def real_gpu():
    if not has_real_gpu():
        pytest.skip("there is no GPU that both Plait and PyTorch can use")
    return WITH_GPUS


def test_the_backend_takes_cuda_tensors_of_ranks_that_share_a_gpu(real_gpu):
    def body():
        dist.init_process_group("plait")
        rank = dist.get_rank()
        with torch.cuda.stream(torch.cuda.Stream()):
            x = torch.zeros(1 << 22, device="cuda")
            torch.cuda._sleep(200_000_000)
            x += rank + 1
            doubled = (
                dist.all_reduce(x, async_op=True).get_future().then(lambda f: f.value()[0] * 2)
            )
            assert doubled.wait().unique().tolist() == [6]
        parts = [torch.empty(3, 2, device="cuda").t() for _ in range(2)]
        dist.all_gather(parts, torch.full((2, 3), float(rank), device="cuda"))
        assert [part.unique().item() for part in parts] == [0, 1]
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1).cuda())
        model(torch.full((1, 4), float(rank), device="cuda")).sum().backward()
        assert model.module.weight.grad.tolist() == [[0.5] * 4]
        with plait.init() as world:
            world.all_reduce(y := torch.ones(5, device="cuda"))
            assert y.tolist() == [2] * 5

    succeed(2, body, env=real_gpu)


def test_a_model_trains_on_a_workers_gpu(real_gpu):
    def body():
        import copy

        layer = torch.nn.TransformerEncoderLayer(16, 2, 32, dropout=0, batch_first=True)
        x = torch.randn(2, 5, 16)
        spread = [copy.deepcopy(layer) for _ in range(2)]
        layer(x).square().sum().backward()
        with plait.local_cluster(worker=2):
            gpu, far = (f"/task:{n}/device:GPU:0" for n in range(2))
            remote = plait.torch.to(spread[0], gpu)
            fast = plait.torch.function(spread[1], {"": gpu, "linear2": far})
            for model in (remote, fast):
                model(plait.torch.to(x, gpu)).square().sum().backward()
                got, expected = model.linear1.weight.grad.cpu(), layer.linear1.weight.grad
                torch.testing.assert_close(got, expected, rtol=1e-3, atol=1e-3)
            with pytest.raises(plait.Error, match="out of memory"):
                torch.ones(1 << 40, device=plait.torch.device(gpu)).sum().item()
            assert torch.rand(3, device=plait.torch.device(gpu)).cpu().unique().numel() == 3

    succeed(1, body, env=real_gpu)
