import json
from types import SimpleNamespace

import pytest
import torch
from huggingface_hub import ModelCard
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from cqsa_conversion import ConversionError, card
from cqsa_conversion.calibration import FLOOR
from cqsa_conversion.choice import choose_layers, swap_layers
from cqsa_conversion.convert import convert
from cqsa_conversion.loading import load_model
from cqsa_conversion.teacher import Teacher
from cqsa_conversion.text.sample import sample_text
from cqsa_conversion.weights import hybrid_config, refuse_leftovers
from hf_cqsa import CQSAHybridForCausalLM
from teachers import command, edit_weights, save_teacher
from tiny import LLAMA_3_ROPE, assert_same, token_ids

VARIANTS = {
    "plain": {},
    "everything": {
        "attention_bias": True,
        "mlp_bias": True,
        "tie_word_embeddings": True,
        "rope_parameters": LLAMA_3_ROPE,
    },
    "mha in shards": {"num_key_value_heads": 4, "shard": "20KB", "partial_rotary_factor": 0.5},
    "mistral": {"family": "mistral", "sliding_window": None},
    "qwen2": {"family": "qwen2", "sliding_window": 8, "use_sliding_window": False},
    "qwen3": {"family": "qwen3", "tie_word_embeddings": True},
}
pytestmark = pytest.mark.usefixtures("brief_evaluation")


def run(*arguments):
    return command("convert", *arguments)


@pytest.mark.parametrize("variant", VARIANTS)
def test_replacing_no_layer_reproduces_the_teacher(variant, tmp_path, device):
    source, ids = save_teacher(tmp_path / "llama", **VARIANTS[variant]), token_ids(device, 2, 90)
    figures = convert(source, tmp_path / "out", attention_ratio=1, device=device).evaluation.model
    assert abs(figures.divergence) < 1e-6 and figures.agreement == 1
    teacher, hybrid = (AutoModelForCausalLM.from_pretrained(path).to(device) for path in (source, tmp_path / "out"))
    assert isinstance(hybrid, CQSAHybridForCausalLM)
    assert all(torch.equal(hybrid.state_dict()[name], weight) for name, weight in teacher.state_dict().items())
    assert_same(hybrid(ids).logits, teacher(ids).logits)


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_window_over_everything_reproduces_the_teacher(variant, tmp_path):
    source, ids = save_teacher(tmp_path / "llama", **VARIANTS[variant]), token_ids("cpu", 2, 90)
    convert(source, tmp_path / "out", attention_layers=[1], window=200, device="cpu")
    teacher, hybrid = (AutoModelForCausalLM.from_pretrained(path) for path in (source, tmp_path / "out"))
    assert_same(hybrid(ids).logits, teacher(ids).logits)


@pytest.mark.parametrize("window", [0, 8])
def test_the_layers_that_matter_keep_attention(window, tmp_path, device):
    source = save_teacher(tmp_path / "llama", quiet_layers=[0, 3], attention_bias=window > 0)
    report = convert(source, tmp_path / "out", attention_ratio=0.5, window=window, tokens=0, device=device)
    assert report.attention_layers == [1, 2]


def test_a_pick_that_later_ones_make_redundant_is_swapped():
    scores = {(): 9, (0,): 5, (1,): 6, (2,): 7, (0, 1): 4, (0, 2): 4.5, (1, 2): 1}
    probe = SimpleNamespace(layers=range(3), teacher_states=[], states=lambda kept, _: sorted(kept))
    probe.divergence = lambda kept: scores[tuple(kept)]
    assert choose_layers(probe, 2) == [0, 1] and swap_layers(probe, [0, 1]) == [1, 2]


