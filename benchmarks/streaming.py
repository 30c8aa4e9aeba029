"""Whole-model streaming on 8B models with random weights. Caps are enforced by PyTorch's memory fraction."""

import contextlib
import gc
from functools import partial

import torch

import hf_cqsa
from cqsa_conversion.forecast import forecast
from harness import GIB, command_line, device_ms, peak_gib, report, seconds
from hf_cqsa.compat import CACHE
from hf_cqsa.streaming.room import host_room
from random_models import CONFIGS, build, prompt, timed_generate, training_step, with_lora

K = 2**10


@contextlib.contextmanager
def capped(model, gib):
    """Gives the cap in bytes."""
    gc.collect()
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info()
    cap = gib * GIB if gib else free + torch.cuda.memory_reserved()
    hf_cqsa.enable_streaming(model, device_memory=cap)
    torch.cuda.set_per_process_memory_fraction(cap / total)
    torch.cuda.reset_peak_memory_stats()
    try:
        yield cap
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def predicted(model, tokens, cap, train):
    result = forecast(model.config, tokens, cap, host_room(), train=train)
    return {
        "planned_gib": result.device_bytes / GIB,
        "planned_s": result.seconds,
        "planned_host_gib": result.host_bytes / GIB,
    }


def trainer(name):
    model = with_lora(build(CONFIGS[name]()))
    step = training_step(model)
    step(prompt(4 * K))
    return model, step


def streamed_step(name, model, step, tokens, gib, target):
    with capped(model, gib) as cap:
        plan = predicted(model, tokens, cap, train=True)
        took = seconds(partial(step, prompt(tokens)))
    figures = {"model": name, "tokens": tokens, "tokens_per_s": tokens / took, "seconds": took, "gib": peak_gib()}
    report(f"streamed LoRA step, cap {gib}", target, **figures, **plan)


def million_step():
    streamed_step("hybrid", *trainer("hybrid"), K * K, None, "2,400 tokens/s")


def capped_step():
    model, step = trainer("hybrid")
    for gib in (24, None):
        streamed_step("hybrid", model, step, 512 * K, gib, "0.6x the uncapped speed")


def llama_step():
    streamed_step("llama", *trainer("llama"), 256 * K, None, "1,300 tokens/s")


def llama_32k():
    model, step = trainer("llama")
    torch.cuda.reset_peak_memory_stats()
    took = min(seconds(partial(step, prompt(32 * K))) for _ in range(2))
    report(
        "checkpointed LoRA step",
        "peer",
        model="llama",
        tokens=32 * K,
        tokens_per_s=32 * K / took,
        seconds=took,
        gib=peak_gib(),
    )
    half = peak_gib() / 2
    for _ in range(2):
        streamed_step("llama", model, step, 32 * K, half, "0.9x the speed in half the memory")


def million_prompt():
    tokens = K * K
    model, source = build(CONFIGS["hybrid"]()), torch.empty(2**28, dtype=torch.uint8, pin_memory=True)
    link = source.nbytes / device_ms(partial(source.to, "cuda", non_blocking=True))
    # A small cap first, so that the kernels for spilled keys are compiled.
    with capped(model, 16.5):
        timed_generate(model, prompt(64 * K), 4)
    with capped(model, 24) as cap:
        plan, outputs = predicted(model, tokens, cap, train=False), []
        with model.register_forward_hook(lambda _, args, output: outputs.append(getattr(output, CACHE))):
            prefill, took = timed_generate(model, prompt(tokens), 24)
    blocks = [block for layer in outputs[0].layers for block in getattr(layer, "closed", ()) if block.on_host]
    spilled = sum(x.nbytes for block in blocks for x in block.kv)
    figures = {"prefill_s": prefill, "gib": peak_gib(), "host_gib": spilled / GIB, "ms_a_token": took}
    report(f"{tokens} tokens, cap 24", "110 s; 0.8", **figures, of_link_rate=spilled / took / link, **plan)


def by_length():
    """For plot.py: stock Transformers until it runs out of memory, and streaming under a cap of 24 GiB."""
    for name in ("llama", "hybrid"):
        model, step = trainer(name)
        for tokens in (8 * K, 16 * K, 32 * K, 48 * K) if name == "llama" else ():
            torch.cuda.reset_peak_memory_stats()
            with contextlib.suppress(torch.OutOfMemoryError):
                took = seconds(partial(step, prompt(tokens)))
                report("checkpointed LoRA step", "peer", model=name, tokens=tokens, seconds=took, gib=peak_gib())
        for tokens in (8 * K, 32 * K, 64 * K):
            streamed_step(name, model, step, tokens, 24, "none")
        del model, step


if __name__ == "__main__":
    command_line(million_step, capped_step, llama_step, llama_32k, million_prompt, by_length)
