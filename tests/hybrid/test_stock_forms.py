"""The forms that imported models take: partial RoPE as in Bamba, and no MLPs and an fp32 stream as in Mamba-2."""

import copy

import pytest
import torch
from huggingface_hub.errors import StrictDataclassError
from peft import LoraConfig, get_peft_model
from transformers import DynamicCache, StaticCache

from hf_cqsa.compat import CACHE
from hf_cqsa.streaming.footprint import Footprint
from streaming_cases import assert_same_step, loss_and_gradients, pair, tight
from tiny import assert_same, hybrid, hybrid_config, token_ids

HALF_ROPE = {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.5}
MAMBA_2 = {"layers": "mm", "intermediate_size": 0, "residual_in_fp32": True, "position_embedding_type": "nope"}
FORMS = {"bamba": {"rope_parameters": HALF_ROPE}, "mamba2": MAMBA_2}


@pytest.fixture(params=FORMS)
def model(request, device):
    return hybrid(device, **FORMS[request.param])


@pytest.mark.parametrize("static", [False, True])
@torch.no_grad()
def test_a_cache_continues_exactly(model, static, device):
    ids = token_ids(device, 2, 20)
    cache = StaticCache(config=model.config, max_cache_len=24) if static else DynamicCache(config=model.config)
    parts = [model(part, **{CACHE: cache}).logits for part in ids.split([7, 1, 12], 1)]
    assert_same(torch.cat(parts, 1), model(ids).logits)


def test_packed_documents_stay_apart(model, device):
    documents = token_ids(device, 1, 20).split([7, 1, 12], 1)
    positions = torch.cat([torch.arange(each.shape[1], device=device) for each in documents])[None]
    packed = model(torch.cat(documents, 1), position_ids=positions).logits
    assert_same(packed, torch.cat([model(each).logits for each in documents], 1))


def test_streaming_with_lora_is_exact(model, device, monkeypatch, stream_plans):
    tight(monkeypatch)
    adapted, ids = get_peft_model(model, LoraConfig(init_lora_weights=False)).train(), token_ids(device, 2, 37)
    assert all(any("lora_" in name for name, _ in layer.named_parameters()) for layer in model.model.layers)
    assert_same_step(pair(adapted), input_ids=ids, labels=ids)
    assert stream_plans()


def test_an_fp32_stream_runs_between_half_precision_layers(device):
    model, ids = hybrid(device, **MAMBA_2).bfloat16(), token_ids(device, 1, 9)
    *stream, last = model(ids, output_hidden_states=True).hidden_states
    assert ({each.dtype for each in stream}, last.dtype) == ({torch.float32}, torch.bfloat16)
    assert Footprint.of(model.config, 2, 2).hidden == 4 * model.config.hidden_size


def test_an_fp32_stream_is_streamed_as_accurately_as_it_runs_whole(device, monkeypatch, stream_plans):
    tight(monkeypatch)
    model, ids = hybrid(device, **MAMBA_2).bfloat16().train(), token_ids(device, 2, 37)
    inputs = {"input_ids": ids, "labels": ids, "use_cache": False}
    streamed, whole, exact = (
        torch.cat([part.flatten() for part in loss_and_gradients(each, **inputs)[1].values()])
        for each in (*pair(model), copy.deepcopy(model).float())
    )
    assert stream_plans()
    assert (streamed - exact).norm() < 2 * (whole - exact).norm()


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"intermediate_size": 0, "num_experts": 4}, "intermediate_size above 0"),
        ({"rope_parameters": HALF_ROPE | {"partial_rotary_factor": 1.5}}, "partial_rotary_factor"),
        ({"rope_parameters": HALF_ROPE | {"partial_rotary_factor": 0.0}}, "partial_rotary_factor"),
    ],
)
def test_impossible_forms_are_refused(fields, message):
    with pytest.raises(StrictDataclassError, match=message):
        hybrid_config(**fields)
