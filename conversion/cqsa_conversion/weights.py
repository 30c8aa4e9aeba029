"""The table that says where each of the hybrid's tensors comes from."""

import re
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from transformers import LlamaConfig

from cqsa_conversion import ConversionError
from hf_cqsa import CQSAHybridConfig
from hf_cqsa.hybrid.config import ATTENTION, RECURRENT
from hf_cqsa.hybrid.mixer import inverse_softplus

SINKS = 4
# The step size before any token moves it. A head's decay is then set through A alone.
DT = 0.1
# Each rule gives a mixer's tensor from the attention tensors of its layer, which it reads by their short names.
Rule = Callable[[Callable[[str], Tensor], CQSAHybridConfig], Tensor]


def hybrid_config(teacher: LlamaConfig, attention_layers: Iterable[int], window: int) -> CQSAHybridConfig:
    """A mixer's heads stand for the teacher's heads; beside a window, for its KV heads, which adds few parameters."""
    fields = teacher.to_dict()
    for field in ("model_type", "architectures", "auto_map", "transformers_version", "_name_or_path"):
        fields.pop(field, None)
    kept = set(attention_layers)
    hybrid: dict[str, Any] = {
        "layer_types": [ATTENTION if layer in kept else RECURRENT for layer in range(teacher.num_hidden_layers)],
        "mamba_n_heads": teacher.num_key_value_heads if window else teacher.num_attention_heads,
        "mamba_d_head": teacher.head_dim,
        "mamba_d_state": teacher.head_dim,
        "mamba_n_groups": teacher.num_key_value_heads,
        "local_window": window,
        "local_sinks": SINKS if window else 0,
    }
    return CQSAHybridConfig(**fields | hybrid)


def _heads(config: CQSAHybridConfig) -> int:
    assert config.mamba_n_heads is not None
    return config.mamba_n_heads


def _in_proj(read: Callable[[str], Tensor], config: CQSAHybridConfig) -> Tensor:
    """x is V, B is K and C is the group's mean Q. Calibration sets the gate."""
    q, k, v = (
        read(f"{name}_proj.weight").float().unflatten(0, (config.mamba_n_groups, -1, config.head_dim)) for name in "qkv"
    )
    x = v.expand(-1, _heads(config) // config.mamba_n_groups, -1, -1).flatten(0, 2)
    dt = x.new_zeros(_heads(config), config.hidden_size)
    return torch.cat([torch.zeros_like(x), x, k.flatten(0, 2), q.mean(1).flatten(0, 1), dt])


def _out_proj(read: Callable[[str], Tensor], config: CQSAHybridConfig) -> Tensor:
    return read("o_proj.weight").float().unflatten(1, (_heads(config), -1, config.head_dim)).mean(2).flatten(1)


def _per_channel(config: CQSAHybridConfig, x: float, b_and_c: float) -> Tensor:
    widths = torch.tensor([_heads(config), 2 * config.mamba_n_groups]) * config.head_dim
    return torch.tensor([x, b_and_c]).repeat_interleave(widths)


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
    "out_proj.weight": _out_proj,
}
COPIED = re.compile(
    r"lm_head\.weight|model\.(embed_tokens|norm)\.weight"
    r"|model\.layers\.\d+\.((input|post_attention)_layernorm\.weight"
    r"|(mlp\.(gate|up|down)|self_attn\.[qkvo])_proj\.(weight|bias))"
)
DERIVED = re.compile(r"(model\.layers\.\d+)\.mamba\.(.+)")
# Mamba-2's projections have no biases, so without a window a replaced layer has no place for these.
DROPPED = re.compile(r"model\.layers\.\d+\.self_attn\.[qkvo]_proj\.bias")


def map_weights(source: dict[str, Tensor], targets: Iterable[str], config: CQSAHybridConfig) -> dict[str, Tensor]:
    """Every target tensor. Copies share the source's memory. A tensor that the table does not cover stops the work."""
    unused, mapped = set(source), {}

    def take(name: str) -> Tensor:
        unused.discard(name)
        return source[name]

    for name in targets:
        if COPIED.fullmatch(name) and name in source:
            mapped[name] = take(name)
        elif (match := DERIVED.fullmatch(name)) and match[2] in MIXER:
            mapped[name] = MIXER[match[2]](lambda short, layer=match[1]: take(f"{layer}.self_attn.{short}"), config)  # type: ignore[misc]
        else:
            raise ConversionError(f"The source has nothing from which to make {name}.")
    if leftovers := sorted(name for name in unused if not DROPPED.fullmatch(name)):
        raise ConversionError(f"The hybrid has no place for these tensors of the source: {leftovers}.")
    return mapped
