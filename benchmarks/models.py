"""Models in the shape of Llama-3-8B with random bf16 weights, under "cqsa" and "sdpa"."""

from functools import partial

import torch
from transformers import AutoModel, LlamaConfig

import hf_cqsa  # noqa: F401
from harness import command_line, report, seconds
from random_models import LLAMA_8B, build, prompt, timed_generate


@torch.no_grad()
def masks():
    model, tokens = build(LlamaConfig(**LLAMA_8B, num_hidden_layers=4), AutoModel), 2**15
    ids = torch.randint(1000, (2, tokens), device="cuda")
    padding = torch.ones_like(ids)
    padding[1, :1000] = 0
    positions = torch.arange(tokens, device="cuda").expand(2, -1) % (tokens // 8)
    for name, target, inputs in (
        ("plain", "none", {}),
        ("one row padded by 1,000", "2x", {"attention_mask": padding}),
        ("8 documents a row", "2.8x", {"position_ids": positions}),
    ):
        times = {}
        for attention in ("sdpa", "cqsa"):
            model.set_attn_implementation(attention)
            run = partial(model, ids, use_cache=False, **inputs)
            times[attention] = sorted(seconds(run) for _ in range(3))[1] * 1e3
        report(f"4 layers, 2 x 32K, {name}, ms", target, **times, speedup=times["sdpa"] / times["cqsa"])


def decode():
    model = build(LlamaConfig(**LLAMA_8B))
    times = {}
    for attention, tokens in (("sdpa", 131_000), ("cqsa", 131_050)):
        model.set_attn_implementation(attention)
        timed_generate(model, prompt(50), 3)
        times[f"{attention}_prefill_s"], times[attention] = timed_generate(model, prompt(tokens))
    report("generate at 128K on new lengths, ms a token", "2x", **times, speedup=times["sdpa"] / times["cqsa"])


if __name__ == "__main__":
    command_line(masks, decode)
