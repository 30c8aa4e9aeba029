import itertools
import json
import os
import re
import resource
import shutil
import signal
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import filelock
import pytest
import torch
from safetensors.torch import load_file
from torch.nn.functional import kl_div, one_hot
from transformers import AutoModelForCausalLM

from cqsa_conversion import ConversionError, output
from cqsa_conversion.convert import convert
from cqsa_conversion.devices import working_dtype
from cqsa_conversion.text import curriculum
from cqsa_conversion.training import gradients, loop, losses, rates
from hf_cqsa.streaming import room, routes
from simulated_graphs import SimulatedRecording
from teachers import command, save_teacher
from tiny import assert_same, token_ids

pytestmark = pytest.mark.usefixtures("brief_evaluation")
SHORT = {"tokens": 2560, "window": 4}


@pytest.fixture
def source(tmp_path):
    return save_teacher(tmp_path / "llama", num_hidden_layers=2, max_position_embeddings=32)


@pytest.fixture
def frequent_checkpoints(monkeypatch):
    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(loop, "CHECKPOINT_SHARE", 1e9)


def weights(folder):
    return load_file(folder / "model.safetensors")


def assert_identical(first, second):
    torch.testing.assert_close(weights(first), weights(second), atol=0, rtol=0)


def fail_at_step(monkeypatch, count, failure):
    """Gives the steps whose batches have been made, which happens a step ahead."""
    started, batch = [], curriculum.Curriculum.batch

    def failing(self, step, stage):
        started.append(step)
        return failure(batch(self, step, stage)) if len(started) == count else batch(self, step, stage)

    monkeypatch.setattr(curriculum.Curriculum, "batch", failing)
    return started


def interrupt(*_):
    raise KeyboardInterrupt


def test_the_chunked_loss_is_the_plain_one(device, monkeypatch):
    monkeypatch.setattr(losses, "logit_rows", lambda _: 16)
    hidden, target, head, shares = (torch.randn(size, device=device) for size in ((50, 8), (50, 8), (97, 8), 50))
    hidden.requires_grad_()
    favoured, by = torch.randint(97, (50,), device=device), 8 * torch.rand(50, device=device).round()
    predicted = (hidden @ head.T).log_softmax(-1)
    wanted = (target @ head.T + one_hot(favoured, 97) * by[:, None]).log_softmax(-1)
    plain = kl_div(predicted, wanted, reduction="none", log_target=True).sum(-1) @ shares
    chunked = losses.HeadDivergence.apply(hidden, target, head, shares, favoured, by)
    assert_same(*((loss, *torch.autograd.grad(3 * loss, hidden)) for loss in (chunked, plain)))


@pytest.mark.parametrize("window", [0, 4])
@pytest.mark.slow
def test_training_brings_the_student_nearer(window, source, tmp_path, device):
    teacher, ids = AutoModelForCausalLM.from_pretrained(source), token_ids("cpu", 16, 32)

    def distance(tokens):
        convert(source, tmp_path / str(tokens), window=window, tokens=tokens, device=device)
        return (AutoModelForCausalLM.from_pretrained(tmp_path / str(tokens))(ids).logits - teacher(ids).logits).norm()

    assert distance(30_000) < 0.95 * distance(0)


@pytest.mark.slow
def test_each_stage_lowers_its_own_loss(source, tmp_path, monkeypatch):
    seen, forward = defaultdict(list), losses.Objective.forward

    def noting(objective, rows):
        seen[objective.label].append((loss := forward(objective, rows)).item())
        return loss

    monkeypatch.setattr(losses.Objective, "forward", noting)
    assert convert(source, tmp_path / "out", window=0, tokens=30_000, device="cpu").tokens == 117 * 256
    assert len(seen) == 2 and all(sum(each[-5:]) < 0.9 * sum(each[:5]) for each in seen.values())


def test_training_does_not_depend_on_the_free_memory(source, tmp_path, monkeypatch):
    forward = losses.Objective.forward

    def with_a_full_device(*call):
        with mock.patch.multiple(routes, SURELY_FITS=0), mock.patch.object(room, "device_room", pytest.fail):
            return forward(*call)

    monkeypatch.setattr("hf_cqsa.streaming.calls.MIN_SEGMENT", 8)
    monkeypatch.setattr(losses.Objective, "forward", with_a_full_device)
    assert convert(source, tmp_path / "out", **SHORT, device="cpu").tokens == SHORT["tokens"]


def test_training_never_runs_in_fp16():
    large = SimpleNamespace(dtype=torch.float16, num_parameters=lambda: 7e9)
    assert [working_dtype(large, torch.device("cpu"), trains) for trains in (False, True)] == [
        torch.float16,
        torch.float32,
    ]


