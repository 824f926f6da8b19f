"""PyTorch's tensors on workers."""

import copy
import io
import os
import pickle
import re
import signal
import struct
import sys
import threading

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import plait
from jobs import run
from plait.torch import device, device_of, to
from torch_workers import frozen, same
from workers import W0, W1


def test_ordinary_code_gives_what_it_does_locally(pair):
    a, b = torch.randn(4, 5), torch.randn(5, 3)

    def work(x, y):
        z = torch.relu(x @ y + 1).softmax(-1)
        return z, z.argmax(1), torch.cat([z, z.t()[:, :3]]), z[z > 0.2], z.sum().item(), z.tolist()

    remote = to(a, W0)
    assert isinstance(remote, torch.Tensor)
    assert (device_of(remote), device_of(a)) == (f"{W0}/device:CPU:0", None)
    same(work(remote, to(b, W0)), work(a, b))
    same(work(remote, b), work(a, b))
    assert repr(to(torch.arange(3), W1)) == "tensor([0, 1, 2], device='plait:1')"
    assert type(remote.to("cpu").numpy()).__module__ == "numpy"
    assert remote.to("meta").is_meta


def test_ops_stream_while_their_workers_are_stopped(pair):
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 2))
    to(model[:3], W0), to(model[3], W1)
    optimizer = torch.optim.AdamW(model.parameters())

    def accumulate():
        for _ in range(3):
            out = model(torch.randn(4, 8))
            loss = nn.functional.cross_entropy(out, torch.tensor([0, 1, 0, 1]))
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        assert out.shape == (4, 2)
        return loss

    with frozen(pair):
        loss = accumulate()
    for _ in range(3):
        torch.plait.synchronize()  # A step waits for its gradients, and for nothing else.
        with frozen(pair):
            optimizer.step()
            optimizer.zero_grad()
            loss = accumulate()
    assert loss.isfinite().item()


STEPS = {
    "row": lambda x, y: x[-1] if x.ndim > 1 else x[None],
    "transpose": lambda x, y: x.transpose(0, -1),
    "stride": lambda x, y: x[::2],
    "clone": lambda x, y: x.clone(),
    "add_": lambda x, y: x.add_(y.sum() % 3),
    "fill": lambda x, y: x[..., :1].fill_(7),
    "out": lambda x, y: torch.neg(x + 1, out=x),
    "copy_": lambda x, y: x.copy_(y.max().expand_as(x)),
    "t_": lambda x, y: x.transpose_(0, -1),
    "mixed": lambda x, y: x + y.min(),
}


@settings(max_examples=60)
@given(st.lists(st.tuples(st.sampled_from(sorted(STEPS)), st.integers(0, 99), st.integers(0, 99))))
def test_views_and_writes_alias_as_they_do_locally(two_workers, program):
    start = torch.arange(24.0).view(2, 3, 4)
    local, remote = [start.clone(), start + 1], [to(start, W0), to(start + 1, W1)]
    for name, i, j in program:
        for pool in (local, remote):
            pool.append(STEPS[name](pool[i % len(pool)], pool[j % len(pool)]))
    same(remote, local)
    assert [x.stride() for x in remote] == [x.stride() for x in local]


def test_storages_grow_and_outputs_are_resized(pair):
    x = to(torch.arange(4.0), W0)
    view = x[:2]
    x.resize_(8)[4:] = 9
    view += 1
    same(x, torch.tensor([1.0, 2, 2, 3, 9, 9, 9, 9]))
    same(torch.add(x, 1, out=x.new_empty(0)), x.cpu() + 1)
    same(torch.nonzero(x > 2, out=x.new_empty(0, dtype=torch.long)), torch.arange(3, 8)[:, None])
    assert torch.empty(3, device=device(W0)).resize_(5).cpu().shape == (5,)


def test_a_write_copies_nothing(pair):
    with plait.local_cluster(worker=1, memory_limit=6 << 20):
        x = torch.zeros(1 << 20, device=device(W0))
        for _ in range(20):
            x[::2] += 1
        assert x.sum().item() == 10 << 20
        with pytest.raises(plait.OpError, match="memory limit"):
            x.clone().cpu()


def test_a_copy_on_its_way_does_not_see_later_writes(pair):
    x = to(torch.zeros(1 << 20), W0)
    with frozen(pair, W1):
        copies = [to(x.add_(1), W1) for _ in range(3)]
        assert x[0].item() == 3
    assert [it.unique().tolist() for it in copies] == [[1], [2], [3]]
    source = torch.ones(1 << 20)
    uploaded = to(source, W0)
    source.zero_()
    assert uploaded.min().item() == 1


