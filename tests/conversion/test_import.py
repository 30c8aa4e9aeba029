import json
import math

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from cqsa_conversion import ConversionError
from cqsa_conversion.stock import export, import_stock
from cqsa_conversion.stock.releases import normalise_by_group
from hf_cqsa import CQSAHybridForCausalLM
from teachers import command, edit_weights
from tiny import SIZES, assert_same, randomised, token_ids, word_tokenizer

COMMON = {name: SIZES[name] for name in ("vocab_size", "hidden_size", "pad_token_id", "bos_token_id", "eos_token_id")}
FAMILIES = {
    "bamba": {
        **{"intermediate_size": 40, "num_attention_heads": 4, "num_key_value_heads": 2, "attn_layer_indices": [1]},
        **{"mamba_n_heads": 6, "mamba_d_state": 12, "mamba_chunk_size": 8},
    },
    "mamba2": {"num_heads": 12, "head_dim": 8, "state_size": 12, "n_groups": 1, "chunk_size": 8},
}
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 65536}


@pytest.fixture
def source(tmp_path):
    return tmp_path / "stock"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "hybrid"


def save_stock(folder, family, dtype=torch.float32, **fields):
    config = AutoConfig.for_model(family, num_hidden_layers=3, **COMMON | FAMILIES[family] | fields)
    model = randomised(AutoModelForCausalLM.from_config(config)).to(dtype)
    model.generation_config.update(do_sample=True, temperature=0.25)
    model.save_pretrained(folder)
    word_tokenizer().save_pretrained(folder)
    return model


@pytest.mark.parametrize(
    ("family", "fields"),
    [
        ("bamba", {}),
        ("bamba", {"attention_bias": True, "mlp_bias": True, "mamba_conv_bias": False, "rope_parameters": YARN}),
        ("mamba2", {"tie_word_embeddings": True}),
        ("mamba2", {"n_groups": 4, "use_conv_bias": False, "residual_in_fp32": False, "conv_kernel": 3}),
    ],
)
def test_the_hybrid_gives_the_stock_logits(family, fields, source, out):
    stock, ids = save_stock(source, family, **fields), token_ids("cpu", 2, 21)
    if family == "mamba2":
        for layer in stock.backbone.layers:
            normalise_by_group(layer.mixer)
    report = import_stock(source, out)
    model = AutoModelForCausalLM.from_pretrained(out)
    assert type(model) is CQSAHybridForCausalLM
    assert (report.attention_layers, report.layers) == ([1] if family == "bamba" else [], 3)
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == stock.config.tie_word_embeddings
    assert_same(model(ids).logits, stock(ids, use_cache=False).logits)
    assert model.generation_config.temperature == 0.25
    assert AutoTokenizer.from_pretrained(out)("5 17").input_ids == [5, 17]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_round_trip_keeps_every_bit(family, source, out, tmp_path):
    def refine_decays(weights):
        for name in weights:
            if name.endswith(("A_log", "dt_bias", ".D")):
                weights[name] = weights[name].float() + 1e-4

    save_stock(source, family, torch.bfloat16)
    original = edit_weights(source, refine_decays)
    assert import_stock(source, out).logit_difference < 1e-5
    export(out, tmp_path / "again")
    torch.testing.assert_close(load_file(tmp_path / "again/model.safetensors"), original, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("family", "older"),
    [
        ("bamba", {"rope_theta": 10000.0, "rope_scaling": None, "attn_rotary_emb": 6}),
        ("mamba2", {"intermediate_size": 96, "norm_before_gate": True, "rms_norm": True}),
    ],
)
def test_configs_as_older_releases_wrote_them(family, older, source, out):
    save_stock(source, family, torch.bfloat16)
    ids = token_ids("cpu", 1, 21)
    fields = json.loads((source / "config.json").read_text())
    for newer in ("rope_parameters", "partial_rotary_factor"):
        fields.pop(newer, None)
    fields |= older | {"time_step_limit": [0.0, math.inf], "torch_dtype": fields.pop("dtype")}
    (source / "config.json").write_text(json.dumps(fields))
    import_stock(source, out)
    assert json.loads((out / "config.json").read_text(), parse_constant=pytest.fail)["dtype"] == "bfloat16"
    stock, model = (AutoModelForCausalLM.from_pretrained(each, dtype=torch.float32) for each in (source, out))
    assert_same(model(ids).logits, stock(ids, use_cache=False).logits)


