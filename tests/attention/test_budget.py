"""Measured memory against the budget, and running out of it."""

from functools import partialmethod

import pytest
import torch
from tqdm import tqdm

import hf_cqsa
from attention_cases import case, qkv
from hf_cqsa.attention import executor
from oracles import assert_matches, naive_attention
from probes import peak_bytes

pytestmark = pytest.mark.slow


def assert_within_budget(inputs, budget, device, grad):
    """The budget, and the plan's own figure, cover both passes together."""
    inputs = {
        name: x.requires_grad_(grad) if torch.is_tensor(x) and x.is_floating_point() else x
        for name, x in inputs.items()
    }
    inputs |= {"enable_gqa": True, "device": device}
    trained = [x for x in inputs.values() if torch.is_tensor(x) and x.requires_grad]
    if callable(budget):
        with pytest.raises(ValueError, match="minimum") as refusal:
            hf_cqsa.plan(**inputs, memory_budget=1)
        budget = budget(refusal.value.minimum, hf_cqsa.plan(**inputs).peak_device_bytes)
    dout = torch.randn_like(inputs["q"])

    def run():
        out = hf_cqsa.attention(**inputs, memory_budget=budget)
        return out, *(torch.autograd.grad(out, trained, dout) if grad else ())

    peak, results = peak_bytes(run, device)
    # A CUDA block may be up to a MiB larger than the result that it holds.
    rounding = 0 if device.type == "cpu" else sum(2**20 if x.nbytes > 2**20 else 511 for x in results)
    used = peak - sum(x.nbytes for x in results) - rounding if results[0].device == device else peak
    planned = hf_cqsa.plan(**inputs, memory_budget=budget).peak_device_bytes
    assert used <= budget
    assert used <= planned or hf_cqsa.plan(**inputs, memory_budget=budget).num_tasks == 1


@pytest.mark.parametrize("name", ["causal", "packed", "dense mask", "bias", "softcap", "sinks", "dropout"])
@pytest.mark.parametrize("share", [0.03, 0.2, 1])
@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
def test_the_peak_stays_within_the_budget(name, share, grad, dtype, device):
    inputs = case(name if name != "dropout" else "causal", device, dtype, tokens=200)
    inputs |= {"dropout_p": 0.1} if name == "dropout" else {}
    assert_within_budget(inputs, lambda least, most: int(least + share * max(most - least, least)), device, grad)


@pytest.mark.gpu
@pytest.mark.parametrize("home", ["cpu", "cuda"])
@pytest.mark.parametrize("mebibytes", [24, 100, 400, 2000])
@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize(("heads", "dim", "pins"), [(2, 64, {}), (8, 128, {}), (4, 128, {"schedule": "cqs"})], ids=str)
def test_the_peak_of_long_calls(home, mebibytes, grad, heads, dim, pins):
    inputs = qkv(home, torch.bfloat16, 1, heads, 2, 30_000, dim=dim) | {"is_causal": True} | pins
    assert_within_budget(inputs, mebibytes * 2**20, torch.device("cuda", 0), grad)


def test_running_out_of_memory_plans_smaller(device, monkeypatch, plans):
    def scarce(run):
        def run_if_small(call, plan, *args):
            if plan.peak_device_bytes > 2**19:
                raise torch.OutOfMemoryError
            return run(call, plan, *args)

        return run_if_small

    monkeypatch.setattr(executor, "forward", scarce(executor.forward))
    monkeypatch.setattr(executor, "backward", scarce(executor.backward))
    inputs = case("packed", "cpu", torch.float32, tokens=600)
    attention = lambda **inputs: hf_cqsa.attention(**inputs, enable_gqa=True, device=device)  # noqa: E731
    assert_matches(attention, naive_attention, inputs, torch.float32)
    assert len(plans()) > 2


def test_running_out_at_the_smallest_plan_is_reported(monkeypatch):
    def exhausted(*_):
        raise torch.OutOfMemoryError("full")

    monkeypatch.setattr(executor, "forward", exhausted)
    with pytest.raises(torch.OutOfMemoryError, match="full"):
        hf_cqsa.attention(**case("softcap", "cpu", torch.float32), enable_gqa=True)


def test_tensors_mapped_from_disk(tmp_path, device):
    shape = (4, 1, 2, 700, 16)
    q, k, v, out = torch.from_file(str(tmp_path / "qkv"), shared=True, size=torch.Size(shape).numel()).view(shape)
    for x in (q, k, v):
        x.normal_()
    hf_cqsa.attention(q, k, v, is_causal=True, out=out, memory_budget="200KiB", device=device)
    stored = torch.frombuffer(bytearray((tmp_path / "qkv").read_bytes()), dtype=torch.float32).view(shape)
    torch.testing.assert_close(stored[3], naive_attention(*stored[:3], is_causal=True))


def test_a_long_call_shows_progress(capsys, monkeypatch):
    monkeypatch.setattr(executor, "PROGRESS_SECONDS", 0)
    hf_cqsa.attention(**qkv("cpu", torch.float32), enable_gqa=True, quorum_size=7)
    assert "attention:" in capsys.readouterr().err
    # This is how TQDM_DISABLE takes effect.
    monkeypatch.setattr(tqdm, "__init__", partialmethod(tqdm.__init__, disable=True))
    hf_cqsa.attention(**qkv("cpu", torch.float32), enable_gqa=True, quorum_size=7)
    assert not capsys.readouterr().err