def test_gradients_go_back_to_where_each_input_is(pair):
    local = [torch.randn(6, 6, requires_grad=True) for _ in range(3)]
    a, b = (to(x.detach(), w).requires_grad_() for x, w in zip(local, (W0, W1), strict=False))
    c = local[2].detach().requires_grad_()
    mask = torch.rand(50, 6, 6) > 0.5
    for x, y, z, m in ((*local, mask), (a, b, c, to(mask, W1))):
        (((x @ y).tanh() + x * z) * m).square().sum().backward()
    same([a.grad, b.grad, c.grad], [x.grad for x in local])
    assert [x.grad.device for x in (a, b, c)] == [x.device for x in (a, b, c)]


def test_the_copy_of_a_leaf_has_a_gradient_and_passes_it_on(pair):
    leaf = torch.ones(2, requires_grad=True)
    remote = to(leaf, W0)
    (remote * 3).sum().backward()
    assert leaf.grad.tolist() == remote.grad.tolist() == [3, 3]


def test_data_moves_from_worker_to_worker(pair):
    x = torch.ones(1 << 20, device=device(W0))
    layer = to(nn.Linear(1 << 20, 1), W1)
    before = [row["messages_sent"] for row in pair.stats().values()]
    assert device_of(layer(x)).startswith(W1)
    pair.sync()
    assert [row["messages_sent"] for row in pair.stats().values()] == [before[0] + 1, before[1]]


@pytest.mark.parametrize(
    "make",
    [
        lambda p: torch.optim.SGD(p, 0.1, momentum=0.9),
        lambda p: torch.optim.Adam(p, foreach=False),
        lambda p: torch.optim.AdamW(p, foreach=True),
        lambda p: torch.optim.AdamW(p, fused=True),
    ],
)
def test_training_across_workers_follows_one_process(pair, make):
    layers = nn.Conv2d(2, 4, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU(), nn.Dropout(0.2)
    local = nn.Sequential(*layers, nn.Flatten(), nn.Linear(16, 8), nn.Dropout(), nn.Linear(8, 1))
    remote = copy.deepcopy(local)
    to(remote[:5], W0), to(remote[5:], W1)
    batches = torch.randn(4, 8, 2, 4, 4)
    for model in (local, remote):
        torch.manual_seed(1)
        optimizer = make(model.parameters())
        for batch in batches:
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()
    same(remote.state_dict(), local.state_dict())


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_recurrent_layers(pair, kind):
    local = kind(3, 4, 2)
    remote, x = to(copy.deepcopy(local), W0), torch.randn(5, 2, 3)
    outputs = remote(to(x, W1))[0], local(x)[0]
    for out in outputs:
        out.sum().backward()
    same(*outputs)
    same([p.grad for p in remote.parameters()], [p.grad for p in local.parameters()])


def test_a_seed_gives_the_numbers_of_one_process(pair):
    def draw(first, second):
        torch.manual_seed(7)
        own = torch.Generator().manual_seed(1)
        x = torch.randn(5, device=first)
        drawn = [x, torch.randperm(9, device=second), torch.rand_like(x)]
        return [*drawn, x.clone().normal_(generator=own), torch.rand(2, generator=own)]

    for _ in range(2):
        same(draw(device(W0), device(W1)), draw("cpu", "cpu"))


def test_no_number_is_drawn_both_here_and_on_a_worker(pair):
    drawn = [torch.rand(50, device=where).double().cpu() for where in ("cpu", device(W0)) * 2]
    assert torch.cat(drawn).unique().numel() == 200
    assert torch.initial_seed() == 0


def test_the_default_type_holds_on_workers(pair):
    x = torch.tensor([16777217, 2])
    torch.set_default_dtype(torch.float64)
    try:
        same([to(x, W0) > 16777216.5, to(x, W0).sqrt()], [x > 16777216.5, x.sqrt()], 0)
        assert torch.ones(1, device=device(W0)).cpu().dtype == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_transformer_with_padding(pair):
    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    local, x = nn.TransformerEncoder(layer, 2).eval(), torch.randn(2, 3, 4)
    mask = torch.tensor([[False] * 3, [False, False, True]])
    with torch.no_grad():
        remote = to(copy.deepcopy(local), W0)(to(x, W0), src_key_padding_mask=to(mask, W0))
        same([remote[0], remote[1, :2]], [local(x[:1])[0], local(x[1:, :2])[0]])


def test_what_reads_memory_directly_does_not_crash(pair):
    x = to(torch.arange(8.0), W0)
    assert pickle.loads(pickle.dumps(x)).tolist() == list(range(8))
    same(*(torch.choose_qparams_optimized(it, 8, 2, 0.1, 8) for it in (x, x.cpu())))
    x.untyped_storage().byteswap(torch.float32)
    assert x.cpu().numpy().byteswap().tolist() == list(range(8))
    torch.accelerator.empty_cache()


def test_a_checkpoint_draws_the_same_numbers_again(pair):
    x = to(torch.ones(100), W0).requires_grad_()
    y = checkpoint(nn.functional.dropout, x, use_reentrant=False)
    y.sum().backward()
    same(x.grad, y.detach().cpu())


def test_a_state_dict_saves_loads_and_opens_anywhere(pair, tmp_path):
    local = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3))
    local[2].weight = local[0].weight
    remote = to(copy.deepcopy(local), W0)
    assert remote[2].weight is remote[0].weight
    torch.save(remote.state_dict(), tmp_path / "model.pt")
    loaded = torch.load(tmp_path / "model.pt")
    assert_close(loaded, local.state_dict())
    other = to(nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3)), W1)
    for state in (loaded, remote.state_dict(), torch.load(tmp_path / "model.pt", device(W0))):
        other[0].reset_parameters()
        other.load_state_dict(state)
        same(other.state_dict(), local.state_dict())
    same(copy.deepcopy(remote).state_dict(), local.state_dict())
    assert_close(remote.cpu().state_dict(), local.state_dict())
    torch.save(to(torch.arange(4), W1)[1:], buffer := io.BytesIO())
    assert torch.load(io.BytesIO(buffer.getvalue())).tolist() == [1, 2, 3]


