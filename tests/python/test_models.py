"""Whole models on workers: the examples, loading, and losing a worker."""

import copy
import json
import os
import runpy
import signal
import sys

import huggingface_hub
import pytest
import torch
import transformers
from safetensors.torch import save_file
from torch import nn

import plait
from jobs import ROOT, run
from plait.torch import device_of, function, load, to
from torch_workers import same
from workers import W0, W1

GPT2 = transformers.GPT2Config(
    n_layer=2, n_embd=32, n_head=2, vocab_size=100, initializer_range=0.5
)
SPLIT = {"transformer": W0, "transformer.h.1": W1, "transformer.ln_f": W1, "lm_head": W1}
MODELS = {
    "split_generation": ["distilbert/distilgpt2"],
    "split_encoders": ["microsoft/resnet-18", "sentence-transformers/all-MiniLM-L6-v2"],
    "split_fine_tuning": ["distilbert/distilgpt2"],
}


@pytest.mark.parametrize("weights", ["random", "downloaded"])
@pytest.mark.parametrize("name", MODELS)
def test_the_examples_match_one_process(name, weights, monkeypatch, capsys):
    for model in MODELS[name] if weights == "downloaded" else ():
        try:
            huggingface_hub.hf_hub_download(model, "model.safetensors")
        except OSError as error:
            pytest.skip(f"{model} cannot be downloaded: {error}")
    monkeypatch.setattr(sys, "argv", [name, *["--random"][: weights == "random"]])
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
    assert capsys.readouterr().out.count("as in one process") >= 2


def generate(model, tokens=8, **options):
    prompt = torch.tensor([[5, 6, 7], [0, 8, 9]])
    lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens, "pad_token_id": 0}
    return model.generate(prompt, attention_mask=(prompt > 0).long(), **lengths, **options)


def test_the_cache_stays_on_the_workers(pair):
    local = transformers.GPT2LMHeadModel(GPT2).eval()
    fast = function(copy.deepcopy(local), SPLIT)
    result = generate(fast, 50, return_dict_in_generate=True)
    same(result.sequences, generate(local, 50))
    assert fast.traces <= 3
    homes = [device_of(layer.keys) for layer in result.past_key_values.layers]
    assert homes == [f"{task}/device:CPU:0" for task in (W0, W1)]
    same(generate(fast, num_beams=2), generate(local, num_beams=2))


def test_a_llama_with_a_sliding_window_generates_the_same(pair):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "vocab_size": 50}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "sliding_window": 64}
    config = transformers.MistralConfig(**sizes, **heads, initializer_range=0.5)
    local = transformers.MistralForCausalLM(config).eval()
    fast = function(copy.deepcopy(local), "auto")
    same(generate(fast, 12), generate(local, 12))
    assert fast.traces <= 3


def test_a_llama_follows_its_arguments_and_its_config(pair):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "vocab_size": 50}
    local = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_attention_heads=2))
    fast, tokens = function(copy.deepcopy(local), "auto"), torch.arange(6)[None]
    with torch.no_grad():
        for keep in (2, 3, 4, 2):
            same(*(it(tokens, logits_to_keep=keep).logits for it in (fast, local)))
        assert fast.traces == 2
        assert fast(tokens).hidden_states is None
        for model in (fast, local):
            model.config.output_hidden_states = True
        for _ in range(3):
            same(fast(tokens).hidden_states, local(tokens).hidden_states)
        assert "partitions 2" in fast.explain(tokens)


@pytest.mark.parametrize("partitioned", [True, False])
def test_a_worker_killed_in_generation_is_named_and_the_client_goes_on(partitioned):
    local = transformers.GPT2LMHeadModel(GPT2).eval()
    with plait.local_cluster(worker=2) as cluster:
        model, pid = copy.deepcopy(local), cluster.stats()[W1]["pid"]
        fast = function(model, SPLIT)

        def kill(tokens, scores):
            if tokens.shape[1] == 6:
                os.kill(pid, signal.SIGKILL)
            return scores

        with pytest.raises(plait.PeerError, match=rf"{W1} \(host .*, pid {pid}\) was lost") as info:
            generate(fast if partitioned else model, 20, logits_processor=[kill])
        assert info.value.task == W1
        same(generate(to(copy.deepcopy(local), W0)), generate(local))


def hollow(config=GPT2):
    with torch.device("meta"):
        return transformers.GPT2LMHeadModel(config).eval()


