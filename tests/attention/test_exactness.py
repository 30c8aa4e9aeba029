import random
from functools import partial

import pytest
import torch

import hf_cqsa
from attention_cases import OPTIONS, case, documents, qkv
from cqsa_kernels.attention import KERNEL, TWIN, configs, tile_ops
from cqsa_kernels.dispatch import INTERPRETED
from oracles import OUTPUT_FACTOR, assert_accurate, assert_matches, differentiate, in_the_last_row, naive_attention

pytestmark = pytest.mark.usefixtures("poisoned")


def attention_on(device, **pins):
    """Pinning a schedule keeps the call from PyTorch's own kernels; "rectangles" is one tile if that fits."""
    return partial(hf_cqsa.attention, enable_gqa=True, device=device, **(pins or {"schedule": "rectangles"}))


@pytest.mark.kernel
def test_the_kernels_run_where_they_should(device):
    q = torch.zeros(1, 1, 1, 16, device=device)
    assert tile_ops(q, q) is (KERNEL if INTERPRETED or device.type == "cuda" else TWIN)
    assert tile_ops(q.double(), q.double()) is TWIN


@pytest.mark.kernel
@pytest.mark.parametrize("name", OPTIONS)
def test_one_tile(name, device, dtype):
    assert_matches(attention_on(device), naive_attention, case(name, device, dtype, tokens=150), dtype)


@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.parametrize("pins", [{"quorum_size": 7}, {"quorum_size": 3, "depth": 2}], ids=["7", "3x3"])
def test_quorums(name, pins, device, dtype):
    assert_matches(attention_on(device, **pins), naive_attention, case(name, device, dtype), dtype)


@pytest.mark.kernel
@pytest.mark.parametrize("name", ["causal", "packed", "sinks", "bias"])
def test_tiles_add_up(name, device):
    inputs = case(name, device, torch.float16)
    assert_matches(attention_on(device, quorum_size=3), naive_attention, inputs, torch.float16)


@pytest.mark.parametrize("name", OPTIONS)
def test_default_route(name, device, dtype):
    attention = partial(hf_cqsa.attention, enable_gqa=True, device=device)
    assert_matches(attention, naive_attention, case(name, device, dtype), dtype)


@pytest.mark.parametrize("name", [name for name in OPTIONS if name != "full"])
def test_every_option_matters(name):
    inputs = case(name, "cpu", torch.float32)
    bare = {key: inputs[key] for key in ("q", "k", "v", "is_causal") if key in inputs and name != key[3:]}
    assert (naive_attention(**inputs) - naive_attention(**bare)).abs().max() > 0.05


@pytest.mark.kernel
@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "value_dim"), [(3, 3, 16, 16), (3, 1, 80, 40), (2, 1, 128, 128), (2, 2, 256, 256)]
)
def test_head_shapes(heads, kv_heads, dim, value_dim, device, dtype):
    inputs = qkv(device, dtype, 1, heads, kv_heads, 135, dim=dim, value_dim=value_dim) | {"is_causal": True}
    assert_matches(attention_on(device), naive_attention, inputs, dtype)


@pytest.mark.kernel
@pytest.mark.parametrize(("dim", "value_dim"), [(24, 8), (72, 24), (8, 40)])
@pytest.mark.parametrize("descriptors", [False, True])
def test_narrow_keys_and_values_of_different_widths(dim, value_dim, descriptors, device, monkeypatch):
    monkeypatch.setattr(configs, "DESCRIPTOR_SCORES", 0 if descriptors else 2**60)
    inputs = qkv(device, torch.float16, 1, dim=dim, value_dim=value_dim) | {"is_causal": True}
    assert_matches(attention_on(device), naive_attention, inputs, torch.float16)


@pytest.mark.parametrize("name", "kv")
def test_the_twin_never_reads_the_unused_end_of_a_cache(name):
    inputs = qkv("cpu", torch.float32, queries=4, keys=16) | {"is_causal": True, "query_offset": 6}
    attention = partial(hf_cqsa.attention, enable_gqa=True, device="cpu")
    expected = attention(**inputs)
    inputs[name][:, :, 10:] = torch.nan
    torch.testing.assert_close(attention(**inputs), expected)


