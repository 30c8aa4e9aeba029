"""The main job on real weights. HF_CQSA_TEST_MODEL can name a local copy of the model."""

import os

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import hf_cqsa
from cqsa_conversion.convert import convert
from cqsa_conversion.text.sample import sample_text
from oracles import GRADIENT_FACTOR, OUTPUT_FACTOR, assert_accurate
from tiny import train

pytestmark = pytest.mark.pretrained
MODEL = os.environ.get("HF_CQSA_TEST_MODEL", "HuggingFaceTB/SmolLM2-135M")


def text_ids(device, tokens):
    text = sample_text() * (3 + tokens // 200)
    return AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt").input_ids[:, :tokens].to(device)


def load(path, device, **options):
    return AutoModelForCausalLM.from_pretrained(path, **{"dtype": torch.float32} | options).to(device)


def assert_near(actual, expected):
    assert (actual - expected).norm() < 1e-4 * expected.norm()


def test_cqs_tasks_match_eager(device, plans):
    # The kernel keeps no scores, so on a GPU only a budget below a head's softmax statistics cuts the sequence.
    tokens, budget = (200, "900KiB") if device.type == "cpu" else (1300, "15KiB")
    ours, eager = (load(MODEL, device, attn_implementation=name) for name in ("cqsa", "eager"))
    ours.config.cqsa_memory_budget = budget
    ids = text_ids(device, tokens)
    outputs = [model(ids, labels=ids) for model in (ours, eager)]
    assert_near(outputs[0].logits, outputs[1].logits)
    for output in outputs:
        output.loss.backward()
    for actual, expected in zip(ours.parameters(), eager.parameters(), strict=True):
        assert_near(actual.grad, expected.grad)
    assert len(plans()) == 2 * 30
    assert all(plan.split.quorum_size and plan.num_tasks >= 3 for plan in plans())
    assert torch.equal(*(model.generate(ids, max_new_tokens=12, do_sample=False) for model in (ours, eager)))
    assert all(plan.split.quorum_size for plan in plans()[60:90])


def test_streamed_gradients_are_as_accurate_as_the_whole_calls(device, stream_plans):
    """Far beyond its training length the model magnifies rounding, so fp64 is the judge."""
    tokens, segment = (64, 24) if device.type == "cpu" else (2**15, 4096)
    ids = text_ids(device, tokens)

    def step(dtype, streams):
        model = load(MODEL, device, attn_implementation="cqsa", dtype=dtype).train()
        model.gradient_checkpointing_enable()
        if streams:
            hf_cqsa.enable_streaming(model, None if device.type == "cpu" else "6GiB", segment)
        loss = model(ids, labels=ids).loss
        return loss.detach(), torch.cat(
            [x.flatten() for x in torch.autograd.grad(loss, list(model.parameters()))]
        ).cpu()

    streamed, whole, exact = step(torch.float32, True), step(torch.float32, False), step(torch.float64, False)
    print("errors:", [float((each[1] - exact[1]).norm() / exact[1].norm()) for each in (streamed, whole)])
    assert_accurate(streamed[0], whole[0], exact[0], torch.float32, OUTPUT_FACTOR)
    assert_accurate(streamed[1], whole[1], exact[1], torch.float32, GRADIENT_FACTOR)
    assert ids.shape[1] == tokens and len(stream_plans()) == 1


@pytest.mark.usefixtures("brief_evaluation")
def test_replacing_no_layer_reproduces_the_teacher(device, tmp_path):
    convert(MODEL, tmp_path, attention_layers=range(30), device=device)
    ids = text_ids(device, 200)
    assert_near(*(load(path, device)(ids).logits for path in (tmp_path, MODEL)))


@pytest.mark.usefixtures("brief_evaluation")
def test_lora_on_the_hybrid(device, tmp_path):
    base, adapter, rows = tmp_path / "hybrid", tmp_path / "adapter", text_ids("cpu", 256).view(2, -1)
    convert(MODEL, base, attention_layers=[2, 8, 15, 17, 18, 20, 23], tokens=0, device=device)
    dtype = torch.float32 if device.type == "cpu" else torch.bfloat16

    def loss(model):
        return model.eval()(rows.to(device), labels=rows.to(device)).loss.item()

    model = get_peft_model(load(base, device, dtype=dtype), LoraConfig(task_type="CAUSAL_LM"))
    before = loss(model)
    train(model, rows, tmp_path, device, max_steps=6, learning_rate=2e-3).save_model(adapter)
    after = loss(PeftModel.from_pretrained(load(base, device, dtype=dtype), adapter))
    assert after < 0.95 * before
    assert after == pytest.approx(loss(model), rel=1e-5)
