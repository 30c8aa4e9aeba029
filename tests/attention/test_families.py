"""Stock models under "cqsa", against "eager"."""

import copy

import pytest
import torch
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    DynamicCache,
    LlamaConfig,
    StaticCache,
    masking_utils,
)

import hf_cqsa
from hf_cqsa.attention import lazy_mask
from hf_cqsa.attention.interface import cqsa_attention
from hf_cqsa.attention.lazy_mask import describe_mask
from hf_cqsa.compat import CACHE
from probes import peak_bytes
from tiny import SIZES, assert_same, randomised, token_ids

ALTERNATING = {"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]}
DECODERS = {
    "llama": {},
    "mistral": {"sliding_window": 9},
    "qwen3": {},
    "gemma2": ALTERNATING | {"attn_logit_softcapping": 0.7, "query_pre_attn_scalar": 9},
    "gemma3_text": ALTERNATING,
    "gpt_oss": ALTERNATING | {"num_local_experts": 2, "num_experts_per_tok": 2},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True, "num_key_value_heads": None, "head_dim": None},
    "opt": {"ffn_dim": 40, "word_embed_proj_dim": 48, "num_key_value_heads": None, "head_dim": None},
    "gpt_neox": {"num_key_value_heads": None, "head_dim": None},
    "phi3": {},
    "deepseek_v3": {
        "num_key_value_heads": 4,
        "head_dim": None,
        "q_lora_rank": 16,
        "kv_lora_rank": 16,
        "qk_rope_head_dim": 8,
        "qk_nope_head_dim": 16,
        "v_head_dim": 12,
    },
    "llama4_text": {
        "attention_chunk_size": 11,
        "moe_layers": [],
        "intermediate_size_mlp": 40,
        "no_rope_layer_interval": 2,
    },
}
ENCODERS = {
    "bert": {},
    "modernbert": {"local_attention": 10, "global_attn_every_n_layers": 2, "cls_token_id": 1, "sep_token_id": 2},
    "t5": {"d_ff": 40, "head_dim": 16, "num_decoder_layers": 2},
    "bart": {"encoder_ffn_dim": 40, "decoder_ffn_dim": 40, "decoder_layers": 2, "decoder_attention_heads": 4},
}
GREEDY = {"max_new_tokens": 6, "do_sample": False, "disable_compile": True}


def pair(family, device, budget="150KiB"):
    """The same weights under "cqsa" and under "eager"."""
    own = DECODERS[family] if family in DECODERS else {"num_key_value_heads": None, "head_dim": None} | ENCODERS[family]
    fields = SIZES | {"num_hidden_layers": 2} | own
    fields = {name: value for name, value in fields.items() if value is not None or name.endswith("token_id")}
    config = AutoConfig.for_model(family, **fields, cqsa_memory_budget=budget)
    auto = AutoModelForCausalLM if family in DECODERS else AutoModel
    ours, eager = (auto.from_config(copy.deepcopy(config), attn_implementation=name) for name in ("cqsa", "eager"))
    ours.load_state_dict(randomised(eager).state_dict())
    return ours.eval().to(device), eager.to(device)


def assert_same_pass(models, real, **inputs):
    """Outputs at the real tokens, and every parameter's gradient."""
    results = []
    for model in models:
        output = model(**inputs)[0][real]
        weights = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).to(output) / output.shape[0]
        results.append((output, torch.autograd.grad(output, list(model.parameters()), weights, materialize_grads=True)))
    assert_same(*results)


def padding(device, gaps):
    mask = torch.ones(3, 45, dtype=torch.long, device=device)
    mask[1, :13] = 0
    mask[2, slice(20, 26) if gaps else slice(0, 1)] = 0
    return mask


@pytest.mark.parametrize("family", DECODERS)
@pytest.mark.parametrize("gaps", [False, True])
def test_padded_decoders(family, gaps, device):
    mask = padding(device, gaps)
    mask[0, -4:] = 0
    assert_same_pass(pair(family, device), mask.bool(), input_ids=token_ids(device, 3, 45), attention_mask=mask)


@pytest.mark.parametrize("family", DECODERS)
def test_packed_decoders(family, device, plans):
    positions = torch.cat([torch.arange(n) for n in (17, 1, 27)]).to(device)[None]
    inputs = {"input_ids": token_ids(device, 2, 45), "position_ids": positions, "use_cache": False}
    assert_same_pass(pair(family, device), torch.ones(2, 45, dtype=torch.bool), **inputs)
    assert not any(plan.work.mask_bytes for plan in plans()), "the mask was recognised, not evaluated"