@pytest.mark.parametrize("small", [True, False])
def test_what_is_frozen_keeps_the_sources_bits(small, source, tmp_path, device, monkeypatch):
    monkeypatch.setattr(rates, "LARGEST_FULLY_TRAINED", 1e9 * small)
    result = command(
        "convert",
        source,
        tmp_path / "out",
        "--tokens",
        2560,
        "--window",
        4,
        "--attention-layers",
        1,
        "--device",
        device,
    )
    assert result.exit_code == 0
    converted = weights(tmp_path / "out")
    changed = {name for name, weight in weights(source).items() if not torch.equal(weight, converted[name])}
    assert changed == {name for name in weights(source) if (".layers." if small else ".0.self_attn") in name}


def test_progress_shows_stage_loss_and_time_left(source, tmp_path):
    shown = command("convert", source, tmp_path / "out", "--tokens", 2560, "--device", "cpu").output
    assert "Writing text" in shown and "Aligning layers" in shown and re.search(r"Distilling.*<\d\d:\d\d.*loss=", shown)


def test_parts_and_checkpointing_change_only_the_rounding(source, tmp_path, monkeypatch):
    convert(source, tmp_path / "whole", **SHORT, device="cpu")
    monkeypatch.setattr(gradients, "working_bytes", lambda *_: 0)
    convert(source, tmp_path / "parts", **SHORT, device="cpu")
    assert_same(weights(tmp_path / "parts"), weights(tmp_path / "whole"))


def test_replayed_steps_give_the_same_model(source, tmp_path, device, monkeypatch):
    monkeypatch.setattr(curriculum, "ROW_TOKENS", 16)
    options = SHORT | {"device": device}
    if device.type == "cpu":
        monkeypatch.setattr(gradients, "Recording", SimulatedRecording)
        options["window"] = 0  # its twin reads spans on the host
    shapes, replay = set(), gradients.Replayed.__call__
    monkeypatch.setattr(gradients.Replayed, "__call__", lambda *call: shapes.add(call[1].ids.shape) or replay(*call))
    for replays in (False, True):
        monkeypatch.setattr(gradients, "can_replay_on", lambda *_, replays=replays: replays)
        convert(source, tmp_path / str(replays), **options)
        assert len(shapes) == 2 * replays
    assert_same(weights(tmp_path / "True"), weights(tmp_path / "False"))


@pytest.mark.usefixtures("frequent_checkpoints")
@pytest.mark.slow
def test_a_run_stopped_at_every_write_ends_the_same(source, tmp_path, device, monkeypatch):
    convert(source, tmp_path / "unbroken", **SHORT, device=device)
    writes, fsync, started = itertools.count(), os.fsync, fail_at_step(monkeypatch, 0, None)
    monkeypatch.setattr(
        output.os, "fsync", lambda file: interrupt() if next(writes) in range(2, 32, 2) else fsync(file)
    )
    for _ in range(15):
        with pytest.raises(KeyboardInterrupt):
            convert(source, tmp_path / "broken", **SHORT, device=device)
        assert not (tmp_path / "broken").exists()
    convert(source, tmp_path / "broken", **SHORT, device=device)
    assert_identical(tmp_path / "broken", tmp_path / "unbroken")
    assert started.count(2) <= 2 and sorted(path.name for path in tmp_path.iterdir()) == ["broken", "llama", "unbroken"]


def test_a_format_1_conversion_goes_on_where_it_stopped(tmp_path, monkeypatch):
    """The folder was written once and is never regenerated: every later release must finish it."""
    folder = shutil.copytree(Path(__file__).with_name("format_1"), tmp_path / "stored")
    started = fail_at_step(monkeypatch, 0, None)
    convert(folder / "llama", folder / "out", **SHORT, device="cpu")
    assert started == [7, 8, 9]
    assert_same(weights(folder / "out"), load_file(folder / "finished.safetensors"))


KILLED = """
import os, signal, sys
from cqsa_conversion import convert, output
from cqsa_conversion.training import loop
loop.CHECKPOINT_SECONDS, loop.CHECKPOINT_SHARE, left = 0, 1e9, list(range(9))
output.os.fsync = lambda file: left.pop() if left else os.kill(os.getpid(), signal.SIGKILL)
convert.convert(*sys.argv[1:], tokens=2560, window=4, device="cpu")
"""


def run_python(*arguments):
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(sys.path),
        "OMP_NUM_THREADS": str(torch.get_num_threads()),
    }
    return subprocess.run([sys.executable, *map(str, arguments)], env=environment, capture_output=True, text=True)


