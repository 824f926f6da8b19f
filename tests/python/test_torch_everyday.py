"""What trips backends up in daily use: odd tensors, huge ones, and exits."""

import os
import sys

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

from jobs import succeed

LAYOUTS = {
    "column": lambda x: x[0, 0, :, 1],
    "transpose": lambda x: x[1].transpose(0, 2),
    "channels last": lambda x: x.view(2, 4, 5, 3).permute(0, 3, 1, 2),
    "offset": lambda x: x.flatten()[7:31],
    "empty": lambda x: x[:0],
    "scalar": lambda x: x[1, 1, 1, 1],
}


def check_layout(view, async_op):
    """Each call writes through `view` as an assignment would, and to nothing beside it."""
    rank = dist.get_rank()

    def base(rank):
        return torch.arange(120.0).view(2, 3, 4, 5) + 1000 * rank

    def expect(values, call):
        actual, expected = base(rank), base(rank)
        view(expected).copy_(values)
        if work := call(view(actual)):
            work.wait()
        assert_close(actual, expected)

    def both():
        return [view(base(rank)), view(base(rank + 2))]

    zero, one, how = view(base(0)), view(base(1)), {"async_op": async_op}
    spare = view(base(9))
    expect(zero + one, lambda y: dist.all_reduce(y, **how))
    expect(zero + one if rank else zero, lambda y: dist.reduce(y, 1, **how))
    expect(one, lambda y: dist.broadcast(y, 1, **how))
    expect(one, lambda y: dist.all_gather([spare, y], view(base(rank)), **how))
    expect(zero, lambda y: dist.gather(view(base(rank)), [y, spare] if rank else None, 1, **how))
    expect(view(base(2 * rank)), lambda y: dist.scatter(y, None if rank else both(), 0, **how))
    expect(view(base(1 + 2 * rank)), lambda y: dist.all_to_all([spare, y], both(), **how))
    expect(zero + one + 4000 * rank, lambda y: dist.reduce_scatter(y, both(), **how))
    expect(zero, lambda y: dist.irecv(y, 0) if rank else dist.isend(y, 1))


def test_any_layout_as_input_and_as_output():
    def body():
        dist.init_process_group("plait")
        for view in LAYOUTS.values():
            check_layout(view, async_op=False)
            check_layout(view, async_op=True)

    succeed(2, body)


def test_a_tensor_above_two_gibibytes(link):
    def body():
        dist.init_process_group("plait")
        rank = dist.get_rank()
        x = torch.full((2**31 + 12345,), 1 + rank, dtype=torch.uint8)
        x[-1] += 10
        dist.all_reduce(x)
        assert (*x[:-1].aminmax(), x[-1]) == (3, 3, 23)
        x.add_(rank)
        dist.send(x, 0) if rank else dist.recv(x, 1)
        assert (*x[:-1].aminmax(), x[-1]) == (4, 4, 24)

    succeed(2, body, env=link)


def test_returning_without_destroying_is_quiet_and_finishes_what_was_dropped():
    def body(runs):
        rank = int(os.environ["RANK"])
        # Each run is a fork that ends as a script does, which spares it the import of PyTorch.
        for run in range(runs):  # noqa: B007
            if (child := os.fork()) == 0:
                break
            assert os.waitpid(child, 0)[1] == 0
        else:
            sys.exit(0)
        dist.init_process_group("plait", f"file://{os.getcwd()}/{run}", rank=rank, world_size=2)
        list(torch.utils.data.DataLoader(range(4), num_workers=run % 2))
        x = torch.ones(1_000_000 if run % 3 else 5)
        if rank == 0:
            dist.all_reduce(x.clone(), async_op=True)
            dist.isend(x * 7, 1)
        else:
            dist.all_reduce(x)
            assert (x == 2).all()
            dist.recv(x, 0)
            assert (x == 7).all()

    for _ in range(0, int(os.environ.get("EXIT_RUNS", "20")), 20):
        assert [outcome.out + outcome.err for outcome in succeed(2, body, 20)] == ["", ""]


def test_a_loader_process_does_not_keep_its_dead_parent_looking_alive():
    def body():
        dist.init_process_group("plait")
        batches = iter(torch.utils.data.DataLoader(range(99), num_workers=1))
        dist.all_reduce(next(batches))
        if dist.get_rank() == 1:
            os.kill(os.getpid(), 9)
        with pytest.raises(RuntimeError, match=r"rank 1 .* died"):
            dist.barrier()

    succeed(2, body, wait_for=[0])


def test_a_sum_of_halves_that_fits_is_finite_dense_or_sparse():
    def body():
        dist.init_process_group("plait")
        for dtype in (torch.float16, torch.bfloat16):
            most = torch.full((3,), torch.finfo(dtype).max, dtype=dtype)
            for form in (torch.clone, torch.Tensor.to_sparse):
                dist.all_reduce(x := form(most * (-1 if dist.get_rank() == 2 else 1)))
                assert torch.equal(x.to_dense(), most), (dtype, form)

    succeed(3, body)
