"""What shows only on a GPU: cuDNN's tiles, copies that overlap compute, and the limits of offsets and grids."""

from functools import partial

import pytest
import torch

import hf_cqsa
from attention_cases import case, qkv
from cqsa_kernels.attention import configs
from hf_cqsa.attention import native, planner, transfer
from oracles import assert_matches, differentiate, naive_attention

pytestmark = pytest.mark.gpu
attention = partial(hf_cqsa.attention, enable_gqa=True)


def naive_on_gpu(**inputs):
    return naive_attention(**{name: x.cuda() if torch.is_tensor(x) else x for name, x in inputs.items()})


@pytest.mark.parametrize("home", ["cuda", "cpu"])
@pytest.mark.parametrize("pins", [{"quorum_size": 3}, {"schedule": "rectangles"}], ids=str)
@pytest.mark.parametrize("causal", [False, True])
def test_cudnn_tiles(home, pins, causal, monkeypatch):
    if torch.cuda.get_device_capability()[0] < 9:
        pytest.skip("cuDNN is used from Hopper on")
    calls, cudnn_backward = [], native.cudnn_backward
    monkeypatch.setattr(native, "cudnn_backward", lambda *args: calls.append(1) or cudnn_backward(*args))
    inputs = qkv(home, torch.bfloat16, 1, 2, 1, 12_900, dim=128) | {"is_causal": causal}
    assert_matches(partial(attention, **pins), naive_on_gpu, inputs, torch.bfloat16)
    assert calls


@pytest.mark.parametrize("tokens", [1, 17, 33, 512, 1500, 4100])
def test_direct_routes(tokens):
    inputs = qkv("cuda", torch.bfloat16, 1, 16, 4, tokens, dim=128) | {"is_causal": tokens > 1}
    if tokens == 1:
        inputs |= {name: x for name, x in qkv("cuda", torch.bfloat16, 1, 16, 4, 999, dim=128).items() if name != "q"}
    assert_matches(attention, naive_attention, inputs, torch.bfloat16)


@pytest.mark.parametrize("tokens", [100, 256])
@pytest.mark.parametrize("wrong", [{"batch": 3}, {"dim": 32}, {"kv_heads": 3}, {"dtype": torch.float16}], ids=str)
def test_the_shortcut_takes_no_bad_call(tokens, wrong):
    good = {"device": "cuda", "dtype": torch.bfloat16, "queries": tokens, "dim": 64}
    with pytest.raises((ValueError, TypeError), match=r"q, k and v|KV heads|must agree"):
        attention(**qkv(**good | wrong) | {"q": qkv(**good)["q"]})


@pytest.mark.parametrize("name", ["causal", "window", "packed", "padding"])
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_large_blocks_and_descriptors(name, dim):
    inputs = case(name, "cuda", torch.bfloat16, tokens=3001, dim=dim)
    assert_matches(partial(attention, schedule="rectangles"), naive_attention, inputs, torch.bfloat16)


@pytest.mark.parametrize("dim", [64, 128, 256])
def test_the_configurations_of_consumer_cards(dim, monkeypatch):
    monkeypatch.setattr(configs, "HOPPER", configs.COMPACT)
    inputs = case("packed", "cuda", torch.bfloat16, tokens=301, dim=dim)
    assert_matches(attention, naive_attention, inputs, torch.bfloat16)


@pytest.mark.parametrize("pinned", [False, True])
@pytest.mark.parametrize("delayed", ["uploads", "compute", "downloads"])
@pytest.mark.parametrize("schedule", ["cqs", "rectangles"])
def test_no_stream_runs_ahead(pinned, delayed, schedule, monkeypatch, plans):
    inputs = {name: x.contiguous() for name, x in qkv("cpu", torch.bfloat16, 1, 4, 2, 2500, dim=64).items()}
    inputs = {name: x.pin_memory() if pinned else x for name, x in inputs.items()} | {"is_causal": True}
    method = {"uploads": "upload", "compute": "await_uploads", "downloads": "download"}[delayed]
    prompt = getattr(transfer.Link, method)

    def late(link, *args):
        with torch.cuda.stream(getattr(link, delayed)):
            torch.cuda._sleep(2_000_000)
        return prompt(link, *args)

    monkeypatch.setattr(transfer.Link, method, late)
    monkeypatch.setattr(transfer, "SLOT_BYTES", 2**14)
    assert_matches(partial(attention, schedule=schedule, memory_budget="3MiB"), naive_on_gpu, inputs, torch.bfloat16)
    assert all(plan.num_tasks > 2 for plan in plans())


def test_a_real_shortage_of_memory(monkeypatch, plans):
    inputs = qkv("cpu", torch.bfloat16, 1, 1, 1, 2**18, dim=128) | {"is_causal": True, "window": 999}
    expected = attention(**inputs)
    monkeypatch.setattr(planner.timing, "seconds", lambda work, split: -split.query_chunk * split.key_chunk)
    planner._plan.cache_clear()
    torch.cuda.empty_cache()
    room = torch.cuda.memory_reserved() + 2**27
    torch.cuda.set_per_process_memory_fraction(room / torch.cuda.get_device_properties(0).total_memory)
    try:
        actual = attention(**inputs)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
        planner._plan.cache_clear()
    assert len(plans()) > 2
    torch.testing.assert_close(actual, expected, atol=2**-7, rtol=2**-7)


@pytest.mark.parametrize("queries", [1, 128, 4096])
def test_a_long_sum_does_not_shrink(queries):
    k = torch.randn(1, 1, 2**24, 64, dtype=torch.bfloat16, device="cuda")
    out = attention(torch.randn_like(k[:, :, :queries]), k, torch.ones_like(k))
    assert (out.float() - 1).abs().max() <= 2**-8


def test_offsets_beyond_32_bits():
    wide = torch.empty(4100, 2**19, dtype=torch.bfloat16, device="cuda")
    q, k, v = wide[:, :192].normal_().view(1, 1, 4100, 3, 64).unbind(3)
    assert_matches(
        partial(attention, window=300), partial(naive_attention, window=300), {"q": q, "k": k, "v": v}, q.dtype
    )


def test_more_sequences_than_a_grid_axis_holds():
    inputs = qkv("cuda", torch.float16, 9000, 8, 8, 5, dim=16) | {"is_causal": True}
    assert_matches(attention, naive_attention, inputs, torch.float16)
    assert_matches(partial(attention, schedule="rectangles"), naive_attention, inputs, torch.float16)


@pytest.mark.parametrize("tokens", [1000, 8192])
def test_gradients_repeat_under_the_deterministic_flag(tokens):
    inputs = qkv("cuda", torch.bfloat16, queries=tokens, dim=128) | {"is_causal": True}
    torch.use_deterministic_algorithms(True)
    try:
        first, second = (differentiate(attention, inputs) for _ in range(2))
    finally:
        torch.use_deterministic_algorithms(False)
    torch.testing.assert_close(first, second, atol=0, rtol=0)


def test_new_lengths_compile_nothing():
    from cqsa_kernels.attention.forward import attention_forward

    def variants():
        return sum(len(cache[0]) for cache in attention_forward.device_caches.values())

    def run(keys):
        attention(**qkv("cuda", torch.bfloat16, 1, queries=1, keys=keys, dim=64), window=10**4, softcap=30)

    run(100), run(3000)
    before = variants()
    for keys in range(2, 4000, 37):
        run(keys)
    assert variants() == before
