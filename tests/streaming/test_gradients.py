"""The loss and every gradient of a streamed call are those of the whole one."""

import copy
import gc
import random
import weakref

import pytest
import torch
from peft import LoraConfig, PromptTuningConfig, get_peft_model
from transformers import AutoModelForSequenceClassification

import hf_cqsa
from hf_cqsa.attention.transfer import copy_streams
from hf_cqsa.streaming import sweep
from hf_cqsa.streaming.api import STOCK_FAMILIES
from hf_cqsa.streaming.host import Host
from streaming_cases import HYBRIDS, assert_same_step, build, force, loss_and_gradients, pair, tight
from tiny import assert_same, hybrid_config, randomised, token_ids, train, word_tokenizer

LORA = {"task_type": "CAUSAL_LM", "target_modules": "all-linear", "init_lora_weights": False}


@pytest.fixture(autouse=True)
def everything_streams(monkeypatch, stream_plans):
    tight(monkeypatch)


def labelled(device, batch=2, length=37):
    ids = token_ids(device, batch, length)
    return {"input_ids": ids, "labels": ids.masked_fill(ids % 5 == 0, -100)}


@pytest.mark.parametrize("family", [*STOCK_FAMILIES, *HYBRIDS])
def test_every_family_with_padding(family, device, stream_plans):
    model, inputs = build(family, device).train(), labelled(device, 3)
    mask = torch.ones_like(inputs["input_ids"])
    mask[0, :11] = mask[1, 14:26] = mask[2, -9:] = 0
    # Padding predicts nothing, and is not predicted.
    inputs["labels"] = inputs["labels"].masked_fill((mask == 0) | (mask.roll(1, 1) == 0), -100)
    routed = {"output_router_logits": True} if hasattr(model.config, "router_aux_loss_coef") else {}
    model.router_aux_loss_coef = model.config.router_aux_loss_coef = 0.5
    assert_same_step(pair(model), **inputs, attention_mask=mask, **routed)
    assert len(stream_plans()) == 1


@pytest.mark.kernel
@pytest.mark.parametrize("family", ["llama", "window"])
def test_on_the_kernels(family, device):
    assert_same_step(pair(build(family, device)), **labelled(device, 1, 26))


@pytest.mark.parametrize("seed", range(30))
def test_random_segments_documents_and_placements(seed, monkeypatch):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    size = rng.choice([1, 2, 5, 8, 16])
    force(
        monkeypatch,
        resident_tokens=size * rng.randrange(4),
        kept_segments=rng.randint(1, 3),
        parked_segments=rng.randrange(3),
    )
    fields = {"local_window": rng.choice([0, 1, 3, 20]), "local_sinks": rng.choice([0, 3])}
    model, inputs = build("hybrid", layers=rng.choice(["m", "ma", "am"]), **fields), labelled("cpu", 2, 20)
    real = torch.rand(2, 20) < torch.tensor([[1], [rng.choice([1, 0.6])]])
    inputs["labels"] = inputs["labels"].masked_fill(~real.roll(1, 1), -100)
    seq_idx = (torch.rand(2, 20) < rng.choice([0, 0.1, 0.4])).cumsum(1)
    assert_same_step(pair(model, size), **inputs, attention_mask=real, seq_idx=seq_idx)


@pytest.mark.parametrize("family", ["llama", "mistral", "window"])
@pytest.mark.parametrize("marking", ["position_ids", "cu_seq_lens"])
def test_packed_documents(family, marking, device):
    lengths = torch.tensor([8, 1, 19, 9], device=device)
    packing = {"position_ids": torch.cat([torch.arange(n) for n in lengths])[None].to(device)}
    if marking == "cu_seq_lens":
        packing = dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), torch.nn.functional.pad(lengths.cumsum(0), (1, 0)))
    assert_same_step(pair(build(family, device)), **labelled(device, 1), **packing)


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("segment_tokens", [8, 64], ids=["streamed", "whole"])
def test_packed_documents_stay_apart_whether_or_not_the_call_fits(segment_tokens, grad):
    (streamed, stock), inputs = pair(build("llama"), segment_tokens), labelled("cpu", 1)
    inputs["position_ids"] = torch.arange(37)[None] % 20
    with torch.set_grad_enabled(grad):
        assert_same(streamed(**inputs).loss, stock(**inputs, use_cache=False).loss)


@pytest.mark.parametrize("family", ["llama", "window"])
def test_the_outer_bounds_of_sequences_may_be_left_out(family):
    model, ids = build(family), token_ids("cpu", 1, 16)
    results = [model(ids, cu_seq_lens_q=torch.tensor(ends), use_cache=False).logits for ends in ([0, 7, 16], [7])]
    assert_same(*results)


def test_flat_labels_and_chosen_positions_give_the_same_loss():
    models, inputs = pair(build("window")), labelled("cpu", 2)
    assert_same_step(models, **inputs, shift_labels=inputs["labels"].flatten())
    assert_same_step(models, **inputs, logits_to_keep=torch.arange(37).flip(0))


