"""Tiny models of every family that streams, and ways to put them under pressure."""

import copy
import dataclasses

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import hf_cqsa
from hf_cqsa.streaming import routes
from tiny import SIZES, assert_same, hybrid, randomised

ALTERNATING = {"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
STOCK = {
    "gemma": {},
    "gemma2": ALTERNATING | {"attn_logit_softcapping": 0.7, "final_logit_softcapping": 2.0},
    "gemma3_text": ALTERNATING,
    "gpt_oss": ALTERNATING | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "granite": {"logits_scaling": 3.0, "attention_multiplier": 0.3},
    "llama": {"tie_word_embeddings": True},
    "mistral": {"sliding_window": 9},
    "mixtral": {"num_local_experts": 4},
    "olmo2": {},
    "phi3": {},
    "qwen2": {},
    "qwen2_moe": EXPERTS | {"shared_expert_intermediate_size": 16},
    "qwen3": {},
    "qwen3_moe": EXPERTS,
    "smollm3": {"no_rope_layer_interval": 2},
}
HYBRIDS = {"hybrid": {}, "window": {"local_window": 5, "layers": "mama"}, "experts": {"num_experts": 4}}


def build(family, device="cpu", **fields):
    if family in HYBRIDS:
        return hybrid(device, **HYBRIDS[family] | fields)
    config = AutoConfig.for_model(family, **SIZES | {"num_hidden_layers": 2} | STOCK[family] | fields)
    return randomised(AutoModelForCausalLM.from_config(config, attn_implementation="cqsa")).to(device)


def pair(model, segment_tokens=8):
    """A streamed copy of the model, and the model."""
    return hf_cqsa.enable_streaming(copy.deepcopy(model), segment_tokens=segment_tokens), model


def force(monkeypatch, **placement):
    """Whatever the memory, place things as `placement` says."""
    plan = routes.plan_stream
    monkeypatch.setattr(routes, "plan_stream", lambda *args: dataclasses.replace(plan(*args), **placement))


def tight(monkeypatch):
    """Every way at once: keys on both sides, and segments that are run again, half again, and kept."""
    force(monkeypatch, resident_tokens=8, kept_segments=1, parked_segments=1, loss_tokens=3)


def loss_and_gradients(model, **inputs):
    torch.manual_seed(1)
    model.zero_grad()
    loss = model(**inputs).loss
    (loss * 4).backward()
    return loss, {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}


def assert_same_step(models, **inputs):
    streamed, whole = (loss_and_gradients(model, use_cache=False, **inputs) for model in models)
    assert whole[1]
    assert_same(streamed, whole)
