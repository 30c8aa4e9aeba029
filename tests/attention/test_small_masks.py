"""Masked calls that a CPU hands to SDPA. test_default_route compares them with the oracle."""

from functools import partial

import pytest
import torch
from transformers import AutoModelForCausalLM, LlamaConfig

import hf_cqsa
from attention_cases import case, dense_mask, qkv
from cqsa_kernels.dispatch import INTERPRETED
from oracles import assert_matches, naive_attention
from probes import peak_bytes
from tiny import SIZES, token_ids

pytestmark = pytest.mark.skipif(INTERPRETED, reason="the interpreter takes every call")


def attend(**inputs):
    return hf_cqsa.attention(**inputs, enable_gqa=True, device="cpu")


@pytest.mark.parametrize("name", ["window", "packed", "padding", "dense mask", "masking bias"])
def test_a_small_mask_needs_no_plan(name, plans):
    attend(**case(name, "cpu", torch.float32))
    assert not plans()


@pytest.mark.parametrize(("window", "trains"), [(16, False), (900, True)], ids=["mostly hidden", "kept for backward"])
def test_a_large_mask_is_not_built(window, trains, plans):
    inputs = qkv("cpu", torch.float32, queries=1000)
    inputs["q"].requires_grad_(trains)
    attend(**inputs, is_causal=True, window=window)
    assert len(plans()) == 1


@pytest.mark.parametrize("additive", [False, True])
def test_the_mask_counts_towards_the_budget(additive, plans):
    inputs, mask = qkv("cpu", torch.float32, queries=1000), dense_mask(1000).mT
    inputs |= {"attn_mask": mask.float().log() if additive else mask, "is_causal": True}
    budgets = [2**23, 2**24, 2**25 + 2**22 * torch.get_num_threads()]
    for budget in budgets:
        peak, out = peak_bytes(lambda size=budget: attend(**inputs, memory_budget=size), torch.device("cpu"))
        assert peak - out.nbytes <= budget
    assert len(plans()) == len(budgets) - 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_row_of_the_dtypes_minimum_gives_zeros(dtype):
    allowed, inputs = dense_mask(83), qkv("cpu", dtype)
    bias = torch.zeros(allowed.shape, dtype=dtype).masked_fill(~allowed, torch.finfo(dtype).min)
    out = attend(**inputs, attn_mask=bias)
    assert torch.equal(out, attend(**inputs, attn_mask=allowed)) and not out[:, :, 5].any()


@pytest.mark.parametrize("shape", [None, (2, 1, 1, 83), (1, 4, 1, 83), (2, 1, 1, 1), (83,)])
def test_one_query_of_grouped_heads(shape, dtype):
    inputs = qkv("cpu", dtype, queries=1, keys=83) | ({"attn_mask": torch.rand(shape) < 0.7} if shape else {})
    assert_matches(partial(hf_cqsa.attention, enable_gqa=True), naive_attention, inputs, dtype)


@pytest.mark.parametrize("name", ["dense mask", "padding", "bias"])
def test_a_call_whose_only_option_is_a_mask(name, dtype):
    inputs = case(name, "cpu", dtype)
    assert_matches(partial(hf_cqsa.attention, enable_gqa=True), naive_attention, inputs, dtype)


@pytest.mark.parametrize("shape", [(3, 1, 83, 83), (2, 2, 83, 83), (2, 1, 82, 83), (2, 1, 83, 82)])
def test_a_misshapen_mask_is_named(shape):
    with pytest.raises(ValueError, match="mask must broadcast"):
        hf_cqsa.attention(**qkv("cpu", torch.float32), attn_mask=torch.ones(shape, dtype=torch.bool), enable_gqa=True)


def test_layers_keep_one_mask_between_them(plans):
    model = AutoModelForCausalLM.from_config(LlamaConfig(**SIZES, num_hidden_layers=3), attn_implementation="cqsa")
    ids, masks = token_ids("cpu", 2, 600), []
    real = torch.arange(600) >= torch.tensor([[0], [50]])

    def note(saved):
        masks.extend([saved] if saved.shape[-2:] == (600, 600) else [])
        return saved

    with torch.autograd.graph.saved_tensors_hooks(note, lambda saved: saved):
        model(ids, attention_mask=real)
    assert len(masks) == 3 and len({mask.data_ptr() for mask in masks}) == 1 and not plans()
