"""What the manual says of PyTorch's models on workers, where no other test holds it."""

import copy
import json
import os
import threading
import warnings

import huggingface_hub
import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import save_file
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import plait.torch
from plait.torch import device, device_of, function, load, pipelined_backward, to
from servers import rows_of
from torch_workers import Of, frozen, same
from workers import W0, W1

op_by_op = pytest.mark.filterwarnings("ignore:.*runs op by op")


def task_of(tensor):
    return device_of(tensor).partition("/device")[0]


def test_an_op_goes_to_what_it_writes_or_to_its_weights_or_to_its_largest_input(pair):
    small, large = to(torch.ones(1, 2), W0), to(torch.ones(100, 2), W1)
    layer = nn.Linear(2, 1)
    optimizer = torch.optim.SGD(layer.parameters(), lr=1)
    to(layer, W0)
    results = small + large, layer(large), torch.sum(large, 0, True, out=small)
    assert [task_of(it) for it in results] == [W1, W0, W0]
    before = layer.bias.item()
    results[1].sum().backward()
    optimizer.step()
    assert layer.bias.item() == pytest.approx(before - 100)


def test_a_local_random_op_does_not_wait_and_a_failed_one_spoils_no_later_one(pair):
    with frozen(pair):
        torch.rand(3, device=device(W0))
        assert torch.rand(3).is_cpu
    with pytest.raises(plait.OpError):
        torch.bernoulli(to(torch.tensor([2.0]), W0)).cpu()
    assert torch.rand(3, device=device(W1)).cpu().unique().numel() == 3


def test_no_gradient_flows_through_a_handle(pair):
    x = to(torch.ones(2), W0).requires_grad_()
    assert not plait.torch.from_handle(plait.torch.to_handle(x * 2)).requires_grad


def test_sparse_gradients_take_few_ops_and_a_partitioned_module_warns_of_them(pair):
    fast = function(nn.Embedding(5, 2, sparse=True), W0)
    with pytest.warns(UserWarning, match="op by op.*sparse gradients"):
        [fast(torch.tensor([1])).sum().backward() for _ in range(3)]
    with pytest.raises((plait.Error, NotImplementedError)):
        fast.weight.grad.sin().cpu()


@pytest.mark.filterwarnings("ignore")
def test_nested_and_quantized_tensors_are_refused(pair):
    x = to(torch.ones(2), W0)
    for make in (
        lambda: torch.quantize_per_tensor(x, 0.1, 0, torch.qint8),
        lambda: torch.nested.nested_tensor([x, x[:1]]),
    ):
        with pytest.raises((plait.Error, RuntimeError)):
            make().cpu()


def test_where_submodules_go_that_are_not_named(pair):
    def layers(count):
        return [nn.Linear(4, 4, bias=False) for _ in range(count)]

    def tasks(module, devices):
        return [task_of(it) for it in function(module, devices).parameters()]

    model = nn.Sequential(nn.Sequential(*layers(3)), *layers(3))
    to(model[2], W1)
    assert tasks(model, {"0": W0, "0.1": W1}) == [W0, W1, W0, W0, W1, W1]
    # A table is no work, and so leaves room for one more layer on its stage.
    assert tasks(nn.Sequential(nn.Embedding(8, 4), *layers(4)), "auto") == [W0] * 3 + [W1] * 2
    assert tasks(nn.Sequential(nn.Linear(8, 4, False), *layers(4)), "auto") == [W0] * 2 + [W1] * 3


def test_a_setting_makes_another_capture_in_which_the_module_is_compiling(pair):
    fast = function(Of(lambda _, x, word: x + torch.compiler.is_compiling()), W0)
    x = torch.zeros(1)
    assert fast(x, "a").item() == 1
    fast(x, "b")
    backends, threads = torch.backends, torch.get_num_threads()
    for count, (write, values) in enumerate(
        [
            (torch._C._set_cudnn_enabled, (False, True)),
            (backends.cuda.enable_flash_sdp, (False, True)),
            (torch.set_anomaly_enabled, (True, False)),
            (torch.set_num_threads, (threads + 1, threads)),
        ],
        3,
    ):
        write(values[0])
        try:
            fast(x, "a")
        finally:
            write(values[1])
        assert fast.traces == count


