"""The table that says where each of the hybrid's tensors comes from."""

import dataclasses
import math
import re
from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch
from torch import Tensor
from transformers import LlamaConfig, PreTrainedConfig

from cqsa_conversion import ConversionError
from cqsa_conversion.recipe import DEFAULT_RATIO
from hf_cqsa import CQSAHybridConfig
from hf_cqsa.hybrid.mixer import inverse_softplus
from hf_cqsa.kinds import ATTENTION, RECURRENT

# What each family of teachers builds in where Llama has a setting.
FAMILIES: dict[str, dict[str, Any]] = {
    "llama": {},
    "mistral": {"attention_bias": False, "mlp_bias": False},
    "qwen2": {"attention_bias": True, "mlp_bias": False},
    "qwen3": {"use_qk_norm": True, "mlp_bias": False},
}
SINKS = 4
# Beside a window, the mixers of a default conversion add at most this share to the teacher's parameters.
ADDED_SHARE = 0.1
# The step size before any token moves it. A head's decay is then set through A alone.
DT = 0.1
# Each rule gives a mixer's tensor from the attention tensors of its layer, which it reads by their short names.
Rule = Callable[[Callable[[str], Tensor], CQSAHybridConfig], Tensor]


def hybrid_config(teacher: PreTrainedConfig, attention_layers: Iterable[int], window: int) -> CQSAHybridConfig:
    """A mixer's heads stand for the teacher's heads; beside a window, for as many KV heads as ADDED_SHARE allows."""
    names = {field.name for field in dataclasses.fields(LlamaConfig)} - {"architectures", "transformers_version"}
    fields = {name: value for name, value in teacher.to_dict().items() if name in names} | FAMILIES[teacher.model_type]
    if fields["rope_parameters"]["rope_type"] == "default":
        fields["rope_parameters"].pop("partial_rotary_factor", None)  # the teacher ignores it
    head_dim = fields["head_dim"] = fields.get("head_dim") or teacher.hidden_size // teacher.num_attention_heads
    kept, heads = set(attention_layers), _affordable_heads(teacher, head_dim) if window else teacher.num_attention_heads
    hybrid: dict[str, Any] = {
        "layer_types": [ATTENTION if layer in kept else RECURRENT for layer in range(teacher.num_hidden_layers)],
        "mamba_n_heads": heads,
        "mamba_d_head": head_dim,
        "mamba_d_state": head_dim,
        "mamba_n_groups": heads,
        "local_window": window,
        "local_sinks": SINKS if window else 0,
    }
    return CQSAHybridConfig(**fields | hybrid)


def _affordable_heads(teacher: PreTrainedConfig, head_dim: int) -> int:
    """Parameters are counted in rows of the hidden size."""
    layers, kv_heads = teacher.num_hidden_layers, teacher.num_key_value_heads
    layer = 2 * (teacher.num_attention_heads + kv_heads) * head_dim + 3 * teacher.intermediate_size
    whole = layers * layer + teacher.vocab_size * (1 if teacher.tie_word_embeddings else 2)
    head = 5 * head_dim + 1 + (16 * head_dim + 3) / teacher.hidden_size
    return min(max(int(ADDED_SHARE * whole / math.ceil(layers * (1 - DEFAULT_RATIO)) / head), 1), kv_heads)


def _heads(config: CQSAHybridConfig) -> int:
    assert config.mamba_n_heads is not None
    return config.mamba_n_heads


def _by_head(weight: Tensor, config: CQSAHybridConfig) -> Tensor:
    """The rows that each of the mixer's heads stands for: a query head's, or beside a window a KV head's mean."""
    rows = weight.float().unflatten(0, (config.num_key_value_heads, -1, config.head_dim))
    if config.local_window:
        return rows[: _heads(config)].mean(1).flatten(0, 1)
    return rows.expand(-1, _heads(config) // config.num_key_value_heads, -1, -1).flatten(0, 2)


def _in_proj(read: Callable[[str], Tensor], config: CQSAHybridConfig) -> Tensor:
    """x is V, B is K and C is Q. Calibration sets the gate."""
    x, B, C = (_by_head(read(f"{name}_proj.weight"), config) for name in "vkq")
    return torch.cat([torch.zeros_like(x), x, B, C, x.new_zeros(_heads(config), config.hidden_size)])


def _per_channel(config: CQSAHybridConfig, x: float, b_and_c: float) -> Tensor:
    return torch.tensor([x, b_and_c, b_and_c]).repeat_interleave(_heads(config) * config.head_dim)


def _conv_weight(_: object, config: CQSAHybridConfig) -> Tensor:
    """Passes the current token alone, small enough for SiLU to be nearly linear."""
    return torch.nn.functional.pad(_per_channel(config, 0.25, 0.1)[:, None, None], (config.mamba_d_conv - 1, 0))


MIXER: dict[str, Rule] = {
    "in_proj.weight": _in_proj,
    "conv1d.weight": _conv_weight,
    # The offset makes B.C a constant plus a multiple of q.k, as the first two terms of the softmax's exponential are.
    "conv1d.bias": lambda _, config: _per_channel(config, 0.0, 0.5),
    "dt_bias": lambda _, config: inverse_softplus(torch.full((_heads(config),), DT)),
    "A_log": lambda _, config: torch.zeros(_heads(config)),
    "D": lambda _, config: torch.zeros(_heads(config)),
    # Silent until calibration finds the scale at which it helps.
    "norm.weight": lambda _, config: torch.zeros(_heads(config) * config.head_dim),
    "out_proj.weight": lambda read, config: _by_head(read("o_proj.weight").T, config).T.contiguous(),
}
COPIED = re.compile(
    r"lm_head\.weight|model\.(embed_tokens|norm)\.weight"
    r"|model\.layers\.\d+\.((input|post_attention)_layernorm\.weight|self_attn\.[qk]_norm\.weight"
    r"|(mlp\.(gate|up|down)|self_attn\.[qkvo])_proj\.(weight|bias))"
)
DERIVED = re.compile(r"(model\.layers\.\d+)\.mamba\.(.+)")
# Qwen2 has biases on the other three projections only.
ZERO = re.compile(r"model\.layers\.\d+\.self_attn\.o_proj\.bias")


def starting_tensor(name: str, source: dict[str, Tensor], config: CQSAHybridConfig) -> Tensor:
    """A copy is the source's own tensor."""
    if COPIED.fullmatch(name) and name in source:
        return source[name]
    if (match := DERIVED.fullmatch(name)) and match[2] in MIXER:
        return MIXER[match[2]](lambda short: source[f"{match[1]}.self_attn.{short}"], config)
    if ZERO.fullmatch(name):
        return torch.zeros(config.hidden_size)
    raise ConversionError(f"The source has nothing from which to make {name}.")


def refuse_leftovers(source: Iterable[str], with_all_attention: Collection[str]) -> None:
    if leftovers := sorted(name for name in source if name not in with_all_attention):
        raise ConversionError(f"The hybrid has no place for these tensors of the source: {leftovers}.")
