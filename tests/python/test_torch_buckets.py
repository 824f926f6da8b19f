"""Where DistributedDataParallel's buckets lie."""

import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

from jobs import succeed, wait_until


def is_mapped(tensor):
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(text, 16) for text in line.split()[0].split("-"))
        if start <= tensor.data_ptr() < end:
            return "plait-heap" in line
    raise AssertionError("the tensor is nowhere")


def watching(places):
    def hook(group, bucket):
        places.append(is_mapped(bucket.buffer()))
        return allreduce_hook(group, bucket)

    return hook


def places_in_training(group=None, **options):
    network = nn.Sequential(nn.Linear(300, 300), nn.Linear(300, 300))
    model = nn.parallel.DistributedDataParallel(
        network, process_group=group, bucket_cap_mb=0.1, **options
    )
    model.register_comm_hook(group, watching(places := []))
    for _ in range(4):
        model(torch.ones(1, 300)).sum().backward()
    assert len(places) >= 4
    return set(places)


def test_plaits_buckets_are_mapped_and_no_others():
    def body():
        dist.init_process_group("plait")
        for option in ("gradient_as_bucket_view", "find_unused_parameters", "static_graph"):
            assert places_in_training(**{option: True}) == {True}, option
        assert places_in_training(dist.new_group(backend="gloo")) == {False}
        assert "DDP_DISABLE_COMM_MEM" not in os.environ
        os.environ["DDP_DISABLE_COMM_MEM"] = "1"
        assert places_in_training() == {False}
        dist.destroy_process_group()

    succeed(2, body, env={"GLOO_SOCKET_IFNAME": "lo"})


def test_a_hook_may_resize_its_bucket():
    def body():
        def padding(_, bucket):
            length = bucket.buffer().numel()
            bucket.buffer().resize_(length + 5000)[length:] = 0
            assert is_mapped(bucket.buffer())
            summed = dist.all_reduce(bucket.buffer(), async_op=True).get_future()
            return summed.then(lambda done: done.value()[0].resize_(length))

        dist.init_process_group("plait")
        model = nn.parallel.DistributedDataParallel(nn.Linear(50, 50))
        model.register_comm_hook(None, padding)
        for _ in range(3):
            model.zero_grad()
            model(torch.full((1, 50), 1.0 + dist.get_rank())).sum().backward()
            assert (model.module.weight.grad == 3).all()

    succeed(2, body)


def test_a_forked_child_has_gradients_of_its_own():
    def body():
        dist.init_process_group("plait")
        model = nn.parallel.DistributedDataParallel(nn.Linear(50, 50), gradient_as_bucket_view=True)

        def step(value):
            model.zero_grad()
            model(torch.full((1, 50), value)).sum().backward()
            return model.module.weight.grad

        for value in (1.0, 2.0, 3.0):
            gradient, moved_on = step(value), Path(f"{dist.get_rank()} past {value}")
            if (child := os.fork()) == 0:
                wait_until(moved_on.exists)
                kept = bool((gradient == value).all())
                gradient.zero_()
                os._exit(not kept)
            gradient = step(7.0)
            moved_on.touch()
            assert os.waitpid(child, 0)[1] == 0
            assert is_mapped(gradient)
            assert (gradient == 7).all()

    succeed(2, body)