@pytest.mark.slow
def test_a_killed_process_resumes(source, tmp_path):
    assert run_python("-c", KILLED, source, tmp_path / "killed").returncode == -signal.SIGKILL
    assert list(tmp_path.glob("killed.unfinished/*checkpoint.pt.partial"))
    for name in ("killed", "unbroken"):
        convert(source, tmp_path / name, **SHORT, device="cpu")
    assert_identical(tmp_path / "killed", tmp_path / "unbroken")
    assert not (tmp_path / "killed.unfinished").exists()


@pytest.mark.usefixtures("frequent_checkpoints")
def test_a_loss_that_is_not_finite_keeps_the_last_good_state(source, tmp_path, monkeypatch):
    convert(source, tmp_path / "unbroken", **SHORT, device="cpu")
    started = fail_at_step(monkeypatch, 8, lambda rows: rows._replace(weights=rows.weights * torch.nan))
    with pytest.raises(ConversionError, match=r"Distilling stopped at step 6.*not finite"):
        convert(source, tmp_path / "out", **SHORT, device="cpu")
    convert(source, tmp_path / "out", **SHORT, device="cpu")
    assert started[9:] == [6, 7, 8, 9]
    assert_identical(tmp_path / "out", tmp_path / "unbroken")


@pytest.mark.parametrize("checkpoints", [True, False])
@pytest.mark.slow
def test_a_full_disk_stops_and_loses_nothing(checkpoints, source, tmp_path, request):
    convert(source, tmp_path / "unbroken", **SHORT, device="cpu")
    if checkpoints:
        request.getfixturevalue("frequent_checkpoints")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, ((tmp_path / "unbroken/model.safetensors").stat().st_size - 1, limits[1]))
    try:
        with pytest.raises(ConversionError, match=r"too large.*Free some space"):
            convert(source, tmp_path / "out", **SHORT, device="cpu")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not (tmp_path / "out").exists() and (tmp_path / "out.unfinished/calibration.pt").exists()
    convert(source, tmp_path / "out", **SHORT, device="cpu")
    assert_identical(tmp_path / "out", tmp_path / "unbroken")


def test_another_conversions_progress_is_left_alone(source, tmp_path, monkeypatch):
    out, work, data = tmp_path / "out", tmp_path / "out.unfinished", tmp_path / "data.txt"
    data.write_text("Some text.")
    fail_at_step(monkeypatch, 1, interrupt)
    with pytest.raises(KeyboardInterrupt):
        convert(source, out, **SHORT, device="cpu")
    before = {path: path.read_bytes() for path in work.glob("*.*")}
    other = save_teacher(tmp_path / "other", num_hidden_layers=2, max_position_embeddings=32)
    for name, value in {"source": other, "window": 5, "tokens": 0, "seed": 1, "data": [data]}.items():
        with pytest.raises(ConversionError, match=f"differs.*{name}"):
            convert(**{"source": source, "out": out, "device": "cpu"} | SHORT | {name: value})
    settings = json.loads((source / "config.json").read_text())
    (source / "config.json").write_text(json.dumps(settings | {"rms_norm_eps": 0.1}))
    with pytest.raises(ConversionError, match=r"differs.*source"):
        convert(source, out, **SHORT, device="cpu")
    (source / "config.json").write_text(json.dumps(settings))
    with filelock.FileLock(work / "lock"), pytest.raises(ConversionError, match="Another conversion"):
        convert(source, out, **SHORT, device="cpu")
    assert {path: path.read_bytes() for path in work.glob("*.*")} == before

    (work / "calibration.pt").write_bytes(before[work / "calibration.pt"][:999])
    with pytest.raises(ConversionError, match=r"calibration\.pt is damaged"):
        convert(source, out, **SHORT, device="cpu")
    (work / "identity.json").write_text(json.dumps({"format_version": 2}))
    with pytest.raises(ConversionError, match="Upgrade"):
        convert(source, out, **SHORT, device="cpu")
    (work / "identity.json").unlink()
    with pytest.raises(ConversionError, match="holds something else"):
        convert(source, out, **SHORT, device="cpu")


def test_the_teacher_writes_only_what_the_data_leaves_missing(source, tmp_path):
    for name, repeats in (("little", 5), ("plenty", 500)):
        (data := tmp_path / f"{name}.txt").write_text("Some text to learn from.\n" * repeats)
        result = command("convert", source, tmp_path / name, "--tokens", 2560, "--data", data)
        assert result.exit_code == 0 and ("so the teacher writes" in result.output) == (name == "little")
        assert data.name in (tmp_path / name / "README.md").read_text()
