"""`generate` with a cache that goes on in host memory."""

import copy

import pytest
import torch
from transformers import DynamicCache

import hf_cqsa
from hf_cqsa.compat import CACHE
from hf_cqsa.streaming.api import STOCK_FAMILIES
from streaming_cases import HYBRIDS, build, force, pair
from tiny import assert_same, token_ids

GREEDY = {"max_new_tokens": 12, "do_sample": False, "return_dict_in_generate": True, "output_logits": True}


def blocks_on_host(cache):
    return sum(block.on_host for layer in cache.layers for block in getattr(layer, "closed", ()))


@pytest.mark.parametrize("family", [*STOCK_FAMILIES, *HYBRIDS])
def test_every_family(family, device, monkeypatch):
    force(monkeypatch, resident_tokens=10)
    ids = token_ids(device, 2, 37)
    mask = torch.ones_like(ids)
    mask[0, :11] = 0
    streamed, whole = (model.generate(ids, attention_mask=mask, **GREEDY) for model in pair(build(family, device)))
    assert_same(streamed.logits, whole.logits)
    assert blocks_on_host(getattr(streamed, CACHE)) or family == "mistral"


@pytest.mark.parametrize("family", ["llama", "window"])
@pytest.mark.parametrize("resident", [0, 16])
@pytest.mark.parametrize("options", [{"num_beams": 3}, {"max_new_tokens": 40}, {"prefill_chunk_size": 2}], ids=str)
def test_a_short_prompt_grows_into_the_host(family, resident, options, device, monkeypatch):
    force(monkeypatch, resident_tokens=resident)
    ids = token_ids(device, 1, 5)
    options = GREEDY | {"max_new_tokens": 25} | options
    streamed, whole = (model.generate(ids, **options) for model in pair(build(family, device)))
    assert torch.equal(streamed.sequences, whole.sequences)
    assert_same(streamed.logits, whole.logits)
    assert blocks_on_host(getattr(streamed, CACHE))


@torch.no_grad()
def test_a_spilled_cache_can_be_copied_cropped_continued_and_reset(device, monkeypatch):
    force(monkeypatch, resident_tokens=8)
    (streamed, whole), ids = pair(build("llama", device)), token_ids(device, 1, 60)
    cache, expected = DynamicCache(config=whole.config), whole(ids).logits
    streamed(ids[:, :40], **{CACHE: cache})
    for removed in (1, 8, 21, 39):
        fork = copy.deepcopy(cache)
        fork.crop(-removed)
        assert_same(streamed(ids[:, 40 - removed :], **{CACHE: fork}).logits, expected[:, 40 - removed :])
    cache.reset()
    assert_same(streamed(ids, **{CACHE: cache}).logits, expected)


@torch.no_grad()
def test_a_checkpointed_model_in_training_mode_keeps_its_cache():
    models, ids = pair(build("llama").train()), token_ids("cpu", 1, 40)
    models[0].gradient_checkpointing_enable()
    assert_same(*(model(ids, logits_to_keep=10).logits for model in models))


@torch.no_grad()
def test_a_cache_made_without_a_config_spills_and_later_turns_know_it(stream_plans):
    model, cache = hf_cqsa.enable_streaming(build("llama"), device_memory="2MiB"), DynamicCache()
    for length in (4000, 600):
        model(token_ids("cpu", 1, length), logits_to_keep=1, **{CACHE: cache})
    first, second = stream_plans()
    assert blocks_on_host(cache) and second.host_bytes == 600 * second.job.stored_bytes
    assert second.resident_tokens <= first.resident_tokens + first.segment_tokens


@pytest.mark.parametrize(("family", "count"), [("llama", 1), ("mistral", 0)])
def test_decoding_plans_once_and_only_for_a_cache_that_grows(family, count, stream_plans):
    pair(build(family))[0].generate(token_ids("cpu", 1, 5), max_new_tokens=9)
    assert len(stream_plans()) == count


@torch.no_grad()
def test_a_spilled_cache_is_refused_by_other_attention(monkeypatch):
    force(monkeypatch, resident_tokens=8)
    model, ids = pair(build("window"))[0], token_ids("cpu", 1, 40)
    cache = getattr(model(ids), CACHE)
    model.set_attn_implementation("sdpa")
    with pytest.raises(ValueError, match="cqsa"):
        model(ids[:, :1], **{CACHE: cache})


@torch.no_grad()
def test_hooks_see_a_prompt_that_fits_whole(monkeypatch):
    monkeypatch.setattr(hf_cqsa.streaming.planner, "FORWARD_BYTES", 0)
    model, ids, lengths = hf_cqsa.enable_streaming(build("hybrid")), token_ids("cpu", 1, 600), []
    embed = model.model.embed_tokens.forward
    model.model.embed_tokens.forward = lambda ids: lengths.append(ids.shape[1]) or embed(ids)
    model(ids, logits_to_keep=1)
    model.model.layers[-1].register_forward_hook(lambda *_: None)
    model(ids, logits_to_keep=1)
    assert lengths == [256, 256, 88, 600]
