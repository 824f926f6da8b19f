"""Split models under Transformers' tools, against the same in one process."""

import copy
import sys

import accelerate
import pytest
import torch
import transformers
from torch import nn

import plait
from jobs import run, script_for
from plait.torch import device_of, from_pretrained, function, load, pipelined_backward
from test_models import GPT2, SPLIT
from test_traces import Timeline
from torch_workers import Of, frozen, mlp, same
from workers import W0, W1

BOTH_WAYS = pytest.mark.parametrize("partitioned", [False, True], ids=["remote", "partitioned"])
BERT = transformers.BertConfig(
    vocab_size=20, hidden_size=16, num_hidden_layers=2, num_attention_heads=2, intermediate_size=16
)
T5 = transformers.T5Config(
    vocab_size=50, d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2, decoder_start_token_id=0
)
TOKENS = torch.randint(1, 100, (16, 6), generator=torch.Generator().manual_seed(0))


def gpt2():
    return transformers.GPT2LMHeadModel(copy.deepcopy(GPT2))  # Trainer changes the configuration.


def spread(local, partitioned, devices=SPLIT):
    fast = function(model := copy.deepcopy(local), devices)
    return fast if partitioned else model


def is_on_workers(model):
    return all(map(device_of, model.parameters()))


def gradients(model):
    return [it.grad for it in model.parameters()]


def train(model, folder, resume=None, **options):
    arguments = transformers.TrainingArguments(
        folder, 4, max_steps=4, save_steps=2, eval_steps=2, eval_strategy="steps", logging_steps=1,
        gradient_accumulation_steps=2, learning_rate=1e-3, adam_epsilon=1e-4, use_cpu=True,
        report_to=[], disable_tqdm=True, **options,
    )  # fmt: skip
    rows = [{"input_ids": it, "labels": it} for it in TOKENS]
    trainer = transformers.Trainer(
        model, arguments, train_dataset=rows, eval_dataset=rows[:5],
        compute_metrics=lambda it: {"mean": float(it.predictions.mean())},
    )  # fmt: skip
    trainer.train(resume)
    logged = ("loss", "eval_loss", "eval_mean")
    return [row[name] for row in trainer.state.log_history for name in logged if name in row]


@BOTH_WAYS
def test_trainer_trains_evaluates_saves_and_resumes_on_the_workers(pair, tmp_path, partitioned):
    local = gpt2()
    model, resumed = spread(local, partitioned), spread(local, partitioned)
    expected = train(local, tmp_path / "local")
    assert train(model, tmp_path / "remote") == pytest.approx(expected, abs=1e-3)
    assert train(resumed, tmp_path / "again", tmp_path / "remote/checkpoint-2") == pytest.approx(
        expected, abs=1e-3
    )
    saved = transformers.GPT2LMHeadModel.from_pretrained(tmp_path / "remote/checkpoint-4")
    for it in (model, resumed, saved):
        same(it.state_dict(), local.state_dict(), 1e-4)
    assert is_on_workers(model)
    assert is_on_workers(resumed)
    # Training and evaluation, and both again since the first save fills in the configuration.
    assert not partitioned or model.traces == 4
    assert not hasattr(model.cpu(), "hf_device_map")
    assert "hf_device_map" not in dir(model)


@BOTH_WAYS
def test_trainer_with_autocast_and_checkpoints(pair, tmp_path, partitioned):
    local = gpt2()
    model, options = spread(local, partitioned), {"bf16": True, "gradient_checkpointing": True}
    assert train(model, tmp_path / "remote", **options) == pytest.approx(
        train(local, tmp_path / "local", **options), abs=0.05
    )
    assert is_on_workers(model)


@BOTH_WAYS
def test_a_pipeline_leaves_the_model_on_the_workers(pair, partitioned):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "film"]
    tokenizer = transformers.BertTokenizer({word: n for n, word in enumerate(words)})
    for task, local, options in [
        (
            "text-classification",
            transformers.BertForSequenceClassification(BERT),
            {"batch_size": 2},
        ),
        (
            "text-generation",
            gpt2(),
            {"max_new_tokens": 3, "do_sample": False, "return_tensors": True},
        ),
    ]:
        model = spread(local.eval(), partitioned, "auto")
        results = [
            transformers.pipeline(task, model=it, tokenizer=tokenizer)(
                ["good film", "bad"], **options
            )
            for it in (model, local)
        ]
        assert is_on_workers(model)
        assert results[0] == [
            pytest.approx(it) if isinstance(it, dict) else it for it in results[1]
        ]


