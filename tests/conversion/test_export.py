import json
import subprocess
import sys

import pytest
import torch
import transformers
from huggingface_hub.errors import StrictDataclassError
from packaging.version import Version
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, BambaForCausalLM, GenerationConfig, LlamaConfig

from cqsa_conversion import ConversionError, saving
from cqsa_conversion.gate import FIRST_WITH_GROUPED_NORM
from cqsa_conversion.stock import export, exporting
from tiny import LLAMA_3_ROPE, assert_same, hybrid, token_ids, word_tokenizer

HALF_ROPE = {"rope_type": "default", "rope_theta": 5e3, "partial_rotary_factor": 0.5}
BAMBA, GRANITE, MAMBA2 = "BambaForCausalLM", "GraniteMoeHybridForCausalLM", "Mamba2ForCausalLM"
ALL_EXPERTS = {"num_experts": 3, "num_experts_per_tok": 3}
GREEDY = {"max_new_tokens": 4, "do_sample": False, "return_dict_in_generate": True, "output_logits": True}


@pytest.fixture
def out(tmp_path):
    return tmp_path / "stock"


@pytest.fixture
def saved(tmp_path):
    """Call it for a new hybrid and its folder."""

    def save(dtype=torch.float32, **fields):
        model, folder = hybrid(**{"mamba_n_groups": 1} | fields), tmp_path / "hybrid"
        for weight in model.parameters():
            weight.data = weight.data.to(dtype) if weight.shape != (model.config.mamba_n_heads,) else weight.data
        model.generation_config.update(do_sample=True, temperature=0.25)
        model.save_pretrained(folder)
        word_tokenizer().save_pretrained(folder)
        return model, folder

    return save


def config_of(folder):
    return json.loads((folder / "config.json").read_text(), parse_constant=pytest.fail)


def assert_same_model(stock, model):
    ids = token_ids("cpu", 2, 21)
    assert_same(stock(ids, use_cache=False).logits, model(ids).logits)
    assert_same(*(each.generate(ids, **GREEDY).logits for each in (stock, model)))