@pytest.mark.parametrize(
    ("family", "fields"),
    [
        ("bamba", {"mamba_proj_bias": True}),
        ("bamba", {"hidden_act": "gelu"}),
        ("bamba", {"time_step_limit": (0.0, 100.0)}),
        ("mamba2", {"time_step_limit": (0.001, math.inf)}),
        ("mamba2", {"use_bias": True}),
    ],
)
def test_what_cannot_be_expressed_is_refused_by_name(family, fields, source, out):
    save_stock(source, family, **fields)
    with pytest.raises(ConversionError, match=next(iter(fields))):
        import_stock(source, out)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda weights: weights.update({"backbone.extra": torch.ones(1)}), "left over.*backbone.extra"),
        (lambda weights: weights.pop("backbone.layers.1.mixer.conv1d.bias"), "missing.*1.mamba.conv1d.bias"),
        (lambda weights: weights.update({"backbone.norm_f.weight": torch.ones(5)}), "wrong shape.*norm"),
    ],
)
def test_every_tensor_is_accounted_for(edit, message, source, out):
    save_stock(source, "mamba2")
    edit_weights(source, edit)
    with pytest.raises(ConversionError, match=message):
        import_stock(source, out)
    assert not out.exists()


@pytest.mark.parametrize("family", FAMILIES)
def test_a_missing_tokenizer_is_refused(family, source, out):
    save_stock(source, family)
    for path in source.glob("tokenizer*"):
        path.unlink()
    with pytest.raises(ConversionError, match="tokenizer"):
        import_stock(source, out)


@pytest.mark.parametrize(("family", "field"), [("bamba", "mamba_n_groups"), ("mamba2", "n_groups")])
def test_an_export_that_older_releases_refuse_comes_back_on_any(family, field, source, out, tmp_path):
    save_stock(source, family, **{field: 2})
    import_stock(source, out)
    export(out, tmp_path / "gated")
    assert "same weights" in command("convert", tmp_path / "gated", tmp_path / "back").output
    first, back = (load_file(folder / "model.safetensors") for folder in (out, tmp_path / "back"))
    torch.testing.assert_close(back, first, atol=0, rtol=0)


def test_the_commands_go_there_and_back_with_the_licence(source, out, tmp_path):
    stock, ids, back = save_stock(source, "bamba"), token_ids("cpu", 1, 9), tmp_path / "back"
    (source / "LICENSE").write_text("Terms")
    refused = command("convert", source, out, "--tokens", 0, "--window", 8)
    assert refused.exit_code == 1 and "Leave out --window, --tokens" in refused.output
    assert "same weights" in command("convert", source, out).output
    assert "as BambaForCausalLM" in command("export", out, back).output
    assert_same(AutoModelForCausalLM.from_pretrained(back)(ids).logits, stock(ids).logits)
    assert (back / "LICENSE").read_text() == "Terms"
    assert "must be one of" in command("export", out, tmp_path / "other", "--architecture", "jamba").output


@pytest.mark.parametrize(
    "settings",
    [{"return_dict": False}, {"attn_implementation": "flash_attention_2"}, {"pad_token_id": 97}],
    ids=lambda settings: next(iter(settings)),
)
def test_settings_that_do_not_touch_the_weights(settings, source, out):
    stock, ids = save_stock(source, "mamba2", num_heads=32, head_dim=3), token_ids("cpu", 1, 9)
    (source / "config.json").write_text(json.dumps(json.loads((source / "config.json").read_text()) | settings))
    import_stock(source, out)
    assert_same(AutoModelForCausalLM.from_pretrained(out)(ids, return_dict=True).logits, stock(ids).logits)