@pytest.mark.kernel
@pytest.mark.parametrize("dim", [40, 128])
def test_descriptor_loads(dim, device, monkeypatch):
    monkeypatch.setattr(configs, "DESCRIPTOR_SCORES", 0)
    inputs = qkv(device, torch.float16, 1, queries=300, dim=dim) | {"is_causal": True}
    assert_matches(attention_on(device), naive_attention, inputs, torch.float16)


@pytest.mark.kernel
@pytest.mark.parametrize(("queries", "keys"), [(1, 130), (7, 130), (129, 130), (17, 1), (33, 1100), (1, 1700)])
@pytest.mark.parametrize("at_the_end", [False, True])
def test_queries_on_a_cache(queries, keys, at_the_end, device):
    inputs = qkv(device, torch.float16, 1, queries=queries, keys=keys) | {"sinks": torch.randn(4).to(device).half()}
    inputs |= {"is_causal": True, "query_offset": keys - queries if at_the_end else 0}
    assert_matches(attention_on(device), naive_attention, inputs, torch.float16)


@pytest.mark.parametrize("tokens", [1, 2, 5, 12])
@pytest.mark.parametrize(("size", "depth"), [(13, 1), (133, 4)])
def test_fewer_tokens_than_chunks(tokens, size, depth, device):
    inputs = qkv(device, torch.float32, queries=tokens) | {"sinks": torch.randn(4, device=device)}
    assert_matches(attention_on(device, quorum_size=size, depth=depth), naive_attention, inputs, torch.float32)


@pytest.mark.kernel
def test_strided_inputs_and_a_broadcast_gradient(device):
    base = torch.randn(3, 2, 3, 48, 75, device=device, requires_grad=True)
    q, k, v = base[..., ::2, 3:73].transpose(-1, -2)
    results = []
    for function in (attention_on(device), naive_attention):
        results.append(torch.autograd.grad(function(q, k, v, is_causal=True).sum(), base, retain_graph=True)[0])
    torch.testing.assert_close(*results, atol=2e-5, rtol=1e-5)


@pytest.mark.kernel
@pytest.mark.parametrize("pins", [{}, {"quorum_size": 3}], ids=["one tile", "cqs"])
def test_dropout_is_the_same_in_every_tiling(pins, device):
    def dropped(attention, **inputs):
        torch.manual_seed(7)
        return attention(**inputs, dropout_p=0.3)

    inputs = qkv(device, torch.float32, queries=70)
    # With equal scores and one-hot values, the twin's output is the pattern itself.
    flat = torch.zeros(2, 4, 70, 1, dtype=torch.float64, device=device)
    keep = 70 * dropped(attention_on(device), q=flat, k=flat, v=torch.eye(70).to(flat).expand(2, 4, 70, 70))
    kept = (keep > 0).double()
    torch.testing.assert_close(keep, kept / 0.7)
    assert abs(kept.mean() - 0.7) < 0.01
    for axis in range(4):
        assert abs((kept * kept.roll(1, axis)).mean() - 0.49) < 0.015, "neighbours are dropped independently"
    reference = partial(naive_attention, keep=keep)
    assert_matches(partial(dropped, attention_on(device, **pins)), reference, inputs, torch.float32)


@pytest.mark.kernel
@pytest.mark.parametrize(
    ("first", "second", "share"), [(-torch.inf, -torch.inf, 0), (-torch.inf, 0, 1), (0, 200, 1), (-1e5, -1e5, 0.5)]
)
@pytest.mark.parametrize("resume", [False, True])
def test_merge_at_the_extremes(first, second, share, resume, device):
    lses = torch.tensor([first, second], dtype=torch.float32, device=device).view(1, 2, 1, 1)
    parts = torch.tensor([0.0, float(second > -torch.inf)], device=device).view(1, 2, 1, 1, 1).repeat(1, 1, 1, 1, 8)
    out, lse = parts[:, 0].clone(), lses[:, 0].clone()
    tile_ops(out, out).merge(parts[:, resume:], lses[:, resume:], out, lse, resume)
    torch.testing.assert_close(out, torch.full_like(out, share))
    torch.testing.assert_close(lse, lses.logsumexp(1))


