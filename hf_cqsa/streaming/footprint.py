"""What a decoder needs for each token, from its config alone. The factors count the tensors that a layer holds."""

from typing import NamedTuple

from transformers import PreTrainedConfig

from hf_cqsa.kinds import ATTENTION, HYBRID, RECURRENT

# A logit in the model's dtype, then in fp32, its log-softmax, and a gradient.
LOSS_BYTES, SCORING_BYTES = 14, 10
# Positions, labels, and the bounds of masks.
POSITION_BYTES = 256


class Footprint(NamedTuple):
    """Bytes for each token of one batch row, unless the comment says otherwise."""

    layers: int
    attention_layers: int
    growing_layers: int  # those without a sliding window
    hidden: int  # one layer's input
    kv: int  # one attention layer's keys and values
    kv_sums: int  # their gradients
    attended: int  # one attention layer's output and log-sum-exp
    running: int  # one layer without gradients, at its peak
    saved: int  # what one layer keeps for the backward pass
    differentiating: int  # one layer's backward pass at its peak, with what it kept
    outside: int  # what a graph keeps outside the layers: the last norm's tensors, RoPE's angles, and positions
    states: int  # all recurrent states of a row, whatever its length
    routing: int  # the routers' logits, with the balancing loss's copies and their gradients
    vocab: int  # a count
    dense_flops: float  # of a forward pass, without attention's scores and the head
    score_flops: float  # of one query-key pair in one layer, over all heads
    window: int | None  # the most keys that a query sees, if every attention layer has such a limit

    @classmethod
    def of(cls, config: PreTrainedConfig, weight_size: int, size: int) -> "Footprint":
        """Elements of the residual stream take `weight_size` bytes, and those that autocast narrows take `size`."""
        if getattr(config, "residual_in_fp32", False):
            weight_size = max(weight_size, 4)
        hidden, heads, layers = config.hidden_size, config.num_attention_heads, config.num_hidden_layers
        head_dim = getattr(config, "head_dim", None) or hidden // heads
        queries, kv = heads * head_dim, 2 * config.num_key_value_heads * head_dim
        kinds = getattr(config, "layer_types", None) or []
        recurrent, inner = kinds.count(RECURRENT), _mlp_width(config)
        states = mixer_weights = 0
        if recurrent:
            mixed = config.mamba_n_heads * config.mamba_d_head
            grouped = 2 * config.mamba_n_groups * config.mamba_d_state
            window = (config.local_window + config.local_sinks) * kv if config.local_window else 0
            states = recurrent * (
                4 * mixed * config.mamba_d_state + size * (window + config.mamba_d_conv * (mixed + grouped))
            )
            mixer_weights = 3 * mixed + grouped + (2 * queries + kv if window else 0)
        weights = hidden * (layers * 3 * inner + (layers - recurrent) * (2 * queries + kv) + recurrent * mixer_weights)
        mixing = max(2 * queries + kv, 2 * mixer_weights)
        # Stock layers keep SiLU's result and their norms' fp32 inputs; the hybrid's fused ones do not.
        fused = config.model_type == HYBRID
        saved = size * ((3 if fused else 4) * inner + mixing) + hidden * (4 * weight_size if fused else 16)
        window_limit = None if ATTENTION in kinds else getattr(config, "sliding_window", None)
        return cls(
            layers,
            layers - recurrent,
            kinds.count(ATTENTION) if kinds else layers * (window_limit is None),
            hidden * weight_size,
            kv * size,
            kv * max(size, 4),
            queries * size + heads * 4,
            size * max(3 * inner, 2 * mixing) + 4 * hidden * weight_size,
            saved,
            saved + size * max(3 * inner, mixing) + 2 * hidden * weight_size,
            hidden * (8 + weight_size) + 2 * head_dim * weight_size + POSITION_BYTES,
            states,
            layers * _experts(config) * (2 * size + 8),
            config.vocab_size,
            2.0 * weights,
            4.0 * queries,
            window_limit,
        )


def _experts(config: PreTrainedConfig) -> int:
    return getattr(config, "num_experts", None) or getattr(config, "num_local_experts", 1)


def _mlp_width(config: PreTrainedConfig) -> int:
    """Over all the experts that a token meets."""
    if _experts(config) <= 1:
        return config.intermediate_size
    width = getattr(config, "moe_intermediate_size", config.intermediate_size)
    # Each expert gets a copy of the token and returns one.
    return config.num_experts_per_tok * (width + config.hidden_size) + getattr(
        config, "shared_expert_intermediate_size", 0
    )
