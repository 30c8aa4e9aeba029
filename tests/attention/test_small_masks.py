"""Masked calls that a CPU hands to SDPA. test_default_route compares them with the oracle."""

import pytest
import torch

import hf_cqsa
from attention_cases import case, dense_mask, qkv
from cqsa_kernels.dispatch import INTERPRETED
from probes import peak_bytes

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