@pytest.mark.kernel
@pytest.mark.parametrize("pins", [{}, {"quorum_size": 3}], ids=["one tile", "cqs"])
def test_huge_scores_and_minimum_masks(pins, device):
    # Whole numbers make the products exact, and tie many scores across tiles.
    inputs = qkv(device, torch.float32, 1, queries=64, dim=16)
    inputs |= {"q": inputs["q"].round() * 256, "k": inputs["k"].round()}
    hidden = torch.rand(64, 64, device=device) < 0.5
    hidden[3] = True
    mask = torch.zeros(64, 64, device=device).masked_fill(hidden, torch.finfo(torch.float32).min)
    for extra in ({}, {"attn_mask": mask}):
        (out,), gradients = differentiate(partial(attention_on(device, **pins), **extra), inputs)
        (exact,), exact_gradients = differentiate(partial(naive_attention, **extra), inputs, torch.Tensor.double)
        for actual, expected in zip((out, *gradients.values()), (exact, *exact_gradients.values()), strict=True):
            # Scores reach 2^10, where fp32 holds a log-sum-exp, and so a weight, to 2^-13.
            assert (actual - expected).norm() < 2**-13 * expected.norm()


@pytest.mark.kernel
@pytest.mark.parametrize("lead", [8, 30, 40, 500])
def test_a_late_key_that_outscores_all_before(lead, device, dtype):
    inputs = qkv(device, dtype, 1, 2, 1, 130, 700, dim=16)
    inputs["q"][..., 0], inputs["k"][..., 0] = 4, 0
    inputs["k"][:, :, 400:403, 0] = lead
    out = attention_on(device)(**inputs)
    exact = naive_attention(**{name: x.double() for name, x in inputs.items()})
    assert_accurate(out, naive_attention(**inputs), exact, dtype, OUTPUT_FACTOR)


@pytest.mark.kernel
def test_nan_is_not_hidden(device):
    inputs = qkv(device, torch.float32, 1, queries=40)
    inputs["q"][0, 1, 9, 0] = torch.nan
    broken = attention_on(device, quorum_size=3)(**inputs).isnan().all(-1)
    assert broken.nonzero().tolist() == [[0, 1, 9]]


@pytest.mark.parametrize("pins", [{"quorum_size": 3}, {"quorum_size": 21}, {"quorum_size": 7, "depth": 2}])
def test_error_does_not_grow_with_the_pieces(pins, device):
    inputs = qkv(device, torch.bfloat16, 1, 2, 1, 400, dim=32) | {"is_causal": True}
    whole, pieces = differentiate(attention_on(device), inputs), differentiate(attention_on(device, **pins), inputs)
    exact = differentiate(naive_attention, inputs, torch.Tensor.double)
    assert_accurate(pieces[0][0], whole[0][0], exact[0][0], torch.float32, 1.5)
    for name in "qkv":
        assert_accurate(pieces[1][name], whole[1][name], exact[1][name], torch.float32, 1.5, name)


@pytest.mark.parametrize("seed", range(24))
def test_random_calls_under_random_budgets(seed, device):
    rng = random.Random(seed)
    kv_heads, queries = rng.randint(1, 2), rng.randint(1, 140)
    keys = rng.choice([queries, queries, rng.randint(2, 140)])
    dtype, home = rng.choice([torch.float32, torch.bfloat16]), rng.choice([device, "cpu"])
    inputs = qkv(home, dtype, rng.randint(1, 2), kv_heads * rng.randint(1, 3), kv_heads, queries, keys)
    inputs |= {"is_causal": rng.random() < 0.6, "window": rng.choice([None, rng.randint(2, 60)])}
    inputs["query_offset"] = rng.choice([0, keys - queries])
    if queries == keys and rng.random() < 0.5:
        inputs["seq_idx"] = documents(len(inputs["q"]), queries).to(home)
    trained = {name: x.detach().requires_grad_() if name in "qkv" else x for name, x in inputs.items()}
    with pytest.raises(ValueError, match="minimum") as refusal:
        hf_cqsa.plan(**trained, enable_gqa=True, device=device, memory_budget=1)
    budget = int(refusal.value.minimum * rng.choice([1, 2, 6]))
    assert_matches(attention_on(device, memory_budget=budget), naive_attention, inputs, dtype)