@BOTH_WAYS
@pytest.mark.parametrize("autocast", [False, True])
def test_checkpoints_with_dropout_give_the_gradients_of_one_process(pair, partitioned, autocast):
    local = gpt2()
    local.gradient_checkpointing_enable()
    model, draws = spread(local, partitioned), []
    for it in (model, local):
        torch.manual_seed(1)
        for tokens in TOKENS.chunk(2):
            with torch.autocast("cpu", enabled=autocast):
                loss = it(tokens, labels=tokens, use_cache=False).loss
            loss.backward()
        draws.append(torch.get_rng_state())
    same(gradients(model), gradients(local), 0.02 if autocast else 1e-4)
    assert draws[0].equal(draws[1])
    if partitioned:
        assert "op by op" not in model.explain(tokens, labels=tokens, use_cache=False)


@BOTH_WAYS
def test_assisted_generation(pair, partitioned):
    local = gpt2().eval()
    model, prompt = spread(local, partitioned), torch.tensor([[5, 6, 7, 5, 6, 7, 5, 6]])
    for help_from in ({"prompt_lookup_num_tokens": 3}, {"assistant_model": copy.deepcopy(local)}):
        options = {"max_new_tokens": 10, "pad_token_id": 0, **help_from}
        same(model.generate(prompt, **options), local.generate(prompt, **options))


@pytest.mark.parametrize("kind", ["gpt2", "t5"])
def test_tied_weights_load_into_an_empty_model(pair, tmp_path, kind):
    build = {
        "gpt2": gpt2,
        "t5": lambda: transformers.T5ForConditionalGeneration(T5),
    }[kind]
    (local := build().eval()).save_pretrained(tmp_path)
    with accelerate.init_empty_weights():
        empty = build().eval()
    for model in (load(empty, tmp_path, "auto"), from_pretrained(tmp_path)):
        assert model.lm_head.weight is model.get_input_embeddings().weight
        assert is_on_workers(model)
        same(
            model(TOKENS % 50, labels=TOKENS % 50).logits,
            local(TOKENS % 50, labels=TOKENS % 50).logits,
            1e-4,
        )


def test_a_new_head_is_initialized_and_the_rest_is_loaded(pair, tmp_path):
    (local := transformers.BertForSequenceClassification(BERT)).save_pretrained(tmp_path / "two")
    transformers.BertModel(BERT, add_pooling_layer=False).save_pretrained(tmp_path / "bare")
    with pytest.raises(plait.ArgumentError, match=r"classifier.weight has the shape \(3, 16\)"):
        from_pretrained(tmp_path / "two", num_labels=3)
    model = from_pretrained(tmp_path / "two", num_labels=3, new="classifier", partitioned=False)
    same(model.bert.state_dict(), local.bert.state_dict())
    assert 0.01 < model.classifier.weight.std() < 0.04
    assert is_on_workers(model)
    head = transformers.AutoModelForSequenceClassification
    with pytest.warns(UserWarning, match="no weights for bert.pooler.dense, classifier"):
        assert from_pretrained(tmp_path / "bare", head)(TOKENS % 20).logits.isfinite().all()
    for options, why in [
        ({"num_hidden_layers": 3}, "lacks bert.encoder.layer.2"),
        ({"layers": 3}, "no setting layers"),
        ({"new": ["clasifier"]}, 'did you mean "classifier"'),
    ]:
        with pytest.raises(plait.ArgumentError, match=why):
            from_pretrained(tmp_path / "two", **options)


