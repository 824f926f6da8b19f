"""What the manual says of a worker's GPUs, on the mock of CUDA's runtime."""

import numpy as np
import pytest
import torch

import plait.torch
import test_gpus
from jobs import PLAIT, ROOT, run
from plait import ops
from test_docs import BLOCK
from test_gpus import GPU
from workers import PACKAGE, W0, on, started

mock_gpus = test_gpus.mock_gpus


def check_the_program_of_the_manual(capsys):
    blocks = BLOCK.findall((ROOT / "docs/gpus.md").read_text())
    [code] = [code for language, code in blocks if language == "python"]
    exec(code, {})
    assert capsys.readouterr().out == f"{GPU}\n"


def check_ops():
    x = on(GPU, np.arange(4, dtype="float32"))
    cast = ops.run("bitcast", x, dtype=np.dtype("int32"))
    assert (cast.device, cast.tolist()) == (GPU, x.numpy().view("int32").tolist())
    with plait.device(GPU):
        own = plait.Variable(x)
        with pytest.raises(plait.ArgumentError, match="a named variable lives on a CPU"):
            plait.Variable(np.ones(1), name="shared")
    with pytest.raises(plait.OpError, match=f'"scatter_add" has no kernel for {GPU}'):
        own.scatter_add(0, 1).wait()


def check_memory():
    with plait.local_cluster(worker=1, memory_limit="4M") as cluster, plait.device(GPU):
        (kept := ops.zeros(8 << 20, "uint8")).wait()
        assert cluster.stats()[W0]["live_bytes"] == kept.size


def check_limiting_the_gpus(stack):
    for count in (0, 1):
        address = started(stack, PLAIT, "worker", "--gpus", count).stdout.readline().split()[-1]
        with plait.connect({"worker": [address]}) as one, plait.local_cluster(gpus=count) as other:
            assert one.devices[1:] == other.devices[1:] == [GPU] * count


def test_a_workers_gpus(mock_gpus, stack, capsys):
    assert "libcuda" not in run("readelf", "-d", PACKAGE / "lib/libplait_cuda.so").out
    check_the_program_of_the_manual(capsys)
    check_ops()
    check_memory()
    check_limiting_the_gpus(stack)
    layers = torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(4)))
    homes = {plait.torch.device_of(it) for it in plait.torch.function(layers, "auto").parameters()}
    assert homes == set(mock_gpus.devices[::2])