@pytest.mark.parametrize(
    ("device", "tokens"),
    [("cpu", 192), *(pytest.param("cuda", n, marks=pytest.mark.gpu) for n in (64, 192, 4160))],
    indirect=["device"],
)
@pytest.mark.parametrize("explicit", [False, True])
def test_very_negative_scores_at_lengths_of_64_mod_128(tokens, explicit, device):
    """With an explicit mask, cuDNN's gradients are NaN here."""
    inputs = qkv(device, torch.bfloat16, 1, 2, 1, tokens, dim=128)
    inputs["q"][..., 0], inputs["k"][..., 0] = 64, -32
    mask = torch.ones(tokens, tokens, dtype=torch.bool, device=device).tril()
    inputs |= {"attn_mask": mask} if explicit else {"is_causal": True}
    assert_matches(partial(hf_cqsa.attention, enable_gqa=True, device=device), naive_attention, inputs, torch.bfloat16)


@pytest.mark.usefixtures("whole_gpu")
def test_a_tensor_beyond_32_bits(device):
    inputs = qkv(device, torch.bfloat16, 1, 16, 1, 200, dim=64) | {"is_causal": True, "window": 99}
    assert_matches(in_the_last_row(attention_on(device), "qkv"), naive_attention, inputs, torch.bfloat16)


def test_inputs_are_left_alone(device):
    inputs = case("sinks", device, torch.float32)
    before = {name: x.clone() for name, x in inputs.items() if torch.is_tensor(x)}
    differentiate(attention_on(device, quorum_size=7), inputs)
    assert all(torch.equal(inputs[name], x) for name, x in before.items())


@pytest.mark.parametrize("shape", [(0, 2, 5, 7), (2, 2, 0, 7), (2, 2, 5, 0)])
def test_empty_calls(shape, device):
    batch, heads, queries, keys = shape
    q, k = (torch.randn(batch, heads, n, 8, device=device, requires_grad=True) for n in (queries, keys))
    out = hf_cqsa.attention(q, k, k, is_causal=True)
    out.sum().backward()
    assert torch.equal(out, torch.zeros_like(q))
    assert not q.grad.any()


def test_leading_axes_may_be_left_out(device):
    q, k, v = torch.randn(3, 2, 30, 8, device=device)
    for inputs in ((q, k, v), (q[0], k[0], v[0])):
        expected = torch.nn.functional.scaled_dot_product_attention(*inputs, is_causal=True)
        torch.testing.assert_close(hf_cqsa.attention(*inputs, is_causal=True, quorum_size=3), expected)


def test_autocast_casts_like_sdpa(device):
    inputs = qkv(device, torch.float32)
    with torch.autocast(device.type, torch.bfloat16):
        out = attention_on(device, quorum_size=3)(**inputs)
    halved = {name: x.bfloat16() for name, x in inputs.items()}
    assert torch.equal(out, attention_on(device, quorum_size=3)(**halved))


@pytest.mark.parametrize("name", ["causal", "packed", "sinks", "bias"])
def test_compiles_as_one_graph(name, device, monkeypatch):
    monkeypatch.undo()
    torch._dynamo.reset()
    backend = "inductor" if device.type == "cuda" else "aot_eager"
    compiled = torch.compile(attention_on(device, memory_budget="1MiB"), fullgraph=True, backend=backend)
    assert_matches(compiled, naive_attention, case(name, device, torch.float32), torch.float32)