def test_a_model_on_the_meta_device_loads_from_shards(pair, tmp_path, capsys):
    local = transformers.GPT2LMHeadModel(GPT2).eval()
    local.transformer.save_pretrained(tmp_path, max_shard_size="20KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    capsys.readouterr()
    model = load(hollow(), tmp_path, SPLIT)
    assert "loading: 100%" in capsys.readouterr().err
    same(model.state_dict(), local.state_dict())
    assert device_of(model.transformer.ln_f.weight).startswith(W1)
    halved = load(to(hollow().half(), W0), tmp_path, progress=False)
    same(halved.state_dict(), local.half().state_dict())


def test_names_that_transformers_changes_on_saving_are_found(pair, tmp_path):
    sizes = {"hidden_size": 12, "intermediate_size": 12, "num_hidden_layers": 1, "image_size": 32}
    local = transformers.ViTModel(transformers.ViTConfig(**sizes))
    local.save_pretrained(tmp_path)
    with torch.device("meta"):
        model = transformers.ViTModel(local.config)
    same(load(model, tmp_path, "auto").state_dict(), local.state_dict())


def test_loading_holds_one_tensor_at_a_time(tmp_path):
    save_file({f"{n}.weight": torch.ones(2048, 4096) for n in range(8)}, tmp_path / "w.safetensors")
    code = f"""
import re, torch, plait.torch
def peak(): return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10
with plait.local_cluster(worker=2) as cluster:
    import safetensors, tqdm.auto
    model = torch.nn.Sequential(*(torch.nn.Linear(4096, 2048, False, "meta") for _ in range(8)))
    plait.torch.device("")
    before = peak()
    plait.torch.load(model, {str(tmp_path)!r}, "auto")
    print([peak() - before, *(row["live_bytes"] for row in cluster.stats().values())])
"""
    outcome = run(sys.executable, "-I", "-c", code)
    growth, *held = json.loads(outcome.out or outcome.err)
    assert held == [128 << 20] * 2
    assert growth < 2 * (32 << 20)


def test_what_cannot_be_loaded_is_refused_before_anything_changes(pair, tmp_path):
    file = tmp_path / "w.safetensors"
    layer = nn.Linear(2, 2, device="meta")
    for stored, why in [
        ({"weight": torch.ones(2, 2)}, "lacks bias"),
        ({"weight": torch.ones(2, 3)}, r"weight has the shape \(2, 2\), but \(2, 3\)"),
    ]:
        save_file(stored, file)
        with pytest.raises(plait.ArgumentError, match=why):
            load(layer, file, W0)
    save_file({"weight": torch.ones(2, 2), "bias": torch.ones(2)}, file)
    layer.register_buffer("positions", torch.ones(2, device="meta"), persistent=False)
    with pytest.raises(plait.ArgumentError, match="positions are never saved"):
        load(layer, file, W0)
    file.write_bytes(file.read_bytes()[:-1])
    for path in (file, tmp_path / "none", tmp_path / "none.json"):
        with pytest.raises(plait.ArgumentError, match=f"cannot read {path}"):
            load(layer, path, W0)
    assert layer.weight.is_meta
    for unloaded in (to(layer, W0), function(layer), layer.bias.data.mul_):
        with pytest.raises(plait.Error, match=r"meta device has no values: use plait.torch.load"):
            unloaded(torch.ones(2))


FLOAT8 = torch.float8_e4m3fn


def load_layer(folder, stored, dtype=torch.float32, shape=None):
    save_file(stored, folder / "w.safetensors")
    layer = nn.Linear(*reversed(shape or stored["0.weight"].shape), False, "meta", dtype)
    return load(nn.Sequential(layer), folder, W0, progress=False)[0]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("dtype", "name", "shape", "counts", "blocks", "declared"),
    [
        (FLOAT8, "weight_scale_inv", (4, 6), (1, 1), (4, 6), False),
        (FLOAT8, "weight_scale_inv", (4, 6), (2, 2), (2, 3), False),
        (FLOAT8, "weight_scale_inv", (256, 301), (2, 3), (128, 128), False),
        (FLOAT8, "weight_scale_inv", (200, 6), (2, 2), (128, 4), True),
        (torch.float8_e5m2, "scale_weight", (4, 6), (), (4, 6), False),
        (torch.int8, "weight_scale", (4, 4), (4,), (1, 4), False),
        (torch.int8, "weight_scale", (4, 6), (4, 2), (1, 3), False),
    ],
)
def test_scaled_weights_load_to_their_values(
    pair, tmp_path, dtype, name, shape, counts, blocks, declared
):
    weight, scales = torch.randint(-100, 100, shape).to(dtype), torch.rand(counts) / 100
    if declared:
        config = {"quantization_config": {"weight_block_size": blocks}}
        (tmp_path / "config.json").write_text(json.dumps(config))
    spread = torch.kron(scales.reshape(-(-shape[0] // blocks[0]), -1), torch.ones(blocks))
    expected = weight.float() * spread[: shape[0], : shape[1]]
    for kind in (torch.float32, torch.bfloat16):
        layer = load_layer(tmp_path, {"0.weight": weight, f"0.{name}": scales}, kind)
        same(layer.weight, expected.to(kind), 0)


@pytest.mark.parametrize(
    ("dtype", "shape", "others", "why"),
    [
        (FLOAT8, (200, 4), {"0.weight_scale_inv": (2, 1)}, "weight_block_size"),
        (FLOAT8, (200, 4), {"0.weight_scale": (3, 3, 3)}, "not clear how"),
        (FLOAT8, (200, 4), {"scales.0": ()}, "what scales.0 does"),
        (torch.int8, (200, 4), {"0.SCB": (200,)}, "what 0.SCB does"),
        (torch.int8, (200, 4), {"0.weight_scale": (), "0.weight_zero_point": ()}, "zero_point"),
        (torch.uint8, (200, 4), {"0.weight_scale": ()}, "cannot apply 0.weight_scale"),
        (torch.uint8, (400, 1), {"0.weight.absmax": (13,)}, "packed"),
    ],
)
def test_other_quantized_weights_are_refused(pair, tmp_path, dtype, shape, others, why):
    stored = {name: torch.ones(size) for name, size in others.items()}
    stored["0.weight"] = torch.ones(shape).to(dtype)
    with pytest.raises(plait.ArgumentError, match=rf"0.weight .*{why}.*equantize"):
        load_layer(tmp_path, stored, shape=(200, 4))


def test_a_module_with_scales_of_its_own_gets_the_stored_values(pair, tmp_path):
    stored = {"weight": torch.full((2, 2), 3.0).to(FLOAT8), "weight_scale": torch.tensor(0.5)}
    save_file(stored, tmp_path / "w.safetensors")
    layer = nn.Linear(2, 2, False)
    layer.weight_scale = nn.Buffer(torch.ones(()))
    same(load(layer, tmp_path, W0).state_dict(), {k: v.float() for k, v in stored.items()})


def test_stored_tensors_that_are_not_used_are_reported(pair, tmp_path):
    stored = {name: torch.ones(2, 2) for name in ("0.weight", "0.bias", "1.weight")}
    with pytest.warns(UserWarning, match="Sequential does not use: 0.bias, 1.weight") as caught:
        same(load_layer(tmp_path, stored).weight, stored["0.weight"])
    assert caught[0].filename == __file__
    tied = nn.Sequential(nn.Linear(2, 2, False), nn.Linear(2, 2, False))
    tied[1].weight = tied[0].weight
    with pytest.warns(UserWarning, match=r"does not use: 0.bias\. "):
        load(tied, tmp_path, W0)
    save_file(stored | {"1.weight": torch.zeros(2, 2)}, tmp_path / "w.safetensors")
    with pytest.raises(plait.ArgumentError, match=r"0.weight and 1.weight differ.*ties them"):
        load(tied, tmp_path, W0)


def grouped(*schemes):
    return {"config_groups": {f"group_{n}": {"weights": it} for n, it in enumerate(schemes)}}


BLOCK_CONFIGS = [
    (grouped({"block_structure": [64, 64]}), None),
    (grouped({"block_structure": "64x64"}, {"block_structure": [16, 16]}, None), None),
    ({}, "not clear how"),
    (grouped({"group_size": "all"}), "group_size as .*'all'"),
    (grouped({"block_structure": [64, 64]}, {"block_structure": [48, 64]}), "not clear how"),
    ({"weight_block_size": "x"}, "weight_block_size as 'x'"),
    (grouped({"block_structure": [64, 0]}), r"block_structure as \[64, 0\]"),
]


def test_the_size_of_a_block_is_declared_or_clear(pair, tmp_path):
    for config, why in BLOCK_CONFIGS:
        (tmp_path / "config.json").write_text(json.dumps({"quantization_config": config}))
        scales = torch.tensor([[1.0, 2], [3, 4]])
        stored = {"0.weight": torch.ones(96, 128).to(FLOAT8), "0.weight_scale": scales}
        if why:
            with pytest.raises(plait.ArgumentError, match=why):
                load_layer(tmp_path, stored)
        else:
            same(load_layer(tmp_path, stored).weight, torch.kron(scales, torch.ones(64, 64))[:96])


@pytest.mark.filterwarnings("error")
def test_tied_weights_need_the_same_scales(pair, tmp_path):
    tied = nn.Sequential(nn.Linear(2, 2, False), nn.Linear(2, 2, False))
    tied[1].weight = tied[0].weight
    stored = {f"{n}.weight": torch.ones(2, 2).to(FLOAT8) for n in (0, 1)}
    stored["0.weight_scale"] = torch.tensor(2.0)
    for other in ({"1.weight_scale": torch.tensor(5.0)}, {}):
        save_file(stored | other, tmp_path / "w.safetensors")
        with pytest.raises(plait.ArgumentError, match=r"differ in their scales.*ties them"):
            load(tied, tmp_path, W0, progress=False)
    save_file(stored | {"1.weight_scale": torch.tensor(2.0)}, tmp_path / "w.safetensors")
    same(load(tied, tmp_path, W0, progress=False)[1].weight, torch.full((2, 2), 2.0))
