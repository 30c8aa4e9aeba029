"""A projection to several GPUs, from times measured on one H100 and counted bytes. It runs on a CPU, and times nothing.

No transfer overlaps with computing, and a collective's latency is left out.
"""

import torch

import hf_cqsa
from harness import GIB, command_line, report
from hf_cqsa.attention.schedule import scores_of
from hf_cqsa.attention.timing import merged_bytes
from random_models import CONFIGS

# From docs/benchmarks.md. The chunk kernel's FLOP/s on a 16K tile; a backward pass has 2.5 times the arithmetic.
FORWARD_RATE, BACKWARD_RATE = 570e12, 414e12
# The 8B hybrid at 16K tokens: a checkpointed LoRA step, and one mixer's forward and backward pass.
MEASURED_TOKENS, STEP_SECONDS, MIXER_SECONDS = 2**14, 2**14 / 9614, 3.2e-3
# Assumed, in bytes/s that each GPU sends: NVLink within a node of 8, and a 400 Gb/s card for each GPU beyond.
LINKS = {1: float("inf"), 8: 300e9, 64: 40e9}
LENGTHS = (2**17, 2**20)
CONFIG = CONFIGS["hybrid"]()


def pass_seconds(scores, backward):
    flops = 4 * CONFIG.head_dim * scores
    return 2.5 * flops / BACKWARD_RATE if backward else flops / FORWARD_RATE


def project(work, costs):
    """`costs` gives the slowest rank's seconds of computing and the bytes that it sends, for a length and a size."""
    for tokens in LENGTHS:
        for ranks, link in LINKS.items():
            computing, sent = costs(tokens, ranks)
            seconds = computing + sent / link
            speedup = costs(tokens, 1)[0] / seconds
            name = f"PROJECTION, {work}, {tokens:,} tokens, {ranks} GPU(s)"
            report(name, "none", seconds=seconds, speedup=speedup, sent_gib=sent / GIB)


def shared_attention():
    def costs(tokens, ranks):
        heads = (CONFIG.num_attention_heads, CONFIG.num_key_value_heads)
        q, k = (torch.empty(1, n, tokens, CONFIG.head_dim, dtype=torch.bfloat16, device="meta") for n in heads)
        plan = hf_cqsa.plan(q.requires_grad_(), k, k, is_causal=True, enable_gqa=True, device="cuda", group=ranks)
        computing = sent = 0
        for each in (plan.forward, plan.backward):
            scores = max(sum(scores_of(tile, each.work) for task in share for tile in task) for share in each.shares())
            computing += pass_seconds(scores, each.work.backward)
            sent += merged_bytes(each.work)
        return computing, sent

    project("causal attention with backward", costs)


def split_sequence():
    attention_layers = CONFIG.layer_types.count("full_attention")
    mixers, inner = CONFIG.num_hidden_layers - attention_layers, CONFIG.mamba_n_heads * CONFIG.mamba_d_head
    channels = inner + 2 * CONFIG.mamba_n_groups * CONFIG.mamba_d_state
    state_bytes = 4 * (inner * CONFIG.mamba_d_state + CONFIG.mamba_n_heads) + 2 * (CONFIG.mamba_d_conv - 1) * channels

    def attention_seconds(tokens):
        """Checkpointing runs the forward pass twice."""
        scores = attention_layers * CONFIG.num_attention_heads * tokens * (tokens + 1) / 2
        return 2 * pass_seconds(scores, backward=False) + pass_seconds(scores, backward=True)

    def costs(tokens, ranks):
        # A split mixer runs twice. Its repeated forward pass is taken as a third of the measured time.
        second_runs = (ranks > 1) * mixers * MIXER_SECONDS * 4 / 3
        linear = (STEP_SECONDS - attention_seconds(MEASURED_TOKENS) + second_runs) * tokens / MEASURED_TOKENS
        # Keys and values are gathered three times in bf16, and their gradients reduced in fp32. States go three times.
        keys = attention_layers * tokens * 2 * CONFIG.num_key_value_heads * CONFIG.head_dim * (3 * 2 + 4)
        sent = (keys + mixers * 3 * 2 * ranks * state_bytes) * (ranks - 1) / ranks
        return (linear + attention_seconds(tokens)) / ranks, sent

    project("the 8B hybrid's LoRA step", costs)


if __name__ == "__main__":
    command_line(shared_attention, split_sequence)