@pytest.mark.parametrize(
    ("fields", "architecture", "model_class", "expand"),
    [
        ({}, None, BAMBA, 2),
        ({"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}, None, BAMBA, 2),
        ({"rope_parameters": LLAMA_3_ROPE, "mamba_n_heads": 4}, None, BAMBA, 2),
        ({"rope_parameters": HALF_ROPE, "mamba_n_heads": 9}, None, BAMBA, 3),
        ({"layers": "aa", "local_window": 4, "mamba_n_groups": 2}, None, BAMBA, 2),
        ({"rope_parameters": LLAMA_3_ROPE, "attention_bias": True}, "granitemoehybrid", GRANITE, 1),
        ({"position_embedding_type": "nope", "tie_word_embeddings": True}, None, GRANITE, 2),
        (ALL_EXPERTS, None, GRANITE, 1),
        ({"layers": "mm", "intermediate_size": 0, "tie_word_embeddings": True}, None, MAMBA2, 2),
    ],
)
def test_the_stock_class_gives_the_hybrids_logits(fields, architecture, model_class, expand, saved, out):
    model, folder = saved(**fields)
    report = export(folder, out, architecture=architecture)
    stock, config = AutoModelForCausalLM.from_pretrained(out), config_of(out)
    assert type(stock).__name__ == report.model_class == model_class
    assert config.get("mamba_expand", config.get("expand")) == expand
    assert (stock.lm_head.weight is stock.get_input_embeddings().weight) == model.config.tie_word_embeddings
    assert_same_model(stock, model)


def test_the_folder_is_complete_and_needs_nothing_of_ours(saved, out, monkeypatch):
    monkeypatch.setattr(saving, "SHARD_BYTES", 50_000)
    model, folder = saved()
    export(folder, out)
    assert len(list(out.glob("model-*-of-*.safetensors"))) > 2
    assert len({path.stat().st_mode for path in out.iterdir()}) == 1
    assert not [path for path in out.iterdir() if path.suffix == ".py" or b"cqsa" in path.read_bytes().lower()]
    assert AutoTokenizer.from_pretrained(out)("5 17").input_ids == [5, 17]
    assert GenerationConfig.from_pretrained(out).temperature == 0.25
    assert_same_model(AutoModelForCausalLM.from_pretrained(out), model)


def test_granite_has_the_names_that_serving_engines_read(saved, out):
    report = export(saved(**ALL_EXPERTS)[1], out)
    assert config_of(out)["layer_types"] == ["mamba", "attention", "mamba"]
    assert "model.layers.0.block_sparse_moe.router.layer.weight" in load_file(out / "model.safetensors")
    assert any("llama.cpp" in note for note in report.notes)


def test_several_groups_are_right_or_refused_by_the_loader(saved, out):
    model, folder = saved(mamba_n_groups=2)
    report = export(folder, out)
    assert FIRST_WITH_GROUPED_NORM in report.notes[-1]
    assert config_of(out)["mamba_n_groups"] == 2
    assert AutoTokenizer.from_pretrained(out)("5 17").input_ids == [5, 17]
    for loader in (AutoModelForCausalLM, BambaForCausalLM):
        if Version(transformers.__version__) >= Version(FIRST_WITH_GROUPED_NORM):
            assert_same_model(loader.from_pretrained(out), model)
        else:
            with pytest.raises((ValueError, StrictDataclassError), match=f">={FIRST_WITH_GROUPED_NORM}"):
                loader.from_pretrained(out)


def test_half_precision_keeps_its_bits_and_is_checked_in_fp32(saved, out):
    model, folder = saved(torch.bfloat16, mamba_n_heads=12)
    assert export(folder, out).logit_difference < 1e-5
    stored = load_file(out / "model.safetensors")
    assert config_of(out)["dtype"] == "bfloat16"
    for name, weight in model.model.layers[0].mamba.state_dict(prefix="model.layers.0.mamba.").items():
        torch.testing.assert_close(stored[name], weight, atol=0, rtol=0)


BESIDE_CUDA_PACKAGES = """
import sys, types

def cuda_only(*args, **kwargs):
    raise ValueError("a CUDA kernel was called on a CPU")

scans = types.SimpleNamespace(ssd_combined=types.SimpleNamespace(mamba_chunk_scan_combined=cuda_only))
sys.modules["mamba_ssm"] = types.SimpleNamespace(ops=types.SimpleNamespace(triton=scans), __spec__=None)
sys.modules["causal_conv1d"] = types.SimpleNamespace(causal_conv1d_fn=cuda_only, __spec__=None)

from cqsa_conversion.stock import export, import_stock

for folder in sys.argv[1:]:
    print(export(folder, f"{folder}-stock").logit_difference)
    print(import_stock(f"{folder}-stock", f"{folder}-back").logit_difference)
"""


def test_the_check_runs_with_mamba_ssm_installed(saved, tmp_path):
    forms = {"bamba": {}, "mamba2": {"layers": "mm", "intermediate_size": 0}}
    folders = [saved(**fields)[1].rename(tmp_path / name) for name, fields in forms.items()]
    printed = subprocess.check_output([sys.executable, "-c", BESIDE_CUDA_PACKAGES, *folders], text=True)
    assert [float(line) < 1e-5 for line in printed.split()] == [True] * 4


@pytest.mark.parametrize("fault", [{"rms_norm_eps": 1e-4}, {"rope_parameters": HALF_ROPE}], ids=str)
def test_the_check_notices_a_wrong_config(fault, saved, out, monkeypatch):
    write = exporting.write_json
    monkeypatch.setattr(exporting, "write_json", lambda path, fields: write(path, fields | fault))
    with pytest.raises(ConversionError, match="differ from the hybrid's"):
        export(saved(torch.bfloat16)[1], out)
    assert [path.name for path in out.parent.iterdir()] == ["hybrid"]


@pytest.mark.parametrize(
    ("fields", "architecture", "message"),
    [
        ({"local_window": 4}, None, "local_window of 4.*--window 0"),
        ({"use_qk_norm": True}, None, "use_qk_norm"),
        ({"hidden_act": "gelu"}, None, "'gelu'"),
        ({"num_experts": 3}, None, "softmax over all 3"),
        ({"intermediate_size": 0}, None, "without an MLP.*mamba2 cannot hold attention"),
        (ALL_EXPERTS | {"rope_parameters": HALF_ROPE}, None, "experts.*partial_rotary_factor"),
        ({"mlp_bias": True}, "granitemoehybrid", "mlp_bias. Export as bamba"),
        ({"mamba_n_heads": 5, "mamba_d_head": 7}, None, "48 copies"),
        ({"layers": "mm"}, None, "no attention layer.*mamba2 cannot hold MLPs"),
        ({}, "jamba", "one of"),
    ],
)
def test_what_cannot_be_expressed_is_refused(fields, architecture, message, saved, out):
    with pytest.raises(ConversionError, match=message):
        export(saved(**fields)[1], out, architecture=architecture)
    assert not out.exists()


def test_bad_sources_are_refused(saved, out, tmp_path):
    def refused(source, message):
        with pytest.raises(ConversionError, match=message):
            export(source, out)

    refused(tmp_path, "no config.json")
    LlamaConfig().save_pretrained(tmp_path / "llama")
    refused(tmp_path / "llama", "'llama'")
    model, folder = saved()
    model.lm_head.weight.data[3] = torch.nan
    model.save_pretrained(folder)
    refused(folder, "not finite")
    (folder / "model.safetensors").rename(tmp_path / "weights")
    refused(folder, "missing or damaged")
    (tmp_path / "weights").rename(folder / "model.safetensors")
    get_peft_model(model, LoraConfig()).save_pretrained(folder)
    refused(folder, "merge_and_unload")