@pytest.mark.parametrize("window", [0, 8])
def test_the_mixers_do_no_harm(window, tmp_path):
    source, ids = save_teacher(tmp_path / "llama", attention_bias=True), token_ids("cpu", 8, 150)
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
    source, out = save_teacher(tmp_path / "llama", dtype=torch.bfloat16), tmp_path / "new" / "out"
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
    assert all(json.loads(path.read_text(), parse_constant=pytest.fail) for path in out.glob("*.json"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--tokens", 5], "at least 2,048"),
        (["--tokens", 5000, "--attention-ratio", 1], "nothing is trained"),
        (["--tokens", 0, "--data", "a.txt"], "--data is for training"),
        (["--tokens", 5000, "--data", "a.txt"], "no file a.txt"),
        (["--eval-data", "a.txt"], "no file a.txt"),
        (["--column", "body"], "--column"),
        (["--trials", -1], "trials"),
        (["--seed", -1], "seed"),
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


DAMAGE = {
    "gemma": lambda folder: edit_config(folder, model_type="gemma"),
    "sliding_window": lambda folder: edit_config(folder, model_type="mistral", sliding_window=16),
    "is_causal": lambda folder: edit_config(folder, is_causal=False),
    "wrong shape": lambda folder: edit_config(folder, vocab_size=99),
    "adapter": lambda folder: get_peft_model(LlamaForCausalLM.from_pretrained(folder), LoraConfig()).save_pretrained(
        folder
    ),
    "quantised": lambda folder: edit_config(folder, quantization_config={"bits": 4}),
    "config.json": lambda folder: (folder / "config.json").unlink(),
    "tokenizer": lambda folder: [path.unlink() for path in folder.glob("tokenizer*")],
    "damaged": lambda folder: (folder / "model.safetensors").write_bytes(
        (folder / "model.safetensors").read_bytes()[:9000]
    ),
    "fetch them again": lambda folder: (
        (folder / "model.safetensors").rename(folder / "pytorch_model.bin").write_text("version")
    ),
    "gives the id 97": lambda folder: PreTrainedTokenizerFast.from_pretrained(
        folder, eos_token="<new>"
    ).save_pretrained(folder),
    "score.weight": lambda folder: edit_weights(
        folder, lambda weights: weights.update({"score.weight": torch.ones(1)})
    ),
    "model.norm.weight": lambda folder: edit_weights(folder, lambda w: w.pop("model.norm.weight")),
    "not finite": lambda folder: edit_weights(folder, lambda w: w["model.norm.weight"].fill_(torch.nan)),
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
    edit_weights(source, lambda weights: weights[pruned].mul_(torch.arange(64) >= 32))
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


def test_the_table_stops_at_a_leftover():
    with pytest.raises(ConversionError, match="gate"):
        refuse_leftovers(["lm_head.weight", "model.gate"], ["lm_head.weight"])


@pytest.mark.parametrize(
    "shape",
    [
        {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3},
        {"hidden_size": 960, "intermediate_size": 2560, "num_attention_heads": 15, "num_key_value_heads": 5},
        {"hidden_size": 4096, "intermediate_size": 11008},
        {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8},
    ],
)
def test_the_default_adds_at_most_a_tenth(shape):
    config = LlamaConfig(**shape, num_hidden_layers=30, vocab_size=49152, tie_word_embeddings=True)
    with torch.device("meta"):
        teacher, hybrid = LlamaForCausalLM(config), CQSAHybridForCausalLM(hybrid_config(config, range(7), 64))
    assert 1.05 < hybrid.num_parameters() / teacher.num_parameters() <= 1.1


def test_without_a_gpu_the_default_skips_training_and_says_so(source, tmp_path):
    result = run(source, tmp_path / "out", "--device", "cpu", "--attention-layers", 0)
    assert result.exit_code == 0 and "training is skipped" in result.output and "Distilling" not in result.output


def test_a_tokenizers_own_code_runs_only_when_asked(source, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    marker, settings = tmp_path / "ran", source / "tokenizer_config.json"
    (source / "own.py").write_text(
        f"from transformers import PreTrainedTokenizerFast\nopen({str(marker)!r}, 'w').close()\n"
        "class Own(PreTrainedTokenizerFast): pass\n"
    )
    own = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": [None, "own.Own"]}}
    settings.write_text(json.dumps(json.loads(settings.read_text()) | own))
    options = ["--attention-ratio", 1]
    run(source, tmp_path / "unasked", *options)
    assert not marker.exists()
    assert run(source, tmp_path / "asked", *options, "--trust-remote-code").exit_code == 0 and marker.exists()


def test_the_card_names_the_base_its_licence_the_recipe_and_the_figures(source, tmp_path):
    (source / "README.md").write_bytes("\ufeff---\r\nlicense: other\r\nlicense_name: '[a]: b'\r\n---\r\n# Hi".encode())
    (source / "LICENSE.txt").write_text("Terms")
    text, out = tmp_path / "<b>*news*.txt", tmp_path / "out"
    text.write_text("All the news. " * 30)
    report = convert(source, out, attention_layers=[2], window=8, tokens=0, eval_data=[text], trials=2)
    written = ModelCard.load(out / "README.md")
    assert (written.data.license, written.data.license_name, written.data.base_model) == ("other", "[a]: b", None)
    for part in (
        "hybrid of llama",
        "1 of 4, as asked: [2]",
        "window of 8",
        f"{report.evaluation.model.perplexity:.2f}",
    ):
        assert part in written.text
    assert r"&lt;b&gt;\*news\*.txt" in written.text and (out / "LICENSE.txt").read_text() == "Terms"
    assert not any(str(tmp_path).encode() in path.read_bytes() for path in out.iterdir())
    assert len({path.stat().st_mode for path in out.iterdir()}) == 1


def test_a_head_that_differs_from_the_embeddings_is_the_teachers_whatever_the_config(source):
    edit_config(source, tie_word_embeddings=True)
    stored, ids = load_model(source), token_ids("cpu", 1, 20)
    assert_same(Teacher(stored, None, torch.device("cpu"), torch.float32).model(ids).logits, stored(ids).logits)


def test_a_window_beyond_the_built_in_row_still_gets_the_layers_that_matter(tmp_path):
    source = save_teacher(tmp_path / "llama", quiet_layers=[0, 1])
    assert convert(source, tmp_path / "out", attention_ratio=0.5, window=2048).attention_layers == [2, 3]


def test_the_fitted_scales_do_better_than_the_floor_alone(source, tmp_path, monkeypatch):
    def divergence(name):
        return convert(
            source, tmp_path / name, attention_layers=[3], window=0, eval_data=[text]
        ).evaluation.model.divergence

    (text := tmp_path / "text.txt").write_text(sample_text())
    fitted = divergence("fitted")
    monkeypatch.setattr("cqsa_conversion.calibration.TRUST", 0)
    assert fitted < divergence("floor")


def test_a_cached_model_converts_without_its_card(source, tmp_path, monkeypatch):
    def offline(*_, **__):
        raise FileNotFoundError

    monkeypatch.setattr(card, "snapshot_download", offline)
    monkeypatch.setattr(card, "cached_file", lambda _, name: source / name)
    card.Origin.of("owner/name").write_card(tmp_path, "")
    written = ModelCard.load(tmp_path / "README.md")
    assert written.data.base_model == "owner/name" and "No licence was found" in written.text


def test_too_little_disk_or_gpu_memory_is_named(source, tmp_path, monkeypatch):
    def exhausted(*_):
        raise torch.OutOfMemoryError

    # Enough for the model, but not for two checkpoints.
    monkeypatch.setattr(
        "shutil.disk_usage", lambda _: SimpleNamespace(free=4 * (source / "model.safetensors").stat().st_size)
    )
    assert "Free some space" in run(source, tmp_path / "out", "--tokens", 2560).output
    monkeypatch.setattr("cqsa_conversion.convert.measure", exhausted)
    assert "ran out of memory" in run(source, tmp_path / "out", "--tokens", 0).output
