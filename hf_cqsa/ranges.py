"""The values that a decoder's config can hold. Others would hang, fail far from their cause, or give NaN."""

import math
from collections.abc import Mapping
from typing import Any

from transformers.activations import ACT2FN
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

# Far beyond any real model, and small enough for loops over layers to end and for sizes to multiply in 64 bits.
MOST_LAYERS, LARGEST_SIZE = 2**12, 2**24
SIZES = (
    *("vocab_size", "hidden_size", "num_attention_heads", "num_key_value_heads", "head_dim"),
    *("mamba_n_heads", "mamba_d_head", "mamba_d_state", "mamba_n_groups", "num_experts_per_tok"),
)
RANGES: dict[str, tuple[float, float]] = {
    **dict.fromkeys(SIZES, (1, LARGEST_SIZE)),
    **dict.fromkeys(("intermediate_size", "local_window", "local_sinks"), (0, LARGEST_SIZE)),
    "num_hidden_layers": (1, MOST_LAYERS),
    "num_experts": (1, LARGEST_SIZE),
    "mamba_d_conv": (2, LARGEST_SIZE),
    "max_position_embeddings": (1, math.inf),
    "rope_theta": (1, math.inf),
    "rms_norm_eps": (0, 1),
    "attention_dropout": (0, 1),
    "router_aux_loss_coef": (0, math.inf),
}


def check_ranges(fields: Mapping[str, Any]) -> None:
    """`fields` may come straight from a config.json. A wrong type is left to the config class, which names it."""
    rope = fields.get("rope_parameters") or fields.get("rope_scaling")
    fields = {**fields, **(rope if isinstance(rope, dict) else {})}
    for name, (lowest, highest) in RANGES.items():
        value = fields.get(name)
        if isinstance(value, int | float) and not (lowest <= value <= highest and value < math.inf):
            top = "finite" if highest == math.inf else f"at most {highest:,}"
            raise ValueError(f"{name} must be at least {lowest} and {top}; got {value}.")
    for name, known in (("hidden_act", [*ACT2FN]), ("rope_type", ["default", *ROPE_INIT_FUNCTIONS])):
        if isinstance(fields.get(name), str) and fields[name] not in known:
            raise ValueError(f"{name} must be one of {', '.join(known)}; got {fields[name]!r}.")
    pad, vocab = fields.get("pad_token_id"), fields.get("vocab_size")
    # Stock Mamba-2 alone does not hand the id to its embeddings.
    embedded = fields.get("model_type") != "mamba2"
    if embedded and isinstance(pad, int) and isinstance(vocab, int) and not -vocab <= pad < vocab:
        raise ValueError(f"pad_token_id must be below vocab_size ({vocab}), or None; got {pad}.")
