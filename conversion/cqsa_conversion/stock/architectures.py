"""What the stock architectures call the hybrid's tensors and config fields. Export and import both read this table."""

import re
from typing import NamedTuple

LAYER = "#"


class Architecture(NamedTuple):
    model_type: str
    model_class: str
    # Each maps the hybrid's name to the stock one. Tensors go by the start of their names; the rest keep theirs.
    tensors: dict[str, str]
    fields: dict[str, str]

    def stock_name(self, name: str) -> str:
        for pattern, replacement in _substitutions(self.tensors).items():
            name = re.sub(pattern, replacement, name)
        return name

    def key_mapping(self) -> dict[str, str]:
        """For `from_pretrained`, to read the stock checkpoint as a hybrid."""
        return _substitutions({stock: ours for ours, stock in self.tensors.items()})


def _substitutions(starts: dict[str, str]) -> dict[str, str]:
    return {
        "^" + old.replace(".", r"\.").replace(LAYER, r"(\d+)"): new.replace(LAYER, r"\1") for old, new in starts.items()
    }


def _same(names: str) -> dict[str, str]:
    return {name: name for name in names.split()}


_COMMON = _same(
    "vocab_size hidden_size num_hidden_layers initializer_range tie_word_embeddings "
    "pad_token_id bos_token_id eos_token_id"
)
_WITH_ATTENTION = _COMMON | _same(
    "intermediate_size rms_norm_eps max_position_embeddings rope_parameters num_attention_heads num_key_value_heads "
    "attention_bias attention_dropout mamba_n_heads mamba_d_head mamba_d_state mamba_n_groups mamba_d_conv"
)

BAMBA = Architecture(
    "bamba",
    "BambaForCausalLM",
    {
        "model.layers.#.post_attention_layernorm.": "model.layers.#.pre_ff_layernorm.",
        "model.layers.#.mlp.": "model.layers.#.feed_forward.",
        "model.norm.": "model.final_layernorm.",
    },
    _WITH_ATTENTION | _same("mlp_bias"),
)
GRANITE = Architecture(
    "granitemoehybrid",
    "GraniteMoeHybridForCausalLM",
    {
        "model.layers.#.mlp.gate_up_proj.": "model.layers.#.shared_mlp.input_linear.",
        "model.layers.#.mlp.down_proj.": "model.layers.#.shared_mlp.output_linear.",
        "model.layers.#.mlp.router.": "model.layers.#.block_sparse_moe.router.layer.",
        "model.layers.#.mlp.experts.gate_up_proj": "model.layers.#.block_sparse_moe.input_linear.weight",
        "model.layers.#.mlp.experts.down_proj": "model.layers.#.block_sparse_moe.output_linear.weight",
    },
    _WITH_ATTENTION | _same("position_embedding_type"),
)
MAMBA2 = Architecture(
    "mamba2",
    "Mamba2ForCausalLM",
    {
        "model.embed_tokens.": "backbone.embeddings.",
        "model.layers.#.input_layernorm.": "backbone.layers.#.norm.",
        "model.layers.#.mamba.": "backbone.layers.#.mixer.",
        "model.norm.": "backbone.norm_f.",
    },
    _COMMON
    | {
        "rms_norm_eps": "layer_norm_epsilon",
        "residual_in_fp32": "residual_in_fp32",
        "mamba_n_heads": "num_heads",
        "mamba_d_head": "head_dim",
        "mamba_d_state": "state_size",
        "mamba_n_groups": "n_groups",
        "mamba_d_conv": "conv_kernel",
    },
)
ARCHITECTURES = {each.model_type: each for each in (BAMBA, GRANITE, MAMBA2)}
# The stock mixers take their convolution's activation from `hidden_act`; the hybrid's is always SiLU.
SILU = ("silu", "swish")
