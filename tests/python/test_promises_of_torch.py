"""What the manual promises of the PyTorch backend and of Python calls, beyond the other files."""

import builtins
import os
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import plait
from jobs import die, launch, succeed, wait_until
from plait.torch import rpc
from rpc_jobs import join, same
from test_traces import Timeline


def check_results(rank):
    for op in (dist.ReduceOp.MIN, dist.ReduceOp.MAX):
        x = torch.ones(2)
        x[rank] = torch.nan
        dist.all_reduce(x, op)
        assert x.isnan().all()
    dist.all_reduce(flags := torch.tensor([True, rank == 0, False]))
    assert flags.view(torch.uint8).tolist() == [1, 1, 0]
    dist.all_reduce(whole := torch.tensor(2 + 4 * rank), dist.ReduceOp.AVG)
    assert whole.item() == 4
    work = dist.all_gather_into_tensor(torch.empty(2), torch.tensor([rank + 1.0]), async_op=True)
    assert [it.tolist() for it in work.get_future().wait()] == [[1, 2]]


def check_refusals():
    with pytest.raises(plait.ArgumentError, match="overlap"):
        dist.all_gather([torch.empty(3)] * 2, torch.ones(3), dist.new_group())
    with pytest.raises(plait.ArgumentError):
        dist.new_group().allreduce([torch.ones(1), torch.ones(1)]).wait()
    group = dist.new_group()
    dist.destroy_process_group(group)
    with pytest.raises(plait.Error):
        group.allreduce([torch.ones(1)]).wait()


def check_a_send_of_64_kib_needs_no_receive(rank):
    if rank == 0:
        dist.send(torch.ones(65536, dtype=torch.uint8), 1, tag=-7)
    dist.barrier()
    if rank == 1:
        dist.recv(x := torch.zeros(16384, dtype=torch.int32), 0, tag=-7)  # Only the bytes count.
        assert (x == 0x01010101).all()


def check_a_future_starts_the_groups_timeout(rank):
    dist.barrier(group := dist.new_group())
    if rank == 0:
        group.set_timeout(timedelta(milliseconds=50))
        with pytest.raises(RuntimeError, match="rank 1"):
            dist.irecv(torch.ones(1), 1, group).get_future().wait()
    dist.barrier()


def test_where_plait_differs_from_gloo():
    def body():
        dist.init_process_group("plait")
        rank = dist.get_rank()
        check_results(rank)
        check_refusals()
        check_a_send_of_64_kib_needs_no_receive(rank)
        check_a_future_starts_the_groups_timeout(rank)
        dist.destroy_process_group()

    succeed(2, body)


def fail_with(kind):
    if kind == "group" and hasattr(builtins, "ExceptionGroup"):  # From Python 3.11 on.
        raise builtins.ExceptionGroup("both", [KeyError(), OSError()])
    raise KeyboardInterrupt


def attributes_of(tensor):
    return vars(tensor)


def doubled(tensor):
    return tensor * 2


def a_function_whose_name_is_longer_than_the_sixty_two_bytes_that_a_trace_keeps():
    pass


def test_what_python_calls_do_not_carry(tmp_path):
    def body():
        if join() == 0:
            (x := torch.ones(1)).note = "text"
            assert rpc.rpc_sync("w1", attributes_of, (x,)) == {}
            for kind in ("group", "interrupt"):
                with pytest.raises(plait.Error, match="was raised by fail_with"):
                    rpc.rpc_sync("w1", fail_with, (kind,))
            weight = torch.nn.Parameter(torch.ones(1))
            for scaled in (False, True):
                with rpc.autograd.context() as context:
                    loss = rpc.rpc_sync("w1", doubled, (weight * 1 if scaled else weight,)).sum()
                    rpc.autograd.backward(context, [loss])
                    gradients = rpc.autograd.get_gradients(context)
                    assert [it.item() for it in gradients.values()] == ([2] if scaled else [])
            assert weight.grad is None
            rpc.rpc_sync(
                "w1", a_function_whose_name_is_longer_than_the_sixty_two_bytes_that_a_trace_keeps
            )
        rpc.shutdown()

    succeed(2, body, env={"PLAIT_TRACE": str(tmp_path)})
    name = a_function_whose_name_is_longer_than_the_sixty_two_bytes_that_a_trace_keeps.__name__
    assert name[:62] in [it["name"] for it in Timeline(tmp_path).slices]


def test_a_barrier_of_python_calls_raises_for_a_lost_worker():
    def body():
        if join() == 1:
            wait_until(Path("joined").exists)
            die()
        assert rpc.rpc_sync("w1", same, (1,)) == 1
        os.mkdir("joined")
        with pytest.raises(plait.PeerError, match=r'worker "w1" .* died'):
            rpc.api._barrier(["w0", "w1"])
        rpc.shutdown()

    outcomes = launch(2, body)
    assert [it.code for it in outcomes] == [0, -9], outcomes


def test_python_calls_read_pytorchs_interface_setting_and_limit_their_ranks():
    def body():
        with pytest.raises(plait.Error, match="TP_SOCKET_IFNAME"):
            join()
        os.environ["PLAIT_IFNAME"] = "lo"
        options = rpc.TensorPipeRpcBackendOptions(init_method=f"file://{os.getcwd()}/store")
        with pytest.raises(plait.ArgumentError, match="32768, but must be from 0 to 32767"):
            rpc.init_rpc("w", rank=32768, rpc_backend_options=options)
        rpc.init_rpc("w", rank=5)
        assert rpc.get_worker_info().id == 0  # Without a world_size, RANK overrides the argument.
        rpc.shutdown()

    succeed(1, body, env={"TP_SOCKET_IFNAME": "absent0"})