def test_from_pretrained_holds_one_tensor_at_a_time(tmp_path):
    def body(folder):
        import resource

        with plait.local_cluster(worker=2):
            from_pretrained(f"{folder}/small")
            before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
            from_pretrained(f"{folder}/large")
            print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before >> 10)

    large = transformers.GPT2Config(n_layer=8, n_embd=768, vocab_size=100)  # 227 MiB, 9 at most.
    transformers.GPT2LMHeadModel(large).save_pretrained(tmp_path / "large")
    gpt2().save_pretrained(tmp_path / "small")
    outcome = run(sys.executable, "-c", script_for(body, str(tmp_path)))
    assert outcome.code == 0, outcome.err
    assert int(outcome.out) < 40


@BOTH_WAYS
def test_micro_batches_give_the_gradients_of_the_whole_batch(pair, partitioned):
    local = gpt2().eval()
    model = spread(local, partitioned)
    batch = {"input_ids": TOKENS[:7], "labels": TOKENS[:7].where(TOKENS[:7] > 40, -100)}
    batch["labels"][2:4] = -100
    (expected := local(**batch).loss).backward()

    def loss_of(part):
        return model(**part, use_cache=False).loss

    with pytest.raises(plait.ArgumentError, match="labels of -100"):
        pipelined_backward(model, loss_of, batch)
    loss = pipelined_backward(
        model, loss_of, batch, weight=lambda it: (it["labels"][:, 1:] >= 0).sum()
    )
    same([loss, *gradients(model)], [expected, *gradients(local)], 1e-4)
    for arguments, why in [((TOKENS, TOKENS[:3]), r"\[3, 16\] rows"), ((), "first axis")]:
        with pytest.raises(plait.ArgumentError, match=why):
            pipelined_backward(model, loss_of, *arguments)
    with pytest.raises(plait.ArgumentError, match="normalizes over the batch"):
        pipelined_backward(nn.Sequential(nn.BatchNorm1d(6)), loss_of, TOKENS)


def forward_of_large_weights(self, ids):
    rows = self.plain(ids) + self.padded(ids) + self.scaled(ids) + self.tied(ids)
    hidden = self.hooked(self.linear(rows).tanh() @ self.matrix)
    return (self.twice(self.twice(hidden)) @ self.tied.weight.T).square().mean()


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32])
def test_micro_batches_add_to_gradients_in_place_only_where_nothing_can_tell(pair, dtype):
    local = Of(
        forward_of_large_weights,
        **{name: nn.Embedding(100, 40) for name in ("plain", "tied")},
        padded=nn.Embedding(100, 40, padding_idx=int(TOKENS[5, 0])),
        scaled=nn.Embedding(100, 40, scale_grad_by_freq=True),
        **{name: nn.Linear(40, 40) for name in ("linear", "hooked", "twice")},
        matrix=nn.Parameter(torch.randn(40, 40) / 6),
    )
    model, ids = spread(local, True, {"": W0, "hooked": W1}), TOKENS[:8, :3].to(dtype).clone()
    ids[:, 2] = ids[:, 1]
    for it in (model, local):
        it.hooked.weight.register_hook(lambda gradient: gradient * 3)
    for part in ids.split(2):
        (local(part) / 4).backward()
    pipelined_backward(model, model, ids)  # The first op of each kind also runs on fake tensors.
    model.zero_grad()
    with torch.profiler.profile() as profile:
        pipelined_backward(model, model, ids)
    same(gradients(model), gradients(local), 1e-4)
    names = [event.name for event in profile.events()]
    assert [names.count(f"aten::{it}") for it in ("addmm_", "index_add_")] == [2 * 3, 3]

    # A pass that a hook starts, to get a gradient for itself, adds to none.
    def loss_of(part):
        def peek(_):
            with torch.enable_grad():
                peeked.extend(torch.autograd.grad(model(part), model.matrix))

        (loss := model(part)).register_hook(peek)
        return loss

    peeked = []
    pipelined_backward(model, loss_of, ids)
    same(sum(peeked) / 4, local.matrix.grad, 1e-4)
    same(gradients(model), [2 * it for it in gradients(local)], 1e-4)


