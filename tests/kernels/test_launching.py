"""Where the kernels of a whole model are launched, how often they are compiled, and whether they repeat."""

import contextlib
import copy
import gc

import pytest
import torch

from cqsa_kernels.dispatch import uses_triton
from streaming_cases import loss_and_gradients
from tiny import assert_same, hybrid, token_ids

jit = pytest.importorskip("triton.runtime.jit")


def train_and_generate(model, ids):
    ids = ids.to(model.device)
    output = model.generate(ids, max_new_tokens=3, return_dict_in_generate=True, output_logits=True)
    return loss_and_gradients(model, input_ids=ids, labels=ids), output.logits


@pytest.mark.kernel
def test_every_launch_selects_the_device_of_its_tensors(device, monkeypatch):
    """One GPU, or none, cannot show a launch on the wrong one."""

    @contextlib.contextmanager
    def selecting(index):
        selected.append(index)
        yield
        selected.pop()

    def launching(kernel, grid):
        launches.append((kernel.fn.__name__, bool(selected)))
        return launcher(kernel, grid)

    if not uses_triton(device, torch.float32):
        pytest.skip("the twins launch nothing")
    selected, launches, launcher = [], [], jit.KernelInterface.__getitem__
    model = hybrid(device, "ma", local_window=5)
    model.generation_config.disable_compile = True
    monkeypatch.setattr(torch.cuda, "device", type("device", (), {"__new__": lambda _, index: selecting(index)}))
    monkeypatch.setattr(jit.KernelInterface, "__getitem__", launching)
    train_and_generate(model, token_ids(device, 1, 9))
    assert launches and [name for name, guarded in launches if not guarded] == []


@pytest.mark.gpu
def test_a_model_on_a_gpu_that_is_not_the_current_one():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    model, ids = hybrid("cuda:0", local_window=5), token_ids("cpu", 2, 70)
    elsewhere = train_and_generate(copy.deepcopy(model).to("cuda:1"), ids)
    for there, here in zip(
        *map(torch.utils._pytree.tree_leaves, (elsewhere, train_and_generate(model, ids))), strict=True
    ):
        assert_same(there.to(here.device), here)


def test_a_step_repeats_under_the_deterministic_flag(device):
    model, ids = hybrid(device, local_window=5), token_ids(device, 2, 3000 if device.type == "cuda" else 70)
    torch.use_deterministic_algorithms(True)
    try:
        first, second = (loss_and_gradients(model, input_ids=ids, labels=ids) for _ in range(2))
    finally:
        torch.use_deterministic_algorithms(False)
    torch.testing.assert_close(first, second, atol=0, rtol=0)


@pytest.mark.gpu
def test_new_lengths_and_decode_steps_compile_nothing():
    def variants():
        gc.unfreeze()  # frozen objects are not listed
        kernels = (each for each in gc.get_objects() if type(each) is jit.JITFunction)
        return {each.fn: sum(len(cache[0]) for cache in each.device_caches.values()) for each in kernels}

    def run(lengths, steps):
        for length in lengths:
            ids = token_ids("cuda", 2, length)
            model(ids, labels=ids).loss.backward()
        model.generate(ids, max_new_tokens=steps)

    model = hybrid("cuda", local_window=5)
    # Triton specialises on whether 16 divides a size, so these lengths are of every kind.
    run(range(129, 145), 20)
    before = variants()
    run(range(145, 445, 3), 200)
    assert any(before.values()) and variants() == before
