"""Models in the shape of Llama-3-8B with random bf16 weights, under "cqsa" and "sdpa"."""

import time
from functools import partial

import torch
from transformers import AutoModel, AutoModelForCausalLM, LlamaConfig, StoppingCriteria

import hf_cqsa  # noqa: F401
from harness import command_line, report, seconds

LLAMA_8B = {
    "vocab_size": 128256,
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
    "max_position_embeddings": 2**18,
    "eos_token_id": None,
    "pad_token_id": 0,
}


def build(auto, config):
    with torch.device("cuda"):
        return auto.from_config(config, dtype=torch.bfloat16).eval()


class Clock(StoppingCriteria):
    """Notes when each token is ready."""

    def __init__(self):
        self.times = []

    def __call__(self, input_ids, scores, **_):
        torch.cuda.synchronize()
        self.times.append(time.perf_counter())
        return input_ids.new_zeros(len(input_ids), dtype=torch.bool)


def timed_generate(model, tokens, new_tokens=24):
    """Seconds to the first token, and milliseconds for each later one."""
    ids, clock = torch.randint(1, 1000, (1, tokens), device="cuda"), Clock()
    start = time.perf_counter()
    model.generate(ids, max_new_tokens=new_tokens, do_sample=False, stopping_criteria=[clock])
    return clock.times[0] - start, (clock.times[-1] - clock.times[0]) / (new_tokens - 1) * 1e3


@torch.no_grad()
def masks():
    model, tokens = build(AutoModel, LlamaConfig(**LLAMA_8B, num_hidden_layers=4)), 2**15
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
    model = build(AutoModelForCausalLM, LlamaConfig(**LLAMA_8B))
    times = {}
    for attention, tokens in (("sdpa", 131_000), ("cqsa", 131_050)):
        model.set_attn_implementation(attention)
        timed_generate(model, 50, 3)
        times[f"{attention}_prefill_s"], times[attention] = timed_generate(model, tokens)
    report("generate at 128K on new lengths, ms a token", "2x", **times, speedup=times["sdpa"] / times["cqsa"])


if __name__ == "__main__":
    command_line(masks, decode)