def test_a_module_keeps_its_64_latest_captures(pair):
    fast, x = function(Of(lambda _, x, word: x), W0), torch.ones(1)
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        for n in [*range(65), 1]:
            fast(x, str(n))
        assert fast.traces == 65
        fast(x, "0")
        assert fast.traces == 66


@op_by_op
def test_files_and_state_above_the_limits_make_a_module_run_op_by_op(pair, tmp_path):
    x = torch.ones(1)
    for more in (0, 1):
        for data in (np.zeros((16 << 20) + more, "uint8"), [0] * (262_144 + more)):
            fast = function(Of(lambda self, x: x + int(self.data[0]), data=data), W0)
            assert ("op by op" in fast.explain(x)) == more, type(data)

    def reads(_, x):
        with open(path) as file:
            return x * int(file.read())

    fast, path = function(Of(reads), W0), str(tmp_path / "factor")
    for n in range(3):
        (tmp_path / "factor").write_text(str(n))
        assert (fast(x).item(), fast(x).is_cpu) == (n, True)


@pytest.mark.filterwarnings("error")
def test_a_mode_that_sees_each_op_gives_no_warning(pair):
    fast = function(nn.Linear(2, 2), W0)
    with FlopCounterMode(display=False):
        for _ in range(3):
            fast(torch.ones(1, 2))
    assert fast.traces == 0


def test_ops_without_a_rule_or_from_outside_aten_and_a_mask_that_is_examined_are_refused(pair):
    library = torch.library.Library("plait_tests", "FRAGMENT")
    library.define("twice(Tensor x) -> Tensor")
    library.impl("twice", lambda x: x * 2, "CompositeExplicitAutograd")
    x = torch.ones(2, 2)
    for body in (lambda _, x: torch.geqrf(x), lambda _, x: torch.ops.plait_tests.twice(x)):
        with pytest.raises(plait.TraceError):
            function(Of(body), W0)(x)
    decoder = nn.TransformerDecoder(nn.TransformerDecoderLayer(2, 1, 2), 1).eval()
    fast, mask = function(decoder, W0), nn.Transformer.generate_square_subsequent_mask(2)
    with torch.no_grad():
        with pytest.raises(plait.TraceError):
            fast(x, x, mask)
        assert fast(x, x, mask, tgt_is_causal=True).cpu().shape == (2, 2)


def test_micro_batches_count_by_their_rows_and_have_masks_of_their_own(pair):
    local, x = nn.Linear(2, 1), torch.randn(7, 2)
    model = to(copy.deepcopy(local), W0)
    pipelined_backward(model, lambda x: model(x).square().mean(), x, micro_batches=3)
    local(x).square().mean().backward()
    same(model.weight.grad, local.weight.grad)

    def masks(run):
        torch.manual_seed(1)
        seen = []
        run(lambda x: seen.append(nn.functional.dropout(x * model.bias)) or seen[-1].mean())
        return (torch.cat(seen) != 0).tolist()

    x = torch.ones(4, 50)
    first, again = (masks(lambda f: pipelined_backward(model, f, x)) for _ in range(2))
    assert first == again != masks(lambda f: f(x))
    assert len(set(map(tuple, first))) == 4


def test_a_name_and_a_revision_are_fetched_and_the_model_may_be_left_whole(
    pair, tmp_path, monkeypatch
):
    def download(name, revision, **_):
        return {("some/model", "second"): tmp_path}[name, revision]

    config = transformers.GPT2Config(n_layer=1, n_embd=4, n_head=1, vocab_size=9)
    (local := transformers.GPT2LMHeadModel(config)).save_pretrained(tmp_path)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    for options in ({}, {"partitioned": False}):
        model = plait.torch.from_pretrained("some/model", revision="second", **options)
        same(model.state_dict(), local.state_dict())
        assert hasattr(model, "explain") == (not options)


def test_load_takes_an_index_and_the_size_of_a_group(pair, tmp_path):
    stored = {"weight": torch.ones(2, 96, dtype=torch.int8), "weight_scale": torch.rand(2, 2)}
    save_file(stored, tmp_path / "part.safetensors")
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": dict.fromkeys(stored, "part.safetensors")}))
    config = {"config_groups": {"all": {"weights": {"group_size": 64}}}}
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": config}))
    layer = load(nn.Linear(96, 2, False, "meta"), index, W0, progress=False)
    same(layer.weight, stored["weight_scale"].repeat_interleave(64, 1)[:, :96])


