"""Absurd budgets and empty input give the right result, or an error that names them and leaves the model usable."""

import pytest
import torch

import hf_cqsa
from attention_cases import qkv
from oracles import naive_attention
from streaming_cases import build, loss_and_gradients, pair
from tiny import assert_same, hybrid, token_ids


def under_a_budget(budget):
    model = hybrid()
    hf_cqsa.set_memory_budget(model, budget)
    return model


def attention(function, budget):
    return function(**qkv("cpu", torch.float32), enable_gqa=True, memory_budget=budget)


WAYS_IN = {
    "attention": lambda budget: attention(hf_cqsa.attention, budget),
    "plan": lambda budget: attention(hf_cqsa.plan, budget),
    "config": lambda budget: hybrid(cqsa_memory_budget=budget)(token_ids("cpu", 1, 9)),
    "set_memory_budget": lambda budget: under_a_budget(budget)(token_ids("cpu", 1, 9)),
    "enable_streaming": lambda budget: hf_cqsa.enable_streaming(hybrid(), budget),
}


@pytest.mark.parametrize("way", WAYS_IN)
def test_an_absurd_budget_is_refused(way):
    for budget in (-1, "-1GiB", torch.nan, torch.inf, "nanGiB", "lots", "", True, False):
        with pytest.raises(ValueError, match=f'such as "2GiB" or "500 MB"; got {budget!r}'):
            WAYS_IN[way](budget)
    for budget in (0, 1, "1"):
        with pytest.raises(ValueError, match=r"Raise it to the minimum|includes the weights"):
            WAYS_IN[way](budget)


def test_a_vast_budget_is_no_limit(device):
    inputs, model, ids = qkv(device, torch.float32), hybrid(device), token_ids(device, 1, 300)
    assert_same(hf_cqsa.attention(**inputs, enable_gqa=True, memory_budget=10**30), naive_attention(**inputs))
    expected = model.generate(ids, max_new_tokens=3)
    hf_cqsa.set_memory_budget(hf_cqsa.enable_streaming(model, 10**30, 10**30), 10**30)
    assert torch.equal(model.generate(ids, max_new_tokens=3), expected)


@pytest.mark.parametrize("count", [0, -1, True, 2.5, torch.nan, "lots"])
def test_an_absurd_segment_is_refused(count):
    with pytest.raises(ValueError, match="segment_tokens must be a positive integer"):
        hf_cqsa.enable_streaming(hybrid(), segment_tokens=count)


@pytest.mark.parametrize("shape", [(2, 0), (0, 20)], ids=["no tokens", "no rows"])
@pytest.mark.parametrize("streams", [False, True])
def test_an_empty_prompt_is_refused(shape, streams):
    model, ids = pair(build("window"))[not streams], token_ids("cpu", *shape)
    for call in (model, model.model, model.generate):
        for inputs in ({"input_ids": ids}, {"inputs_embeds": model.model.embed_tokens(ids)}):
            with pytest.raises(ValueError, match="no tokens"):
                call(**inputs)


def test_a_streamed_stock_model_refuses_no_rows():
    with pytest.raises(ValueError, match="no tokens"):
        pair(build("llama"))[0](token_ids("cpu", 0, 20))


@pytest.mark.parametrize("family", ["llama", "window", "experts"])
def test_a_row_of_nothing_but_padding_disturbs_no_other(family, device):
    ids, options = (
        token_ids(device, 2, 20),
        {"max_new_tokens": 3, "return_dict_in_generate": True, "output_logits": True},
    )
    mask = torch.tensor([[0], [1]], device=device).expand(2, 20)
    for model in pair(build(family, device)):
        logits = torch.stack(model.generate(ids, attention_mask=mask, **options).logits)
        assert logits.isfinite().all()
        assert_same(logits[:, 1:], torch.stack(model.generate(ids[1:], **options).logits))


@pytest.mark.parametrize("family", ["llama", "window"])
@pytest.mark.parametrize("count", [None, 5])
def test_a_batch_of_nothing_but_padding_moves_no_weight(family, count, device):
    """Its mean loss is 0 / 0, as in Transformers; as a share of an accumulated step it is 0."""
    ids = token_ids(device, 2, 20)
    for model in pair(build(family, device)):
        inputs = {"input_ids": ids, "attention_mask": ids * 0, "labels": ids * 0 - 100, "num_items_in_batch": count}
        loss, gradients = loss_and_gradients(model, **inputs)
        assert loss == 0 if count else loss.isnan()
        assert gradients and not any(each.any() for each in gradients.values())


@pytest.mark.parametrize("labelled", [8, 24])
def test_a_streamed_call_refuses_labels_of_another_length(labelled):
    with pytest.raises(ValueError, match=f"each of the 16 tokens; got {labelled}"):
        pair(build("hybrid"))[0](token_ids("cpu", 2, 16), labels=token_ids("cpu", 2, labelled))
