import json

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast
from typer.testing import CliRunner

from cqsa_conversion import ConversionError
from cqsa_conversion.calibration import FLOOR
from cqsa_conversion.cli import app
from cqsa_conversion.convert import convert
from cqsa_conversion.weights import hybrid_config, map_weights
from hf_cqsa import CQSAHybridForCausalLM
from tiny import SIZES, assert_same, randomised, token_ids

LLAMA_3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5e3,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
VARIANTS = {
    "plain": {},
    "everything": {
        "attention_bias": True,
        "mlp_bias": True,
        "tie_word_embeddings": True,
        "rope_parameters": LLAMA_3_ROPE,
    },
}


def save_llama(folder, quiet_layers=(), dtype=torch.float32, **fields):
    model = randomised(
        LlamaForCausalLM(LlamaConfig(**SIZES, num_hidden_layers=4, max_position_embeddings=200, **fields))
    )
    for layer in quiet_layers:
        model.model.layers[layer].self_attn.o_proj.weight.data *= 0.01
    model.generation_config.update(do_sample=True, temperature=0.25)
    model.to(dtype).save_pretrained(folder)
    characters = Tokenizer(models.WordLevel({chr(32 + index): index for index in range(97)}, unk_token="?"))
    characters.pre_tokenizer = pre_tokenizers.Split("", "isolated")
    PreTrainedTokenizerFast(tokenizer_object=characters, chat_template="é{{ messages[0].content }}").save_pretrained(
        folder
    )
    return folder


@pytest.fixture
def source(tmp_path):
    return save_llama(tmp_path / "llama")


def run(*arguments):
    return CliRunner().invoke(app, ["convert", *map(str, arguments)])


@pytest.mark.parametrize("variant", VARIANTS)
def test_replacing_no_layer_reproduces_the_teacher(variant, tmp_path, device):
    source, ids = save_llama(tmp_path / "llama", **VARIANTS[variant]), token_ids(device, 2, 90)
    assert convert(source, tmp_path / "out", attention_ratio=1, device=device).divergence == 0
    teacher, hybrid = (AutoModelForCausalLM.from_pretrained(path).to(device) for path in (source, tmp_path / "out"))
    assert isinstance(hybrid, CQSAHybridForCausalLM)
    torch.testing.assert_close(hybrid.state_dict(), teacher.state_dict(), atol=0, rtol=0)
    assert_same(hybrid(ids).logits, teacher(ids).logits)


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_window_over_everything_reproduces_the_teacher(variant, tmp_path):
    source, ids = save_llama(tmp_path / "llama", **VARIANTS[variant]), token_ids("cpu", 2, 90)
    convert(source, tmp_path / "out", attention_layers=[1], window=200, device="cpu")
    teacher, hybrid = (AutoModelForCausalLM.from_pretrained(path) for path in (source, tmp_path / "out"))
    assert_same(hybrid(ids).logits, teacher(ids).logits)


@pytest.mark.parametrize("window", [0, 8])
def test_the_layers_that_matter_keep_attention(window, tmp_path, device):
    source = save_llama(tmp_path / "llama", quiet_layers=[0, 3], attention_bias=window > 0)
    report = convert(source, tmp_path / "out", attention_ratio=0.5, window=window, device=device)
    assert report.attention_layers == [1, 2]


@pytest.mark.parametrize("window", [0, 8])
def test_the_mixers_do_no_harm(window, tmp_path):
    source, ids = save_llama(tmp_path / "llama", attention_bias=True), token_ids("cpu", 8, 150)
    convert(source, tmp_path / "out", attention_layers=[3], window=window, device="cpu")
    teacher, hybrid = (AutoModelForCausalLM.from_pretrained(path) for path in (source, tmp_path / "out"))

    def error():
        return (hybrid(ids).logits - teacher(ids).logits).norm()

    fitted = error()
    for layer in hybrid.model.layers[:3]:
        assert layer.mamba.norm.weight.any()
        layer.mamba.norm.weight.data.zero_()
    # In a random model far tokens are noise, so the most a mixer can do there is to stay at its floor.
    assert fitted <= error() * (1 + FLOOR if window else 1)