def test_a_local_tensor_can_be_written_from_remote_ones(pair):
    x = torch.zeros(3)
    x += to(torch.ones(3), W0)
    x[to(torch.tensor([1]), W1)] = 5
    assert_close(x, torch.tensor([1.0, 5, 1]))


def test_wrong_shapes_raise_at_once_and_harm_nothing(pair):
    x = to(torch.ones(2, 3), W0)
    with pytest.raises(plait.OpError, match=r"aten::mm.*cannot be multiplied \(2x3 and 2x3\)"):
        x @ x
    with pytest.raises(plait.OpError, match="must match"):
        x.add_(torch.ones(5))
    assert x.sum().item() == 6


def test_a_late_error_names_its_line_and_reaches_every_view(pair):
    x = to(torch.zeros(4), W0)
    view = x[2:]
    line = sys._getframe().f_lineno + 1
    x += to(torch.ones(4), W1).index_select(0, torch.tensor([0, 1, 2, 9]))
    with pytest.raises(
        plait.OpError, match=rf"{W1}.*remote.py:{line}.*index_select.*range"
    ) as info:
        view.cpu()
    assert info.value.task == W1
    x.copy_(torch.arange(4))
    assert view.tolist() == [2, 3]
    x.index_add_(0, torch.tensor([9]), torch.ones(1))
    assert x.zero_().tolist() == [0] * 4


def test_what_a_worker_must_not_or_cannot_do_is_refused(pair, tmp_path):
    (tmp_path / "secret").write_bytes(bytes(16))
    with pytest.raises(plait.OpError, match="refuses ops that reach the file system"):
        torch.from_file(str(tmp_path / "secret"), size=4, device=device(W0)).cpu()
    with pytest.raises(plait.OpError, match="sparse"):
        to(torch.eye(2), W0).to_sparse()
    with pytest.raises(plait.ArgumentError, match=r"no device .*task:7.*, only"):
        to(torch.ones(1), "/job:worker/task:7")
    with pytest.raises(plait.ArgumentError, match="not list"):
        to([1], W0)


def call_of(name, rest=b"", release=None):
    release = release or map(int, re.findall(r"\d+", torch.__version__)[:3])
    call = struct.pack(f"<3HI{len(name)}sIB", *release, len(name), name.encode(), 0, 6) + rest
    return plait.ops.run("aten", plait.tensor([0] * 8, "uint8"), call=call, outputs=1)


def test_a_worker_checks_the_release_and_the_call(pair):
    with pytest.raises(plait.MismatchError, match=r"has PyTorch 2.* and the client 1.2.3"):
        call_of("aten::neg", release=(1, 2, 3)).wait()
    tensor = struct.pack("<BIBq BI BBI3q", 1, 1, 1, 0, 7, 0, 6, 0, 1, 0, 3, 1)
    for name, rest, why in [
        ("aten::nothing", b"", "no such op"),
        ("c10d::barrier", b"", "only ATen's"),
        ("aten::neg", tensor, "does not fit its storage of 8 bytes"),
        *(("aten::neg", tensor[:n], "malformed") for n in range(len(tensor))),
    ]:
        with pytest.raises(plait.OpError, match=why):
            call_of(name, rest).wait()


