"""A damaged or absurd checkpoint is refused at once and by name, by the library and by each command."""

import json
import shutil

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModel, AutoModelForCausalLM

from teachers import character_tokenizer, command, edit_weights, save_teacher
from tiny import assert_same, hybrid, token_ids

INDEX = "model.safetensors.index.json"
pytestmark = pytest.mark.usefixtures("brief_evaluation")


def truncate(pattern):
    def damage(folder):
        (path,) = folder.glob(pattern)
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])

    return damage


def drop(name):
    def damage(folder):
        shard = folder / json.loads((folder / INDEX).read_text())["weight_map"][name]
        save_file({key: x.clone() for key, x in load_file(shard).items() if key != name}, shard, {"format": "pt"})

    return damage


def configure(**fields):
    def damage(folder):
        path = folder / "config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | fields))

    return damage


# By the words that the error must have.
FILES = {
    "model-00002": truncate("model-00002*"),
    "model-00003": lambda folder: next(folder.glob("model-00003*")).unlink(),
    "config.json": truncate("config.json"),
    "generation_config.json": truncate("generation_config.json"),
    INDEX: truncate(INDEX),
    "weight_map": lambda folder: (folder / INDEX).write_text("{}"),
    "model.norm.weight": drop("model.norm.weight"),
    "lm_head.weight": drop("lm_head.weight"),
}
CONFIGS = {
    "got 1000000000.": configure(num_hidden_layers=10**9, layer_types=None),
    "num_hidden_layers": configure(num_hidden_layers=0, layer_types=None),
    "num_key_value_heads": configure(num_key_value_heads=0),
    "vocab_size": configure(vocab_size=10**30),
    "intermediate_size": configure(intermediate_size=-1),
    "rms_norm_eps": configure(rms_norm_eps=torch.nan),
    "hidden_act": configure(hidden_act="lots"),
    "max_position_embeddings": configure(max_position_embeddings=0),
    "rope_theta": configure(rope_parameters={"rope_type": "default", "rope_theta": 0.0}),
    "pad_token_id": configure(pad_token_id=500),
}
OTHERS = {
    "num_attention_heads": configure(num_attention_heads=0),
    "hidden_size": configure(hidden_size="lots"),
    "config.json with fields": lambda folder: (folder / "config.json").write_text("[1]"),
    "tokenizer": lambda folder: (folder / "tokenizer.json").write_text("{}"),
    # A later format need not keep the types of the fields.
    "Upgrade hf-cqsa": configure(format_version=2, mamba_d_state=[12, 24]),
}
DAMAGE = FILES | CONFIGS | OTHERS


@pytest.fixture(scope="module")
def intact(tmp_path_factory):
    root = tmp_path_factory.mktemp("intact")
    hybrid().save_pretrained(root / "hybrid", max_shard_size="60KB")
    character_tokenizer().save_pretrained(root / "hybrid")
    save_teacher(root / "llama", shard="60KB")
    return root


def damaged(source, cause, tmp_path):
    folder = shutil.copytree(source, tmp_path / "model")
    DAMAGE[cause](folder)
    return folder


@pytest.mark.parametrize("cause", [*FILES, *CONFIGS, "num_attention_heads", "Upgrade hf-cqsa"])
def test_from_pretrained(cause, intact, tmp_path):
    with pytest.raises((OSError, ValueError)) as refusal:
        AutoModelForCausalLM.from_pretrained(damaged(intact / "hybrid", cause, tmp_path))
    assert cause in str(refusal.value)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        *(("convert", cause) for cause in DAMAGE if cause != "Upgrade hf-cqsa"),
        *((name, cause) for name in ("export", "evaluate") for cause in [*FILES, "got 1000000000.", *OTHERS]),
        *(("plan", cause) for cause in ["config.json", *CONFIGS, *OTHERS] if cause != "tokenizer"),
    ],
)
def test_a_command_says_why_and_leaves_everything_as_it_was(name, cause, intact, tmp_path):
    def files():
        return {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}

    stock = name in ("convert", "plan") and cause != "Upgrade hf-cqsa"
    folder, out = damaged(intact / ("llama" if stock else "hybrid"), cause, tmp_path), tmp_path / "out"
    before, result = (
        files(),
        command(name, folder, *{"evaluate": ["--out", out], "plan": ["--tokens", 9]}.get(name, [out])),
    )
    assert result.exit_code == 1 and cause in result.output.split("Error: ", 1)[1]
    assert files() == before