@pytest.mark.parametrize(
    ("family", "option", "value"),
    [("gemma2", "attn_logit_softcapping", None), ("gemma2", "scaling", 0.25), ("gpt_oss", "sinks", -99.0)],
)
def test_an_option_that_changes_eager_changes_cqsa_alike(family, option, value, device):
    (ours, eager), ids = pair(family, device), token_ids(device, 2, 45)
    before = eager(ids).logits
    for layer in (*ours.model.layers, *eager.model.layers):
        if option == "sinks":
            layer.self_attn.sinks.data.fill_(value)
        else:
            setattr(layer.self_attn, option, value)
    assert (eager(ids).logits - before).abs().max() > 1e-3
    assert_same(ours(ids).logits, eager(ids).logits)


def test_dropout_reaches_the_attention_function(device):
    q = torch.randn(1, 2, 9, 8, device=device)
    assert not cqsa_attention(torch.nn.Module(), q, q, q, None, dropout=1.0)[0].any()


@pytest.mark.parametrize("family", DECODERS)
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generation(family, cache, device):
    ours, eager = pair(family, device, budget=None)
    inputs = {"input_ids": token_ids(device, 3, 45), "attention_mask": padding(device, gaps=False)}
    options = GREEDY | {"output_logits": True, "return_dict_in_generate": True}
    if family == "llama4_text" and cache == "static" and CACHE != "cache":
        pytest.skip("this release cannot give Llama 4 a static cache")
    assert_same(
        ours.generate(**inputs, **options, cache_implementation=cache).logits,
        eager.generate(**inputs, **options).logits,
    )


@pytest.mark.parametrize("family", ["llama", "mistral"])
@pytest.mark.parametrize("static", [False, True])
def test_several_tokens_on_a_cache(family, static, device):
    ours, eager = pair(family, device)
    ids = token_ids(device, 2, 45)
    cache = StaticCache(ours.config, max_cache_len=70) if static else DynamicCache(config=ours.config)
    with torch.no_grad():
        pieces = [ours(piece, **{CACHE: cache}).logits for piece in ids.split([5, 1, 7, 32], 1)]
        assert_same(torch.cat(pieces, 1), eager(ids).logits)


@pytest.mark.parametrize("family", ENCODERS)
def test_encoders(family, device):
    mask = padding(device, gaps=True)
    inputs, real = {"input_ids": token_ids(device, 3, 45), "attention_mask": mask}, mask.bool()
    if family in ("t5", "bart"):
        inputs["decoder_input_ids"], real = token_ids(device, 3, 19), torch.ones(3, 19, dtype=torch.bool)
    assert_same_pass(pair(family, device), real, **inputs)


@pytest.mark.parametrize("boolean", [False, True])
def test_a_mask_of_four_axes(boolean, device):
    ours, eager = pair("llama", device)
    ids, allowed = token_ids(device, 2, 45), (torch.rand(2, 1, 45, 45) < 0.5).to(device)
    additive = torch.zeros(allowed.shape, device=device).masked_fill(~allowed, torch.finfo(torch.float32).min)
    assert_same(
        ours(ids, attention_mask=allowed if boolean else additive).logits, eager(ids, attention_mask=additive).logits
    )


@pytest.mark.parametrize("overlay", ["or_mask_function", "block_sequence_ids"])
def test_masks_with_no_short_description(overlay, device, plans):
    models, ids, mask = pair("llama", device, budget="80KiB"), token_ids(device, 3, 45), padding(device, gaps=True)
    prefix = torch.tensor([30, 20, 5], device=device)
    overlays = {
        "or_mask_function": lambda row, head, query, key: key < prefix[row],
        "block_sequence_ids": torch.where(torch.arange(45, device=device) < prefix[:, None], 0, -1),
    }
    logits = []
    for model in models:
        embeds = model.model.embed_tokens(ids)
        built = masking_utils.create_causal_mask(model.config, embeds, mask, None, **{overlay: overlays[overlay]})
        logits.append(model(ids, attention_mask=built).logits[mask.bool()])
    assert_same(*logits)
    assert all(plan.num_tasks > 1 for plan in plans())


