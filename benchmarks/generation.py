"""Models with random bf16 weights, and the timing of their `generate`."""

import torch
from transformers import AutoModelForCausalLM, StoppingCriteria

LLAMA_8B = {
    "vocab_size": 128256,
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
    "max_position_embeddings": 2**18,
    "eos_token_id": None,
    "pad_token_id": 0,
}


def build(config, auto=AutoModelForCausalLM):
    torch.cuda.empty_cache()
    with torch.device("cuda"):
        return auto.from_config(config, dtype=torch.bfloat16).eval()


def prompt(tokens, batch=1):
    return torch.randint(1, 1000, (batch, tokens), device="cuda")


class Clock(StoppingCriteria):
    """Notes when each token is ready, without making the host wait for it."""

    def __init__(self):
        self.events = []

    def __call__(self, input_ids, scores, **_):
        self.mark()
        return input_ids.new_zeros(len(input_ids), dtype=torch.bool)

    def mark(self):
        self.events.append(torch.cuda.Event(enable_timing=True))
        self.events[-1].record()


def timed_generate(model, ids, new_tokens=24, **options):
    """Seconds to the first token, and the mean of the milliseconds for each later one."""
    clock = Clock()
    torch.cuda.synchronize()
    clock.mark()
    model.generate(ids, max_new_tokens=new_tokens, stopping_criteria=[clock], **options)
    torch.cuda.synchronize()
    start, first, last = clock.events[0], clock.events[1], clock.events[-1]
    return start.elapsed_time(first) / 1e3, first.elapsed_time(last) / max(new_tokens - 1, 1)