def test_a_buffer_of_up_to_1_mib_survives_a_bad_batch_and_loading_heals_a_larger_one(pair):
    buffers = {"small": torch.zeros(1 << 18), "large": torch.zeros((1 << 18) + 1)}
    model = Of(None, table=nn.Embedding(3, 1), **{n: nn.Buffer(it) for n, it in buffers.items()})
    state = copy.deepcopy(model.state_dict())
    optimizer = torch.optim.SGD(to(model, W0).parameters(), lr=1)
    loss = model.table(torch.tensor([3])).sum()
    for buffer in model.buffers():
        buffer.add_(loss.detach())
    loss.backward()
    with pytest.raises(plait.OpError, match="out of range"):
        optimizer.step()
    assert model.small.sum().item() == 0
    with pytest.raises(plait.OpError, match="out of range"):
        model.large.cpu()
    model.load_state_dict(state)
    same(model.state_dict(), state)


def test_what_the_first_remote_device_changes_in_pytorch(pair):
    x, threads = to(torch.ones(1), W0).requires_grad_(), []
    x.register_hook(lambda _: threads.append(threading.current_thread()))
    (x * 2).sum().backward()
    assert threads == [threading.current_thread()]
    assert torch.accelerator.current_accelerator().type == "plait"
    assert not torch.accelerator.is_available()


def test_a_process_uses_127_devices_at_once(pair):
    indices = {device(task).index for task in (W0, W1)}
    with plait.in_process(devices=128) as cluster:
        with pytest.raises(plait.ArgumentError, match="at most 127 devices"):
            indices.update(device(name).index for name in cluster.devices)
        assert max(indices) == 126


@pytest.mark.parametrize(
    ("given", "spins"),
    [({}, "10000"), ({"GOMP_SPINCOUNT": "5"}, "5"), ({"OMP_WAIT_POLICY": "active"}, "")],
)
def test_a_worker_limits_how_long_idle_threads_spin(tmp_path, monkeypatch, given, spins):
    python = tmp_path / "python"
    python.write_text(f'#!/bin/sh\nprintf %s "$GOMP_SPINCOUNT" > {tmp_path}/seen\nexit 1\n')
    python.chmod(0o755)
    for name in ("GOMP_SPINCOUNT", "OMP_WAIT_POLICY"):
        monkeypatch.delenv(name, raising=False)
    for name, value in {**given, "PLAIT_PYTHON": str(python)}.items():
        monkeypatch.setenv(name, value)
    with plait.local_cluster(worker=1), pytest.raises(plait.Error, match="cannot run PyTorch"):
        (to(torch.ones(1), W0) + 1).cpu()
    assert (tmp_path / "seen").read_text() == spins


def test_omp_num_threads_sets_the_threads_of_each_device(monkeypatch):
    def threads():
        return len(os.listdir(f"/proc/{cluster.stats()[W0]['pid']}/task"))

    monkeypatch.setenv("OMP_NUM_THREADS", "41")
    monkeypatch.setenv("OMP_WAIT_POLICY", "passive")
    monkeypatch.setenv("MKL_DYNAMIC", "false")  # Otherwise PyTorch takes no more than the cores.
    with plait.local_cluster(worker=1, devices=2) as cluster:
        before = threads()
        for name in cluster.devices:
            torch.ones(1 << 21, device=device(name)).neg_()[0].item()
        assert (threads() - before + 20) // 40 == 2


def test_the_modules_of_a_table_need_only_its_servers_and_no_backward_pass_waits(stack):
    pair = stack.enter_context(plait.local_cluster(worker=2))
    table = plait.Table("t", 2, lr=1, init_scale=0, devices=W1)
    model = nn.Sequential(plait.torch.Embedding(table), plait.torch.EmbeddingBags({"x": table}))
    assert list(model.parameters()) == []
    model.requires_grad_(False).bfloat16()
    with frozen(pair, W0):
        rows = model[0](torch.tensor([1]))
    with frozen(pair):
        (rows.sum() * 8).backward()
    assert rows.dtype == torch.bfloat16
    np.testing.assert_array_equal(rows_of(table, [1]), np.full((1, 2), -8, "float32"), strict=True)
