"""Checkpoints on disk and on the Hub."""

import json
import math
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification, DynamicCache

from hf_cqsa.compat import CACHE
from hf_cqsa.hybrid.state import LayerState, Slot
from hf_cqsa.hybrid.tokens import make_piece
from hub_server import client_environment, stand_in_hub
from tiny import assert_same, hybrid, token_ids

FORMAT_1 = Path(__file__).with_name("format_1")


@pytest.mark.parametrize("tied", [False, True])
def test_save_and_load(tmp_path, tied):
    model = hybrid(local_window=4, num_experts=3, tie_word_embeddings=tied)
    model.save_pretrained(tmp_path)
    torch.manual_seed(1)
    loaded, ids = AutoModelForCausalLM.from_pretrained(tmp_path), token_ids("cpu", 1, 9)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), atol=0, rtol=0)
    assert torch.equal(loaded(ids).logits, model(ids).logits)
    assert (loaded.lm_head.weight is loaded.model.embed_tokens.weight) == tied
    assert AutoModel.from_pretrained(tmp_path)(ids).last_hidden_state.shape == (1, 9, 48)
    assert AutoModelForSequenceClassification.from_pretrained(tmp_path, num_labels=3)(ids).logits.shape == (1, 3)
    saved = json.loads((tmp_path / "config.json").read_text(), parse_constant=pytest.fail)
    assert (saved["model_type"], saved["format_version"]) == ("cqsa_hybrid", 1)


def test_decays_and_states_stay_in_fp32(tmp_path, device):
    hybrid(local_window=4).save_pretrained(tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16).to(device)
    wide = {name.split(".", 3)[-1] for name, weight in model.named_parameters() if weight.dtype == torch.float32}
    assert wide == {"mamba.A_log", "mamba.D", "mamba.dt_bias"}
    output = model(token_ids(device, 1, 9))
    assert output.logits.dtype == torch.bfloat16
    assert getattr(output, CACHE).layers[0].recurrent_states[0].dtype == torch.float32


@torch.no_grad()
def test_a_slow_decay_survives_4096_decode_steps_in_bf16(tmp_path, device):
    saved = hybrid(layers="m")
    mixer = saved.model.layers[0].mamba
    mixer.in_proj.weight[-mixer.shape.heads :] = mixer.dt_bias[:] = 0
    mixer.A_log[:] = math.log(1e-4 / math.log(2))  # dt is log 2, so each token keeps 0.9999 of the state
    saved.save_pretrained(tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16).to(device)
    hidden, states = torch.randn(1, 4096, 48).to(device, torch.bfloat16), []
    for size in (4096, 1):
        state = LayerState(DynamicCache(config=model.config), 0)
        piece = make_piece(slice(0, size), hidden, None, None, None, 0, 0)
        for part in hidden.split(size, 1):
            model.model.layers[0].mamba(part, piece, state)
        states.append(state.read(Slot.SCAN))
    # The two paths round each token's inputs to bf16 at different points.
    assert (states[1] - states[0]).norm() < 2**-6 * states[0].norm()


def test_a_fresh_process_loads_and_saves_it_without_an_import(tmp_path, monkeypatch):
    hybrid().save_pretrained(tmp_path / "first")
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setenv("PYTHONPATH", ":".join(sys.path))
    load = "AutoModelForCausalLM.from_pretrained('first', trust_remote_code=True).save_pretrained('second')"
    subprocess.run(
        [sys.executable, "-c", f"from transformers import AutoModelForCausalLM; {load}"], cwd=tmp_path, check=True
    )
    first, second = (
        {path.name: path.read_bytes() for path in (tmp_path / name).iterdir()} for name in ("first", "second")
    )
    assert first == second


def test_a_format_1_checkpoint_and_its_adapter_give_their_stored_logits(device):
    """The folder was written once and is never regenerated: every later release must read it as it is."""
    model, report = AutoModelForCausalLM.from_pretrained(FORMAT_1 / "model", output_loading_info=True)
    assert not any(report.values())
    stored = load_file(FORMAT_1 / "logits.safetensors", str(device))
    assert_same(model.to(device)(stored["ids"]).logits, stored["model"])
    assert_same(PeftModel.from_pretrained(model, FORMAT_1 / "adapter")(stored["ids"]).logits, stored["adapter"])


def test_upload_then_load_in_a_fresh_process_and_upload_again(tmp_path, monkeypatch):
    def run(code):
        subprocess.run(
            [sys.executable, "-c", f"from transformers import AutoModelForCausalLM as M; {code}"],
            cwd=tmp_path,
            check=True,
        )

    hybrid(local_window=4).save_pretrained(tmp_path / "local")
    with stand_in_hub() as (address, repositories):
        for name, value in client_environment(address, tmp_path).items():
            monkeypatch.setenv(name, value)
        run("import hf_cqsa; M.from_pretrained('local').push_to_hub('user/first')")
        run("M.from_pretrained('user/first', trust_remote_code=True).push_to_hub('user/second')")
    saved = {path.name: path.read_bytes() for path in (tmp_path / "local").iterdir()}
    assert {"config.json", "model.safetensors", "modeling_cqsa_hybrid.py"} <= saved.keys()
    for name in ("user/first", "user/second"):
        assert repositories[name].pop("README.md")
        assert repositories[name] == saved