def test_each_row_may_keep_logits_of_its_own():
    models, ids = pair(build("window")), token_ids("cpu", 2, 37)
    every, places = models[1](ids).logits, torch.tensor([[3, 5, 36], [0, 9, 10]])
    for model in models:
        assert_same(model(ids, logits_to_keep=places).logits, every[torch.arange(2)[:, None], places])
        assert_same(model(ids, logits_to_keep=ids % 2 == 0).logits, every[ids % 2 == 0])


@pytest.mark.parametrize("family", ["llama", "window"])
@pytest.mark.parametrize("streams_first", [False, True])
def test_lora_before_or_after(family, streams_first, device, stream_plans):
    def tuned(streams):
        torch.manual_seed(2)
        model = build(family, device)
        model = hf_cqsa.enable_streaming(model, segment_tokens=8) if streams and streams_first else model
        model = get_peft_model(model, LoraConfig(**LORA, modules_to_save=["lm_head"] if family == "window" else None))
        model.train().gradient_checkpointing_enable()
        return hf_cqsa.enable_streaming(model, segment_tokens=8) if streams and not streams_first else model

    assert_same_step([tuned(True), tuned(False)], **labelled(device))
    assert len(stream_plans()) == 1


def test_a_trained_prompt_and_frozen_lower_layers():
    model = get_peft_model(build("llama"), PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3))
    assert_same_step(pair(model), **labelled("cpu"))
    model = build("window").requires_grad_(False)
    model.model.layers[-1].self_attn.q_proj.requires_grad_()
    assert_same_step(pair(model), **labelled("cpu"))


@pytest.mark.parametrize("family", ["llama", "hybrid"])
def test_attention_dropout_drops_the_same_weights(family, device):
    assert_same_step(pair(build(family, device, attention_dropout=0.3).train()), **labelled(device))


@pytest.mark.parametrize("family", ["llama", "window"])
def test_a_segment_that_runs_again_draws_the_same_dropout(family, device, monkeypatch):
    model = get_peft_model(build(family, device, attention_dropout=0.2), LoraConfig(**LORA, lora_dropout=0.3)).train()
    inputs = labelled(device)
    hf_cqsa.enable_streaming(model, segment_tokens=8)
    again, after = loss_and_gradients(model, **inputs), torch.rand(3, device=device)
    force(monkeypatch, kept_segments=5, parked_segments=0)
    assert_same((again, after), (loss_and_gradients(model, **inputs), torch.rand(3, device=device)))


@pytest.mark.parametrize("family", ["llama", "window"])
def test_autocast_is_as_accurate_as_without_streaming(family, device):
    def gradient(model, narrow):
        with torch.autocast(device.type, torch.bfloat16, narrow):
            loss = model(**inputs).loss
        return torch.cat([each.flatten() for each in torch.autograd.grad(loss, list(model.parameters()))])

    (streamed, whole), inputs = pair(build(family, device)), labelled(device)
    exact = gradient(whole, False)
    assert 0 < (gradient(streamed, True) - exact).norm() < 1.5 * (gradient(whole, True) - exact).norm()


def test_a_scaled_loss_with_a_segment_that_has_no_labels(device):
    inputs, gradients = labelled(device), []
    inputs["labels"][:, 8:18] = -100
    for model, scale in zip(pair(build("window", device)), (1024, 1), strict=True):
        gradients.append(
            [each / scale for each in torch.autograd.grad(model(**inputs).loss * scale, [*model.parameters()])]
        )
    assert_same(*gradients)


def test_two_calls_before_one_backward_pass_with_dynamic_rope():
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 100.0}
    calls, gradients = [labelled("cpu", length=length) for length in (30, 70)], []
    for model in pair(build("window", rope_parameters=rope, max_position_embeddings=10)):
        gradients.append(torch.autograd.grad(sum(model(**inputs).loss for inputs in calls), list(model.parameters())))
    assert_same(*gradients)


@pytest.mark.parametrize("family", ["llama", "window"])
def test_adapters_and_modes_may_change_before_the_backward_pass(family):
    tuned, inputs, gradients = get_peft_model(build(family), LoraConfig(**LORA), "first"), labelled("cpu"), []
    tuned.add_adapter("second", LoraConfig(**LORA))
    for model in pair(tuned.train()):
        loss = model(**inputs).loss
        model.set_adapter("second")
        adapters = [weight.requires_grad_() for name, weight in model.named_parameters() if "lora_" in name]
        loss = loss + model(**inputs).loss
        model.eval()
        gradients.append(torch.autograd.grad(loss, adapters))
    assert_same(*gradients)


@pytest.mark.gpu
@pytest.mark.parametrize("delayed", ["uploads", "downloads", "compute"])
@pytest.mark.parametrize("layers", ["amm", "mama"])
def test_no_stream_runs_ahead(layers, delayed, monkeypatch):
    def late(self, targets, sources, stream):
        streams = dict(zip(("uploads", "downloads"), copy_streams(self.device), strict=True))
        with torch.cuda.stream(streams.get(delayed)):
            torch.cuda._sleep(3_000_000)
        return prompt(self, targets, sources, stream)

    prompt, models, inputs = Host._copy, pair(build("window", "cuda", layers=layers)), labelled("cuda")
    monkeypatch.setattr(Host, "_copy", late)
    assert_same_step(models, **inputs)
    assert torch.equal(*(model.generate(inputs["input_ids"], max_new_tokens=12) for model in models))