def test_a_worker_without_pytorch_says_so(pair, monkeypatch, tmp_path):
    python = tmp_path / "python"
    hide = "import sys; sys.modules['torch'] = None"
    python.write_text(f'#!/bin/sh\nexec {sys.executable} -c "{hide}\n$2"\n')
    python.chmod(0o755)
    for path, why in ((python, "PyTorch is not installed"), (tmp_path / "none", "cannot run")):
        monkeypatch.setenv("PLAIT_PYTHON", str(path))
        with plait.local_cluster(worker=1):
            with pytest.raises(plait.Error, match=f"{W0}.*cannot run PyTorch's ops: {why}"):
                (to(torch.ones(1), W0) + 1).cpu()
            assert float(plait.tensor(1.0) + 1) == 2


def test_workers_run_no_python(pair):
    (to(torch.ones(1), W0) + 1).cpu()
    with open(f"/proc/{pair.stats()[W0]['pid']}/maps") as maps:
        libraries = maps.read()
    assert "libtorch_cpu" in libraries
    assert not re.search("libtorch_python|libpython", libraries)


def test_tensors_of_a_closed_cluster_raise(pair):
    before = to(torch.ones(3), W1)
    with plait.in_process(worker=1):
        torch.manual_seed(3)
        old = torch.rand(3, device=device(W0))
        torch.manual_seed(3)
        same(old, torch.rand(3))
        with torch.no_grad():
            same(old + before, old.cpu() + 1)
    with pytest.raises(plait.Error, match="closed"):
        (old + 1).cpu()
    assert torch.rand(3, device=device(W0)).isfinite().all()


def test_threads_share_the_workers(pair):
    totals = {}

    def work(number):
        w = to(torch.full((3,), float(number)), (W0, W1)[number % 2]).requires_grad_()
        for _ in range(100):
            (w * w + torch.rand_like(w)).sum().backward()
        totals[number] = w.grad.tolist()

    threads = [threading.Thread(target=work, args=(n,)) for n in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert totals == {n: [200 * n] * 3 for n in range(4)}


def test_ctrl_c_ends_a_wait(pair):
    x = to(torch.ones(1), W0)
    with frozen(pair):
        timer = threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT))
        with pytest.raises(KeyboardInterrupt):  # noqa: PT012
            timer.start()
            (x + 1).item()
    assert x.item() == 1


def test_a_program_may_train_locally_first_and_exit_with_tensors_alive():
    code = (
        "import torch, plait.torch\n"
        "torch.ones(1, requires_grad=True).sum().backward()\n"
        "cluster = plait.local_cluster(worker=2)\n"
        "w = plait.torch.to(torch.ones(1), '/task:1').requires_grad_()\n"
        "(w * 2).sum().backward()\n"
        "print(w.grad.item())"
    )
    outcome = run(sys.executable, "-I", "-c", code)
    assert (outcome.code, outcome.out, outcome.err) == (0, "2.0\n", "")


@pytest.mark.parametrize("threads", ["1", "6"])
def test_a_row_times_a_large_matrix_in_any_layout(monkeypatch, threads):
    monkeypatch.setenv("OMP_NUM_THREADS", threads)
    with plait.local_cluster(worker=1):
        for depth, width in [(512, 517), (528, 1001), (513, 600), (1 << 18, 1), (16, 20_003)]:
            row, bias = torch.randint(-4, 5, (1, depth)).float(), torch.arange(width).float()
            whole = torch.randint(-4, 5, (2 * depth * width + 1,)).float()
            for view in (
                lambda it: it[1 : depth * width + 1].view(depth, width),  # noqa: B023
                lambda it: it[: depth * width].view(width, depth).t(),  # noqa: B023
                lambda it: it[1:].view(depth, 2 * width)[:, width:],  # noqa: B023
                lambda it: it[1:].view(depth, 2 * width)[:, ::2],  # noqa: B023
            ):
                matrix = view(plait.torch.to(whole, W0))
                assert (row @ matrix).cpu().equal(row @ view(whole))
                for factors in ({}, {"alpha": 2}, {"beta": 0}):
                    expected = torch.addmm(bias, row, view(whole), **factors)
                    assert torch.addmm(bias, row, matrix, **factors).cpu().equal(expected)
