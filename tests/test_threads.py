"""Two threads call one model. Each gets what it would alone, and the model is left as it was."""

import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from peft import LoraConfig, get_peft_model

from hf_cqsa.modules import adapters_left_to_autocast
from streaming_cases import build, pair, tight
from tiny import assert_same, token_ids

SHORT, LONG = 7, 12  # on either side of a segment


def gradients(model, ids):
    loss = model(ids, labels=ids, use_cache=False).loss
    return loss, torch.autograd.grad(loss, model.weights)


@torch.no_grad()
def loss(model, ids):
    return model(ids, labels=ids).loss


@torch.no_grad()
def logits(model, ids):
    return model(ids, use_cache=False).logits


def generation(model, ids):
    return model.generate(ids, max_new_tokens=4, return_dict_in_generate=True, output_logits=True).logits


def state_of(model):
    layers = [(sorted(vars(layer)), layer.gradient_checkpointing) for layer in model.model.layers]
    return list(map(id, model.parameters())), layers, model.loss_function


def assert_as_if_alone(model, calls):
    """Each call is repeated until the other has finished too, so that they overlap throughout."""

    def dawdling(x):
        time.sleep(0.001)  # hands over to the other thread in the middle of a layer
        return type(mlp).forward(mlp, x)

    def repeat(call, finished):
        try:
            results = [call(), call()]
        finally:
            finished.set()
        while not all(flag.is_set() for flag in flags):
            results.append(call())
        return results

    expected, before, flags = [call() for call in calls], state_of(model), [threading.Event() for _ in calls]
    mlp = model.model.layers[0].mlp
    mlp.forward = dawdling
    with ThreadPoolExecutor(len(calls)) as pool:
        for results, alone in zip(list(pool.map(repeat, calls, flags)), expected, strict=True):
            assert_same(results, [alone] * len(results))
    assert state_of(model) == before


@pytest.mark.parametrize(
    ("family", "first", "second", "length"),
    [
        *itertools.product(["hybrid"], [gradients], [gradients, loss, generation], [SHORT, LONG]),
        ("llama", gradients, gradients, SHORT),
        ("llama", loss, loss, SHORT),
        ("llama", logits, logits, LONG),
        ("window", generation, generation, LONG),
        ("window", generation, logits, SHORT),
    ],
)
def test_beside_a_streamed_call(family, first, second, length, device, monkeypatch):
    tight(monkeypatch)
    model, long, other = pair(build(family, device))[0], token_ids(device, 1, LONG), token_ids(device, 2, length)
    model.weights = list(model.parameters())
    assert_as_if_alone(model, [lambda: first(model, long), lambda: second(model, other)])


def test_a_step_that_would_outlast_a_prompt_leaves_checkpointing_on(device):
    """Each switches it off for a while, and would then restore what it found."""

    def meeting(x):
        if threading.get_ident() != prompting:
            step_began.set()
            prompt_ended.wait(60)
        elif not steps:
            steps.append(pool.submit(gradients, model, ids))
            step_began.wait(0.3)
        return type(mlp).forward(mlp, x)

    model, ids = pair(build("hybrid", device).train())[0], token_ids(device, 1, LONG)
    model.weights, mlp = list(model.parameters()), model.model.layers[0].mlp
    model.gradient_checkpointing_enable()
    expected, before = gradients(model, ids), state_of(model)
    mlp.forward, steps, step_began, prompt_ended = meeting, [], threading.Event(), threading.Event()
    prompting = threading.get_ident()
    with ThreadPoolExecutor() as pool:
        model.generate(ids, max_new_tokens=1)
        prompt_ended.set()
    assert_same(steps[0].result(), expected)
    assert state_of(model) == before


def test_one_threads_autocast_leaves_anothers_adapters_their_casts(device):
    model = get_peft_model(build("hybrid", device).bfloat16(), LoraConfig(init_lora_weights=False)).eval()
    ids = token_ids(device, 1, SHORT)
    expected = logits(model, ids)
    with torch.autocast(device.type), adapters_left_to_autocast(model, device), ThreadPoolExecutor() as pool:
        assert torch.equal(pool.submit(logits, model, ids).result(), expected)
