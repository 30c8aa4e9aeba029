"""The package as a user gets it: installed from a wheel, and imported."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from teachers import save_teacher

ROOT = Path(__file__).parents[1]
PACKAGES = [ROOT / "hf_cqsa", ROOT / "kernels/cqsa_kernels", ROOT / "conversion/cqsa_conversion"]
JOB = """
import sys

sys.modules["triton"] = None  # as if it were not installed
from importlib.metadata import entry_points

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

import hf_cqsa
from cqsa_conversion.evaluation import run

assert hf_cqsa.__file__.startswith(sys.argv[1])
run.CPU_EFFORT = (64, (200,), 0)
entry_points(group="console_scripts")["hf-cqsa"].load()("convert llama out --device cpu".split(), standalone_mode=False)
model, ids = AutoModelForCausalLM.from_pretrained("out"), torch.arange(1, 90)[None]
assert model.generate(ids, max_new_tokens=3).shape == (1, 92)
model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM"))
model(ids, labels=ids).loss.backward()
assert all(weight.grad.any() for name, weight in model.named_parameters() if "lora_B" in name)
"""
# Without a GPU nothing could start CUDA, so this pretends to have one and notes who tries.
IMPORT = """
import sys, torch
from transformers import LlamaForCausalLM

attempts = []
torch.cuda.is_available = lambda: True
torch.cuda._lazy_init = lambda: attempts.append(sys._getframe(1))
import hf_cqsa

assert not attempts and not torch.cuda.is_initialized(), attempts
"""
HELP = """
import sys
from cqsa_conversion.cli import app

for words in ([], *([each.callback.__name__] for each in app.registered_commands)):
    assert app([*words, "--help"], standalone_mode=False) == 0
assert not {"torch", "transformers"} & sys.modules.keys()
"""


def python(*words, path=sys.path, **options):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, path))}
    result = subprocess.run([sys.executable, *words], env=environment, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr


def files_in(folder):
    paths = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    return {path for path in paths if "__pycache__" not in path.parts and not path.name.startswith(".")}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """Where pip has installed the wheel. It is built from a copy, as a build leaves files that spoil the next."""
    source, site = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("site")
    for package in PACKAGES:
        shutil.copytree(package, source / package.relative_to(ROOT))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--disable-pip-version-check"]
    python("-m", "pip", "install", *offline, "--target", site, source, path=[])
    return site


@pytest.mark.slow
def test_the_wheel_is_pure_and_complete(site):
    (description,) = site.glob("*.dist-info/WHEEL")
    assert "Tag: py3-none-any" in description.read_text()
    for package in PACKAGES:
        assert files_in(site / package.name) == files_in(package) | {Path("py.typed")}


@pytest.mark.slow
def test_the_installed_package_converts_generates_and_trains_without_triton(site, tmp_path):
    save_teacher(tmp_path / "llama")
    python("-c", JOB, site, path=[site], cwd=tmp_path)


def test_importing_does_not_start_cuda():
    python("-c", IMPORT)


def test_help_does_not_wait_for_torch():
    python("-c", HELP)