def test_the_command_saves_everything_in_the_source_dtype(tmp_path):
    source, out = save_llama(tmp_path / "llama", dtype=torch.bfloat16), tmp_path / "new" / "out"
    result = run(source, out, "--tokens", 0, "--window", 16)
    assert result.exit_code == 0, result.output
    assert "attention in 1 of 4 layers" in result.output
    assert "Choosing attention layers" in result.output
    assert AutoTokenizer.from_pretrained(out).chat_template == "é{{ messages[0].content }}"
    model = AutoModelForCausalLM.from_pretrained(out, attn_implementation="cqsa")
    assert (model.dtype, model.generation_config.temperature, model.config.local_window) == (torch.bfloat16, 0.25, 16)
    converted = load_file(out / "model.safetensors")
    assert all(torch.equal(converted[name], weight) for name, weight in load_file(source / "model.safetensors").items())
    assert [path.name for path in out.parent.iterdir()] == ["out"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--tokens", 5], "--tokens 0"),
        (["--attention-ratio", "1/0"], "such as 1/4"),
        (["--attention-ratio", "3"], "between 0 and 1"),
        (["--attention-layers", "1;2"], "such as 3,7"),
        (["--attention-layers", "1,4"], "layers 0 to 3"),
        (["--attention-layers", "1", "--attention-ratio", "1/2"], "not both"),
        (["--window", -1], "window"),
        (["--device", "gpu"], "device"),
    ],
)
def test_a_bad_option_is_named(options, message, source, tmp_path):
    result = run(source, tmp_path / "out", *options)
    assert (result.exit_code, message in result.output) == (1, True), result.output
    assert [path.name for path in tmp_path.iterdir()] == ["llama"]


def edit_config(folder, **fields):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def edit_weights(folder, edit):
    save_file(edit(load_file(folder / "model.safetensors")), folder / "model.safetensors")


DAMAGE = {
    "mistral": lambda folder: edit_config(folder, model_type="mistral"),
    "mismatched": lambda folder: edit_config(folder, vocab_size=99),
    "adapter": lambda folder: get_peft_model(LlamaForCausalLM.from_pretrained(folder), LoraConfig()).save_pretrained(
        folder
    ),
    "quantised": lambda folder: edit_config(folder, quantization_config={"bits": 4}),
    "config.json": lambda folder: (folder / "config.json").unlink(),
    "tokenizer": lambda folder: [path.unlink() for path in folder.glob("tokenizer*")],
    "damaged": lambda folder: (folder / "model.safetensors").write_bytes(
        (folder / "model.safetensors").read_bytes()[:9000]
    ),
    "score.weight": lambda folder: edit_weights(folder, lambda weights: weights | {"score.weight": torch.ones(1)}),
    "model.norm.weight": lambda folder: edit_weights(
        folder, lambda w: {k: v for k, v in w.items() if k != "model.norm.weight"}
    ),
    "not finite": lambda folder: edit_weights(
        folder, lambda w: w | {"model.norm.weight": torch.full((48,), torch.nan)}
    ),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_bad_source_is_refused_by_name(cause, source, tmp_path):
    DAMAGE[cause](source)
    result = run(source, tmp_path / "out")
    assert (result.exit_code, cause in result.output.split("Error: ")[-1]) == (1, True), result.output
    assert [path.name for path in tmp_path.iterdir()] == ["llama"]


@pytest.mark.parametrize("window", [0, 8])
def test_pruned_heads_get_ordinary_scales(window, source, tmp_path):
    pruned = "model.layers.0.self_attn.o_proj.weight"
    edit_weights(source, lambda weights: weights | {pruned: weights[pruned] * (torch.arange(64) >= 32)})
    convert(source, tmp_path / "out", attention_layers=[3], window=window, device="cpu")
    assert load_file(tmp_path / "out" / "model.safetensors")["model.layers.0.mamba.norm.weight"].max() < 10


def test_a_generation_config_that_would_not_be_saved_today_is_kept(source, tmp_path):
    (source / "generation_config.json").write_text('{"temperature": 0.9, "top_p": 0.6}')
    convert(source, tmp_path / "out", attention_layers=[3], device="cpu")
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "out").generation_config.top_p == 0.6


def test_nothing_is_overwritten(source):
    before = {path: path.read_bytes() for path in source.iterdir()}
    for out in (source, source / "config.json"):
        assert "never overwritten" in run(source, out).output
    assert {path: path.read_bytes() for path in source.iterdir()} == before


def test_a_failed_save_leaves_nothing(source, tmp_path, monkeypatch):
    def disk_full(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(PreTrainedTokenizerFast, "save_pretrained", disk_full)
    assert "No space left" in run(source, tmp_path / "out", "--attention-layers", "0").output
    assert [path.name for path in tmp_path.iterdir()] == ["llama"]


def test_the_table_stops_at_a_leftover(source):
    teacher = LlamaForCausalLM.from_pretrained(source)
    weights = teacher.state_dict()
    with pytest.raises(ConversionError, match="q_norm"):
        map_weights(
            weights | {"model.layers.0.self_attn.q_norm.weight": None}, weights, hybrid_config(teacher.config, [], 8)
        )