@pytest.mark.parametrize("family", ["llama", "experts"])
def test_logits_and_scores_without_labels(family, device):
    (streamed, whole), inputs = pair(build(family, device)), labelled(device)
    weights = torch.randn(2, 37, 97, device=device) / 50
    logits = [model(inputs["input_ids"]).logits for model in (streamed, whole)]
    assert_same(*logits)
    assert_same(
        *(torch.autograd.grad(x, list(m.parameters()), weights) for x, m in zip(logits, (streamed, whole), strict=True))
    )
    with torch.no_grad():
        assert_same(*(model(**inputs, return_dict=False)[:2] for model in (streamed, whole)))


def test_a_classifier():
    model = randomised(AutoModelForSequenceClassification.from_config(hybrid_config(num_labels=3)))
    assert_same_step(pair(model), input_ids=token_ids("cpu", 2, 30), labels=torch.tensor([0, 2]))


@pytest.mark.parametrize("family", ["llama", "experts"])
def test_trainer_with_accumulation(family, device, tmp_path, stream_plans):
    models, rows = pair(build(family)), token_ids("cpu", 4, 30)
    for model in models:
        options = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2, "gradient_checkpointing": True}
        # Clipping would hide a wrong scale.
        train(model, rows, tmp_path, device, optim="sgd", learning_rate=0.03, max_grad_norm=0, max_steps=2, **options)
    assert_same(*(model.state_dict() for model in models))
    assert len(stream_plans()) == 4


@pytest.mark.parametrize("family", ["qwen3", "experts"])
def test_sft_trainer_with_packing(family, tmp_path, stream_plans):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    data = datasets.Dataset.from_dict({"input_ids": [token_ids("cpu", n).tolist() for n in (20, 3, 31, 9)]})
    options = {"max_steps": 1, "optim": "sgd", "learning_rate": 1.0, "bf16": False, "use_cpu": True, "packing": True}
    models = pair(build(family))
    models = (*models, copy.deepcopy(models[1]))
    for model in models:
        arguments = trl.SFTConfig(tmp_path, report_to=[], save_strategy="no", max_length=64, **options)
        trainer = trl.SFTTrainer(model, arguments, train_dataset=data, processing_class=word_tokenizer())
        if model is models[2]:
            hf_cqsa.enable_streaming(trainer.model, segment_tokens=8)
        trainer.train()
    before, whole, after = (model.state_dict() for model in models)
    assert_same([before, after], [whole, whole])
    assert len(stream_plans()) == 2


def test_each_hook_of_a_parameter_fires_once():
    model, calls = pair(build("window", tie_word_embeddings=True))[0], []
    for weight in model.parameters():
        weight.register_hook(lambda gradient: calls.append("gradient"))
        weight.register_post_accumulate_grad_hook(lambda weight: calls.append("accumulated"))
    model(**labelled("cpu")).loss.backward()
    assert calls.count("gradient") == calls.count("accumulated") == len(list(model.parameters()))


@pytest.mark.parametrize("after_calls", [2, 5, 6, 7, 12])
def test_an_interrupted_step_leaves_the_model_usable(after_calls, device):
    def interrupting(x):
        calls.append(1)
        if len(calls) == after_calls:
            raise KeyboardInterrupt
        return type(mlp).forward(mlp, x)

    (streamed, whole), inputs, calls = pair(build("window", device)), labelled(device), []
    weights = list(streamed.parameters())
    mlp = streamed.model.layers[1].mlp
    mlp.forward = interrupting
    # The traceback stays alive, as it does in a notebook.
    with pytest.raises(KeyboardInterrupt) as _interruption:
        streamed(**inputs).loss.backward()
    assert torch._C._autograd._top_saved_tensors_default_hooks(True) is None
    assert all(now is before and now.grad is None for now, before in zip(streamed.parameters(), weights, strict=True))
    assert_same_step((streamed, whole), **inputs)


@pytest.mark.parametrize("goes_back", [False, True])
def test_nothing_outlives_a_call(goes_back, monkeypatch):
    stores, make = [], sweep.Store
    monkeypatch.setattr(sweep, "Store", lambda *args: stores.append(make(*args)) or stores[-1])
    model = pair(build("window"))[0]
    gc.disable()
    try:
        loss = model(**labelled("cpu")).loss
        store = weakref.ref(stores.pop())
        if goes_back:
            loss.backward()
        else:
            del loss
        assert store() is None
    finally:
        gc.enable()


def test_changing_a_weight_before_the_backward_pass_or_going_back_twice_raises():
    model = pair(build("llama"))[0]
    loss = model(**labelled("cpu")).loss
    loss.backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="only once"):
        loss.backward()
    loss = model(**labelled("cpu")).loss
    with torch.no_grad():
        model.model.norm.weight.mul_(2)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()