@pytest.mark.parametrize(
    ("cause", "arguments"),
    [
        ("window", ["convert", "out", "--window", 10**30]),
        ("--trials", ["convert", "out", "--trials", 10**30]),
        ("device meta", ["convert", "out", "--device", "meta"]),
        ("--tokens", ["evaluate", "--tokens", 10**30]),
        ("--lengths", ["evaluate", "--lengths", 10**30]),
        ("includes the weights", ["plan", "--tokens", 9, "--device-memory", 1]),
        ("--host-memory", ["plan", "--tokens", 9, "--host-memory", "nanGiB"]),
        ("on the host", ["plan", "--tokens", 10**30]),
    ],
)
def test_an_absurd_option_is_named(cause, arguments, intact, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = command(arguments[0], intact / "llama", *arguments[1:])
    assert result.exit_code == 1 and cause in result.output.split("Error: ", 1)[1]
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(("weight", "has_data"), [(torch.nan, False), (1e9, True)])
def test_figures_that_would_not_be_finite_are_refused(weight, has_data, intact, tmp_path):
    folder, text = shutil.copytree(intact / "hybrid", tmp_path / "model"), tmp_path / "text.txt"
    model = AutoModelForCausalLM.from_pretrained(intact / "hybrid")
    model.model.norm.weight.data[0] = weight
    model.save_pretrained(folder)
    text.write_text("Some words to measure on. " * 9)
    result = command("evaluate", folder, "--out", tmp_path / "out", *["--data", text] * has_data)
    assert result.exit_code == 1 and "not finite" in result.output and not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", ["model.layers.0.mamba.A_log", "model.layers.0.mamba.D"])
def test_only_a_missing_tensor_starts_anew_when_the_list_is_asked_for(name, intact, tmp_path):
    folder = shutil.copytree(intact / "hybrid", tmp_path / "model")
    drop(name)(folder)
    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    weights, stored = model.state_dict(), AutoModelForCausalLM.from_pretrained(intact / "hybrid").state_dict()
    assert [key for key in stored if not torch.equal(weights[key], stored[key])] == [*report["missing_keys"]] == [name]
    assert 0 < weights[name].min() <= weights[name].max() < 3


def test_an_adapters_folder_hides_no_damage_to_its_base(tmp_path):
    hybrid().save_pretrained(base := tmp_path / "base")
    get_peft_model(AutoModelForCausalLM.from_pretrained(base), LoraConfig()).save_pretrained(tmp_path / "adapter")
    edit_weights(base, lambda weights: weights.pop("model.norm.weight"))
    with pytest.raises(OSError, match=r"base lacks 1 tensor.*model\.norm\.weight"):
        AutoModelForCausalLM.from_pretrained(tmp_path / "adapter")


def test_a_new_head_or_an_adapters_folder_is_no_damage(intact, tmp_path):
    model, ids = AutoModelForCausalLM.from_pretrained(intact / "hybrid"), token_ids("cpu", 1, 9)
    AutoModel.from_pretrained(intact / "hybrid").save_pretrained(tmp_path / "backbone")
    assert_same(AutoModelForCausalLM.from_pretrained(tmp_path / "backbone").model(ids)[0], model.model(ids)[0])
    tuned = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False))
    tuned.save_pretrained(tmp_path / "adapter")
    assert_same(AutoModelForCausalLM.from_pretrained(tmp_path / "adapter")(ids).logits, tuned(ids).logits)