def test_cumulative_lengths_separate_documents(device):
    ours, eager = pair("llama", device)
    ids, ends = token_ids(device, 1, 45), torch.tensor([0, 17, 18, 45, 45], dtype=torch.int32, device=device)
    apart = torch.cat([eager(document).logits for document in ids.split([17, 1, 27], 1)], 1)
    assert_same(ours(ids, cu_seq_lens_q=ends, cu_seq_lens_k=ends).logits, apart)
    with pytest.raises(NotImplementedError, match="cu_seq_lens_k"):
        ours(ids, cu_seq_lens_q=ends, cu_seq_lens_k=ends.clamp(max=17))


def test_no_square_mask_is_built(device):
    model = pair("mistral", device, budget=None)[0].model
    ids, mask = token_ids(device, 1, 2**14), torch.ones(1, 2**14, dtype=torch.long, device=device)
    mask[0, :50] = mask[0, 900:950] = 0
    with torch.no_grad():
        model(ids[:, :99])
        assert peak_bytes(lambda: model(ids, attention_mask=mask), device)[0] < 2**28 // 4


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_replays_dropout(reentrant, device):
    model, ids = pair("gpt2", device)[0].train(), token_ids(device, 2, 45)
    gradients = []
    for _ in range(2):
        torch.manual_seed(3)
        model(ids, labels=ids).loss.backward()
        gradients.append([parameter.grad for parameter in model.parameters()])
        model.zero_grad()
        model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": reentrant})
    assert_same(*gradients)


@pytest.mark.parametrize("family", ["llama", pytest.param("gemma2", marks=pytest.mark.slow)])
@pytest.mark.parametrize("long", [False, True], ids=["one graph", "mask outside the graph"])
def test_a_model_compiles(family, long, device, monkeypatch):
    torch._dynamo.reset()
    if long:
        monkeypatch.setattr(lazy_mask, "COMPILED_MASK_PAIRS", 0)
    (ours, eager), mask = pair(family, device), padding(device, gaps=True)
    ours.compile(fullgraph=not long, backend="aot_eager")
    ids, positions = token_ids(device, 3, 45), (torch.arange(45, device=device) % 20)[None]
    assert_same_pass((ours, eager), mask.bool(), input_ids=ids, attention_mask=mask, use_cache=False)
    assert_same_pass(
        (ours, eager), torch.ones_like(mask).bool(), input_ids=ids, position_ids=positions, use_cache=False
    )


def test_a_budget_reaches_every_config():
    model, ids = pair("t5", "cpu")[0], token_ids("cpu", 1, 9)
    hf_cqsa.set_memory_budget(model, 1)
    with pytest.raises(ValueError, match="budget of 1 bytes"):
        model(ids, decoder_input_ids=ids)


def test_the_result_is_not_copied_to_change_its_layout(device):
    q, module = torch.randn(1, 8, 2048, 64, device=device), torch.nn.Module()
    module.config = LlamaConfig(cqsa_memory_budget="1MiB")
    peak, (out, _) = peak_bytes(lambda: cqsa_attention(module, q, q, q, None, sliding_window=64), device)
    assert peak <= out.nbytes + 2**20


def test_without_a_mask_only_a_causal_module_is_causal():
    q, module = torch.randn(1, 2, 9, 8), torch.nn.Module()
    for causal in (False, True):
        expected = torch.nn.functional.scaled_dot_product_attention(q, q, q, is_causal=causal)
        assert_same(cqsa_attention(module, q, q, q)[0], expected.transpose(1, 2))
        module.is_causal = True


def test_the_mask_survives_being_moved():
    mask = describe_mask(1, 4, 4)
    assert mask.to("cpu", non_blocking=True).contiguous().detach().description.upper == 0


@pytest.mark.parametrize("family", ["bloom", "mpt", "xglm"])
def test_a_model_that_computes_with_its_mask_is_refused(family):
    config = AutoConfig.for_model(family, vocab_size=97, hidden_size=32, num_hidden_layers=1, num_attention_heads=4)
    with pytest.raises((NotImplementedError, ValueError), match=r"cqsa|mask should be of size"):
        AutoModelForCausalLM.from_config(config, attn_implementation="cqsa")(token_ids("cpu", 1, 9))


@pytest.mark.parametrize("keyword", ["indices", "block_indices", "head_mask", "output_attentions"])
def test_a_keyword_that_cannot_be_honoured_is_refused(keyword):
    q = torch.randn(1, 1, 4, 8)
    with pytest.raises(NotImplementedError, match=keyword):
        cqsa_attention(torch.nn.Module(), q, q, q, None, **{keyword: torch.ones(1)})
