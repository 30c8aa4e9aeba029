"""The examples and the README's program, on tiny local models. streaming/test_limits.py runs long_finetune.py."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import typer
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer
from typer.testing import CliRunner

from hub_server import client_environment, stand_in_hub
from teachers import character_tokenizer, command, save_teacher
from tiny import hybrid

ROOT = Path(__file__).parents[1]
TEXT = "The tide came in at noon.\n\nA barge brought salt.\nFog lay on the water.\n" * 4

pytestmark = pytest.mark.usefixtures("brief_evaluation")


def run(example, *arguments):
    """In this process, as a new one would spend most of its time on imports. Returns what it printed."""
    app = typer.Typer()
    app.command()(runpy.run_path(str(ROOT / "examples" / f"{example}.py"))["main"])
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def assert_trained(base, adapter):
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), adapter)
    starting_at_zero = [weight for name, weight in model.named_parameters() if "lora_B" in name]
    assert starting_at_zero and all(weight.any() and weight.isfinite().all() for weight in starting_at_zero)


@pytest.fixture
def teacher(tmp_path):
    return save_teacher(tmp_path / "llama")


@pytest.fixture
def student(tmp_path):
    for part in (hybrid(local_window=4), character_tokenizer()):
        part.save_pretrained(tmp_path / "smol-hybrid")
    return tmp_path / "smol-hybrid"


@pytest.fixture
def document(tmp_path):
    (tmp_path / "document.txt").write_text(TEXT)
    return tmp_path / "document.txt"


def test_long_context(teacher, document):
    printed = run("long_context", teacher, document, "When?", "--memory-budget", "4MiB", "--new-tokens", 5)
    tokenizer, stock = AutoTokenizer.from_pretrained(teacher), AutoModelForCausalLM.from_pretrained(teacher)
    prompt = tokenizer.apply_chat_template([{"role": "user", "content": f"{TEXT}\n\nWhen?"}], return_tensors="pt")
    answer = stock.generate(**prompt, max_new_tokens=5, do_sample=False)[0, -5:]
    assert printed == tokenizer.decode(answer, skip_special_tokens=True) + "\n" != "\n"


def test_convert(teacher, tmp_path):
    printed = run("convert", teacher, tmp_path / "out", "--prompt", "Once")
    kept = AutoModelForCausalLM.from_pretrained(tmp_path / "out").config.layer_types.index("full_attention")
    assert "Perplexity" in printed and f"layers [{kept}] of 4.\nOnce" in printed


@pytest.mark.parametrize("model", ["teacher", "student"])
def test_lora(model, document, tmp_path, request):
    base = request.getfixturevalue(model)
    run("lora", base, document, tmp_path / "adapter")
    assert_trained(base, tmp_path / "adapter")


def test_demo(teacher, monkeypatch):
    monkeypatch.setattr(subprocess, "run", lambda words, check: command(*words[3:]))
    printed = run("demo", "--source", teacher, "--days", 30)
    hybrid_cache, teacher_cache = map(float, re.findall(r"^(?:Hybrid|Teacher) \(cache (\S+) MiB\)", printed, re.M))
    assert hybrid_cache < teacher_cache


@pytest.mark.slow
def test_upload(teacher, tmp_path):
    folder = tmp_path / "out"
    assert command("convert", teacher, folder).exit_code == 0
    with stand_in_hub() as (address, repositories):
        # The client reads its address on import, so this one needs a process of its own.
        words = [sys.executable, ROOT / "examples/upload.py", folder, "user/model"]
        printed = subprocess.check_output(words, env=os.environ | client_environment(address, tmp_path), text=True)
    assert repositories["user/model"] == {path.name: path.read_bytes() for path in folder.iterdir()}
    assert "holds a CQSAHybridForCausalLM" in printed


def test_readme(student, tmp_path, monkeypatch, capsys):
    (program,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(encoding="utf-8"), re.S)
    monkeypatch.chdir(tmp_path)
    exec(program, {})
    assert "The capital of France is" in capsys.readouterr().out
    assert_trained(student, tmp_path / "smol-adapter")
