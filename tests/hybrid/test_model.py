import pytest
import torch
from huggingface_hub.errors import StrictDataclassError
from peft import LoraConfig
from torch.nn.functional import conv1d, rms_norm, silu, softplus
from transformers import DynamicCache
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from hf_cqsa import CQSAHybridConfig, CQSAHybridForCausalLM
from hf_cqsa.compat import CACHE
from hf_cqsa.hybrid.tokens import make_piece
from oracles import naive_attention, recurrent_ssd
from tiny import assert_same, hybrid, hybrid_config, token_ids


@pytest.mark.kernel
@pytest.mark.parametrize(("groups", "padded"), [(1, False), (2, True), (3, False)])
@pytest.mark.usefixtures("poisoned")
def test_the_mixer_is_mamba_2(groups, padded, device, monkeypatch):
    if padded:
        monkeypatch.setattr("hf_cqsa.hybrid.mixer.PADDED_PRODUCTS", 0)
    mixer = hybrid(device, "m", mamba_n_groups=groups).model.layers[0].mamba
    hidden = torch.randn(2, 70, 48, device=device)
    gate, xBC, dt = mixer.in_proj(hidden).split([48, 48 + 24 * groups, 6], -1)
    taps = (x.double() for x in (xBC.mT, mixer.conv1d.weight, mixer.conv1d.bias))
    xBC = silu(conv1d(*taps, padding=3, groups=xBC.shape[-1])[..., :70].mT).float()
    x, B, C = xBC.split([48, 12 * groups, 12 * groups], -1)
    B, C = B.view(2, 70, groups, 12), C.view(2, 70, groups, 12)
    y, _ = recurrent_ssd(x.view(2, 70, 6, 8), softplus(dt + mixer.dt_bias), -mixer.A_log.exp(), B, C, mixer.D)
    normed = rms_norm((y.flatten(2) * silu(gate)).view(2, 70, groups, -1), [48 // groups], eps=1e-6).flatten(2)
    expected = mixer.out_proj(normed * mixer.norm.weight)
    actual = mixer(hidden, make_piece(slice(0, 70), hidden, None, None, None, 0, 0), None)
    assert_same(actual, expected)
    weights = torch.randn_like(actual) / 100
    assert_same(*(torch.autograd.grad(out, list(mixer.parameters()), weights) for out in (actual, expected)))


@pytest.mark.parametrize("attached", ["hook", "forward", "adapter"])
def test_padding_the_projection_skips_nothing_attached_to_it(attached, monkeypatch):
    model, ids = hybrid(layers="m"), token_ids("cpu", 2, 9)
    projection, bare = model.model.layers[0].mamba.in_proj, model(ids).logits
    if attached == "hook":
        projection.register_forward_hook(lambda _, __, out: 2 * out)
    elif attached == "forward":
        projection.forward = lambda x: 2 * x @ projection.weight.T
    else:
        model.add_adapter(LoraConfig(target_modules=["in_proj"], init_lora_weights=False))
    expected = model(ids).logits
    monkeypatch.setattr("hf_cqsa.hybrid.mixer.PADDED_PRODUCTS", 0)
    assert torch.equal(model(ids).logits, expected) and not torch.allclose(expected, bare)


@pytest.mark.kernel
@pytest.mark.parametrize(("window", "sinks"), [(1, 0), (9, 3), (70, 4)])
def test_the_window_sees_the_latest_and_the_first_tokens(window, sinks, device):
    backbone = hybrid(device, "m", local_window=window, local_sinks=sinks, attention_bias=True).model
    local, hidden = backbone.layers[0].self_attn, torch.randn(1, 150, 48, device=device)
    index = torch.arange(150, device=device)
    rotation = backbone.rotary_emb(hidden, index[None])
    q, k, v = (each(hidden).view(1, 150, -1, 16).transpose(1, 2) for each in (local.q_proj, local.k_proj, local.v_proj))
    mask = (index[:, None] - index < window) | (index < sinks)
    expected = local.o_proj(
        naive_attention(*apply_rotary_pos_emb(q, k, *rotation), v, mask, True).transpose(1, 2).flatten(2)
    )
    actual = local(hidden, rotation, make_piece(slice(0, 150), hidden, None, None, None, window, sinks), None)
    assert_same(actual, expected)
    weights = torch.randn_like(actual) / 100
    assert_same(*(torch.autograd.grad(out, list(local.parameters()), weights) for out in (actual, expected)))


def test_attention_layers_go_through_the_interface(device, plans):
    model, ids = hybrid(device), token_ids(device, 1, 300)
    assert model.config._attn_implementation == "cqsa"
    model.config.cqsa_memory_budget = "200KiB"
    logits = model(ids).logits
    assert len(plans()) == 1
    model.set_attn_implementation("eager")
    assert_same(logits, model(ids).logits)
    assert len(plans()) == 1


def test_without_rope_attention_ignores_positions():
    ids = token_ids("cpu", 1, 12)
    for kind, ignores in (("nope", True), ("rope", False)):
        model = hybrid(position_embedding_type=kind)
        stretched = model(ids, position_ids=torch.arange(12)[None] * 9).logits
        assert torch.allclose(stretched, model(ids).logits) == ignores


def test_depth_does_not_inflate_a_new_model():
    def scale(layers):
        model = CQSAHybridForCausalLM(hybrid_config("m" * layers))
        return model(token_ids("cpu", 2, 30), output_hidden_states=True).hidden_states[-2].std()

    assert scale(32) < 1.5 * scale(4)


def test_a_new_model_starts_near_chance():
    model, ids = CQSAHybridForCausalLM(hybrid_config(local_window=4)), token_ids("cpu", 4, 50)
    loss = model(ids, labels=ids).loss
    loss.backward()
    assert abs(loss.exp() / 97 - 1) < 0.05
    assert all(parameter.grad.any() and parameter.grad.isfinite().all() for parameter in model.parameters())


def test_period_and_offset():
    config = CQSAHybridConfig(num_hidden_layers=8, attn_layer_period=4, attn_layer_offset=1)
    assert [layer for layer, kind in enumerate(config.layer_types) if kind == "full_attention"] == [1, 5]
    assert CQSAHybridConfig().layer_types.count("full_attention") == 4


@pytest.mark.parametrize(
    "fields",
    [
        {"mamba_n_groups": 4},
        {"mamba_d_state": 0},
        {"local_window": -1},
        {"local_window": 10**30},
        {"mamba_d_state": True},
        {"router_aux_loss_coef": torch.nan},
        {"attention_dropout": 2.0},
        {"num_experts": 0},
        {"num_experts_per_tok": 5, "num_experts": 4},
        {"expert_layer_offset": 2, "num_experts": 4},
        {"expert_layer_period": 9, "num_experts": 4},
        {"mlp_bias": True, "num_experts": 4},
        {"num_attention_heads": 0},
        {"num_key_value_heads": 0},
        {"head_dim": 15},
        {"format_version": 2},
        {"position_embedding_type": "alibi"},
        {"layer_types": ["sliding_attention"] * 3},
        {"layer_types": ["full_attention"]},
        {"attn_layer_offset": 8, "layer_types": None},
    ],
    ids=str,
)
def test_a_bad_field_is_named(fields):
    with pytest.raises((ValueError, StrictDataclassError), match=next(iter(fields))):
        hybrid_config(**fields)


@pytest.mark.gpu
@pytest.mark.parametrize("use_cache", [False, True])
@torch.no_grad()
def test_a_prompt_through_windows_compiles(use_cache):
    model, ids = hybrid("cuda", local_window=64), token_ids("cuda", 3, 77)
    assert_same(torch.compile(model)(ids, use_cache=use_cache).logits, model(ids).logits)


def test_packing_into_a_cache_is_refused_when_compiled_too():
    model = hybrid()
    packed = {"position_ids": torch.tensor([[0, 1, 0, 1]]), CACHE: DynamicCache(config=model.config)}
    with torch.no_grad(), pytest.raises(RuntimeError, match="Packed documents"):
        torch.compile(model, backend="eager")(token_ids("cpu", 1, 4), **packed)


def test_inputs_that_cannot_be_honoured_are_refused():
    model, ids = hybrid(), token_ids("cpu", 1, 4)
    packed = {"position_ids": torch.tensor([[0, 1, 0, 1]]), CACHE: DynamicCache(config=model.config)}
    for message, arguments in {
        "attention_mask": {"attention_mask": torch.ones(1, 1, 4, 4, dtype=torch.bool)},
        "config=model.config": {CACHE: DynamicCache()},
        "Packed documents": packed,
        "is_causal": {"is_causal": False},
    }.items():
        with pytest.raises(ValueError, match=message):
            model(ids, **arguments)
