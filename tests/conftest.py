import dataclasses
import gc
import logging
import os

import pytest
import torch

from cqsa_kernels.dispatch import INTERPRETED

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


def pytest_configure():
    if not INTERPRETED:
        return
    from triton.runtime.interpreter import InterpretedFunction, interpreter_builder

    # The interpreter would work out overflow checks and then drop them, which takes a quarter of its time.
    interpreter_builder.options = dataclasses.replace(interpreter_builder.options, sanitize_overflow=False)
    # It would also rebind all of `triton.language` for each call of a device function.
    first_call, called = InterpretedFunction.__call__, set()

    def call(self, *args, **kwargs):
        if self.fn in called:
            return self.rewrite()(*args, **kwargs)
        called.add(self.fn)
        return first_call(self, *args, **kwargs)

    InterpretedFunction.__call__ = call


@pytest.fixture(scope="session", autouse=True)
def frozen_imports():
    """Walking the libraries' objects in every garbage collection took an eighth of the suite's time."""
    gc.freeze()
    yield
    gc.unfreeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """On "cpu" the twins run, or the kernels under TRITON_INTERPRET=1."""
    return torch.device(request.param, 0 if request.param == "cuda" else None)


@pytest.fixture(params=[torch.float32, torch.float16, torch.bfloat16], ids=["fp32", "fp16", "bf16"])
def dtype(request):
    if INTERPRETED and request.param == torch.bfloat16:
        pytest.skip("the interpreter's bf16 products are wrong")
    return request.param


@pytest.fixture(autouse=True)
def gpu_turn(request, tmp_path_factory):
    """Parallel workers share the GPU, except with a test that asks for `whole_gpu`."""
    if not (request.node.get_closest_marker("gpu") and "PYTEST_XDIST_WORKER" in os.environ):
        yield
        return
    import fcntl

    with (tmp_path_factory.getbasetemp().parent / "gpu.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX if "whole_gpu" in request.fixturenames else fcntl.LOCK_SH)
        yield


@pytest.fixture
def whole_gpu(gpu_turn):
    """For a test that takes most of the memory."""
    yield
    torch.cuda.empty_cache()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def poisoned(monkeypatch):
    """Fill new buffers with NaN, so that reading what was never written fails."""

    def poisoning(allocate):
        def allocate_nan(*args, **kwargs):
            buffer = allocate(*args, **kwargs)
            return buffer.fill_(torch.nan) if buffer.is_floating_point() else buffer

        return allocate_nan

    for owner, name in ((torch, "empty"), (torch, "empty_like"), (torch.Tensor, "new_empty")):
        monkeypatch.setattr(owner, name, poisoning(getattr(owner, name)))


@pytest.fixture
def stream_plans(caplog):
    """Call it for the plans of the calls that were streamed."""
    caplog.set_level(logging.DEBUG, "hf_cqsa")
    return lambda: [record.args[0] for record in caplog.records if record.msg == "Streaming: %s"]


@pytest.fixture
def plans(caplog):
    """Call it for the plans of the attention passes that have run."""
    caplog.set_level(logging.DEBUG, "hf_cqsa")
    return lambda: [record.args[0] for record in caplog.records if (record.name, record.msg) == ("hf_cqsa", "%s")]


@pytest.fixture
def brief_evaluation(monkeypatch):
    """And no training unless a test asks for it."""
    for name in ("CPU_EFFORT", "GPU_EFFORT"):
        monkeypatch.setattr(f"cqsa_conversion.evaluation.run.{name}", (64, (200,), 0))
    monkeypatch.setattr("cqsa_conversion.convert.DEFAULT_TOKENS", 0)