def test_the_first_stage_goes_through_all_micro_batches_without_the_second(pair):
    model = nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.1)) for _ in range(2)))
    plait.torch.to(model[0], W0)
    plait.torch.to(model[1], W1)
    hidden = []

    def loss_of(x):
        hidden.append(model[0](x))
        return model[1](hidden[-1]).mean()

    pipelined_backward(model, loss_of, torch.ones(8, 4)).item()
    with frozen(pair, W1):
        pipelined_backward(model, loss_of, torch.ones(8, 4))
        assert [it.cpu().shape for it in hidden[4:]] == [(2, 4)] * 4


@BOTH_WAYS
@pytest.mark.parametrize("closure", [False, True])
def test_a_bad_batch_and_a_step_cost_neither_weights_nor_buffers(pair, partitioned, closure):
    local = nn.Sequential(nn.Embedding(10, 4), nn.BatchNorm1d(4), mlp())
    model = spread(local, partitioned, {"0": W0, "2": W1})
    for it in (model, local):
        optimizer = torch.optim.AdamW(it.parameters(), 0.01, eps=1e-3)

        def step(ids, it=it, optimizer=optimizer):
            def backward():
                optimizer.zero_grad()
                it(torch.tensor(ids)).square().sum().backward()

            optimizer.step(backward) if closure else (backward(), optimizer.step())

        step([1, 2, 3])
        with pytest.raises((plait.OpError, IndexError), match="index out of range"):
            step([1, 2, 10])
        step([4, 5, 6])
    for it in (model, local):
        del it[1].num_batches_tracked  # Its op does not need the batch.
    same(model.state_dict(), local.state_dict(), 1e-4)


@BOTH_WAYS
def test_ops_have_their_own_names_and_their_submodule(tmp_path, monkeypatch, partitioned):
    monkeypatch.setenv("PLAIT_TRACE", str(tmp_path))
    with plait.local_cluster(worker=2):
        model = spread(nn.Sequential(nn.Embedding(10, 4), mlp()), partitioned, {"0": W0, "1": W1})
        model(torch.tensor([1, 2])).sum().backward()
        model[0].weight.grad.cpu()
        with pytest.raises(plait.OpError, match=r"embedding in 0\b.*index out of range"):
            model(torch.tensor([1, 10])).cpu()
    names = {it["name"].partition("#")[0] for it in Timeline(tmp_path).slices}
    assert {"embedding in 0", "gelu in 1.1", "addmm in 1.4"} <= names
    assert ("gelu_backward in 1.1" if partitioned else "gelu_backward") in names
    assert "aten" not in names


@BOTH_WAYS
def test_evaluating_in_a_half_type_leaves_the_model_on_the_workers(pair, tmp_path, partitioned):
    model = spread(gpt2(), partitioned)
    arguments = transformers.TrainingArguments(
        tmp_path, bf16_full_eval=True, use_cpu=True, report_to=[]
    )
    rows = [{"input_ids": it, "labels": it} for it in TOKENS[:2]]
    assert transformers.Trainer(model, arguments).evaluate(rows)["eval_loss"] > 0
    assert (model.dtype, is_on_workers(model)) == (torch.bfloat16, True)


def test_weights_get_the_types_that_transformers_gives_them(pair, tmp_path):
    transformers.T5ForConditionalGeneration(T5).save_pretrained(tmp_path)
    for dtype in ("auto", torch.float16, "bfloat16"):
        local = transformers.T5ForConditionalGeneration.from_pretrained(tmp_path, dtype=dtype)
        same(from_pretrained(tmp_path, dtype=dtype).state_dict(), local.state_dict())


def test_a_new_head_may_be_tied_to_weights_that_are_loaded(pair, tmp_path):
    (local := transformers.BertModel(BERT, add_pooling_layer=False)).save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="no weights for cls.predictions"):
        model = from_pretrained(tmp_path, transformers.AutoModelForMaskedLM)
    same(model.cls.predictions.decoder.weight, local.embeddings.word_embeddings.weight.detach())
    assert model(TOKENS % 20).logits.isfinite().all()
    gpt2().save_pretrained(tmp_path / "tied")
    with pytest.raises(plait.ArgumentError, match="lm_head cannot be new"):
        from_pretrained(tmp_path / "tied", new="lm_head")
