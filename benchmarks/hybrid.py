"""The hybrid through plain `generate` and a LoRA step, beside Llama and Bamba. Bamba needs mamba_ssm."""

import gc
from functools import partial

import torch
from transformers import LlamaConfig

from cqsa_conversion.evaluation.measures import cache_bytes
from cqsa_conversion.weights import hybrid_config
from harness import GIB, command_line, in_new_process, peak_gib, report, seconds
from hf_cqsa.compat import CACHE
from random_models import CONFIGS, KEPT_LAYERS, SMOLLM2_135M, build, prompt, timed_generate, training_step, with_lora

LONG = 2**17


def each_model(measure, *names):
    for name in names:
        measure(name, build(CONFIGS[name]()))
        gc.collect()


def new_tokens(name):
    """Graphs cost something once in each call, so ours run for a usual length. A peer's every token costs the same."""
    return 24 if name in ("bamba", "llama", "teacher") else 128


def short_decode(model, tokens):
    """Milliseconds a token on new lengths, and on lengths that cuDNN has planned for. Peers are held to the better."""
    timed_generate(model, prompt(4096), 4)
    return [timed_generate(model, prompt(1024), tokens)[1] for _ in range(2)]


def decode():
    def measure(name, model):
        tokens = new_tokens(name)
        unseen, seen = short_decode(model, tokens)
        report(f"{name} at 1K, ms a token", "hybrid: 3x Bamba", new_lengths=unseen, known_lengths=seen)
        torch.cuda.reset_peak_memory_stats()
        prefill, unseen = timed_generate(model, prompt(LONG), tokens)
        figures = {"prefill_s": prefill, "gib": peak_gib(), "new_lengths": unseen}
        again, seen = timed_generate(model, prompt(LONG), tokens)
        report(f"{name} at 128K", "hybrid: 4.0 s in 22 GiB, 8.5 ms", **figures, known_lengths=seen, prefill_again=again)

    each_model(measure, *CONFIGS)


def small():
    teacher = LlamaConfig(**SMOLLM2_135M)
    for name, config in (("teacher", teacher), ("converted", hybrid_config(teacher, KEPT_LAYERS, 64))):
        unseen, seen = short_decode(build(config), new_tokens(name))
        report(f"135M {name} at 1K, ms a token", "4x the teacher", new_lengths=unseen, known_lengths=seen)


def streams():
    """One prompt is prefilled and its cache repeated; `many_prompts` prefills every stream."""

    def measure(name, model):
        batch, ids = {"hybrid": 24, "llama": 3}[name], prompt(LONG + 1)
        with torch.no_grad():
            cache = getattr(model(ids[:, :-1], logits_to_keep=1), CACHE)
        size = cache_bytes(cache) / GIB
        torch.cuda.empty_cache()
        cache.reorder_cache(ids.new_zeros(batch))
        torch.cuda.reset_peak_memory_stats()
        ids = ids.repeat(batch, 1)
        took = timed_generate(model, ids, 64, attention_mask=torch.ones_like(ids), **{CACHE: cache})[1]
        report(
            f"{name}, {batch} streams at 128K", "24", tokens_per_s=batch / took * 1e3, gib=peak_gib(), cache_gib=size
        )

    each_model(measure, "hybrid", "llama")


def many_prompts():
    model = build(CONFIGS["hybrid"]())
    torch.cuda.reset_peak_memory_stats()
    prefill, took = timed_generate(model, prompt(LONG, batch=24), 64)
    report("hybrid, 24 prompts of 128K", "fits", prefill_s=prefill, tokens_per_s=24 / took * 1e3, gib=peak_gib())


def first_token():
    if in_new_process(first_token):
        model = build(CONFIGS["hybrid"]())
        for tokens in (1000, 777, 20_000):
            first, later = timed_generate(model, prompt(tokens), 20)
            report(f"empty Triton cache, {tokens} tokens", "15 s", first_token_s=first, next_19_tokens_s=later * 0.019)


def lora():
    def measure(name, model):
        model = with_lora(model)
        if name == "bamba":
            # Its fused training path needs causal-conv1d, and would skip the adapter of out_proj.
            for layer in model.base_model.model.model.layers:
                getattr(layer, "mamba", torch.nn.Identity()).training = False
        step = partial(training_step(model), prompt(2**14))
        torch.cuda.reset_peak_memory_stats()
        first, took = seconds(step), seconds(step)
        report(f"{name}, LoRA at 16K", "hybrid: 1.5x Bamba", tokens_per_s=2**14 / took, gib=peak_gib(), first_s=first)

    each_model(measure, "hybrid", "bamba", "llama")


if __name__ == "__main__":
    command_line(decode, small, streams, many_prompts, first_token, lora)
