"""The other ways in which Transformers runs a model."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import AutoModelForCausalLM, TextIteratorStreamer, pipeline

from tiny import assert_same, hybrid, token_ids, word_tokenizer

GREEDY = {"max_new_tokens": 6, "do_sample": False}


def test_a_batched_pipeline(device, tmp_path):
    model, tokenizer, prompts = hybrid(device, local_window=4), word_tokenizer(), ["5 8 13 21 34 55", "7"]
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    results = pipeline("text-generation", str(tmp_path), device=device)(
        prompts, batch_size=2, return_full_text=False, **GREEDY
    )
    for prompt, (result,) in zip(prompts, results, strict=True):
        alone = model.generate(**tokenizer(prompt, return_tensors="pt").to(device), **GREEDY)[0, -6:]
        assert result["generated_text"] == tokenizer.decode(alone, skip_special_tokens=True)


def test_a_streamer(device):
    model, tokenizer, ids = hybrid(device, local_window=4), word_tokenizer(), token_ids(device, 1, 7)
    streamer = TextIteratorStreamer(tokenizer, skip_prompt=True, timeout=120)
    with ThreadPoolExecutor() as pool:
        pool.submit(model.generate, ids, streamer=streamer, **GREEDY).result()
    assert "".join(streamer) == tokenizer.decode(model.generate(ids, **GREEDY)[0, 7:])


@pytest.mark.parametrize("offloaded", [{0}, {1}, {0, 1, 2}], ids=str)
def test_offloaded_layers(offloaded, device, tmp_path):
    model, ids = hybrid(device, local_window=4, num_experts=3), token_ids(device, 2, 9)
    model.save_pretrained(tmp_path)
    near, far = (0, "cpu") if device.type == "cuda" else ("cpu", "disk")
    places = dict.fromkeys(("model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"), near)
    places |= {f"model.layers.{layer}": far if layer in offloaded else near for layer in range(3)}
    spread = AutoModelForCausalLM.from_pretrained(tmp_path, device_map=places, offload_folder=tmp_path / "offload")
    mask = (torch.arange(9, device=device) >= torch.tensor([[0], [3]], device=device)).long()
    options = GREEDY | {"attention_mask": mask, "output_logits": True, "return_dict_in_generate": True}
    assert spread.model.layers[min(offloaded)].input_layernorm.weight.is_meta
    assert_same(spread.generate(ids, **options).logits, model.generate(ids, **options).logits)


def test_hidden_states_and_attention_weights(device):
    model, ids = hybrid(device, "mama", local_window=4, attn_implementation="eager"), token_ids(device, 2, 9)
    output = model(ids, output_hidden_states=True, output_attentions=True)
    assert [x.shape for x in output.hidden_states] == [(2, 9, 48)] * 5
    assert torch.equal(output.hidden_states[0], model.model.embed_tokens(ids))
    assert torch.equal(model.lm_head(output.hidden_states[-1]), output.logits)
    assert [x.shape for x in output.attentions] == [(2, 4, 9, 9)] * 2


def test_generating_from_embeddings(device):
    model, ids = hybrid(device, local_window=4), token_ids(device, 2, 9)
    continued = model.generate(inputs_embeds=model.model.embed_tokens(ids), **GREEDY)
    assert torch.equal(continued, model.generate(ids, **GREEDY)[:, 9:])


@pytest.mark.gpu
def test_an_offloaded_cache():
    model, ids = hybrid("cuda", "mama", local_window=4), token_ids("cuda", 2, 9)
    assert torch.equal(model.generate(ids, cache_implementation="offloaded", **GREEDY), model.generate(ids, **GREEDY))
