"""Gives the hybrid's tensors the shapes that a stock architecture wants. The model's function stays the same."""

from collections.abc import Iterator

import torch
from torch import Tensor

from cqsa_kernels.mixer import Shape
from hf_cqsa import CQSAHybridConfig, CQSAHybridForCausalLM
from hf_cqsa.hybrid.mixer import Mamba2Mixer

Tensors = dict[str, Tensor]


def reshaped_tensors(
    model: CQSAHybridForCausalLM, copies: int = 1, for_granite: bool = False
) -> Iterator[tuple[str, Tensor]]:
    """Under the hybrid's names. New tensors are made one layer at a time."""
    yield "model.embed_tokens.weight", model.model.embed_tokens.weight.data
    for index, layer in enumerate(model.model.layers):
        tensors = layer.state_dict()
        if isinstance(layer.mamba, Mamba2Mixer) and copies > 1:
            mixer = _widened(layer.mamba.state_dict(), layer.mamba.shape, copies)
            tensors |= {f"mamba.{name}": tensor for name, tensor in mixer.items()}
        if for_granite:
            _make_granite_mlp(tensors, model.config)
        yield from ((f"model.layers.{index}.{name}", tensor) for name, tensor in tensors.items())
    yield "model.norm.weight", model.model.norm.weight.data
    if not model.config.tie_word_embeddings:
        yield "lm_head.weight", model.lm_head.weight.data


def _widened(mixer: Tensors, shape: Shape, copies: int) -> Tensors:
    """Repeating each head leaves its group's mean square as it was, and `out_proj` reads only the first copy."""
    heads = torch.arange(shape.heads).repeat_interleave(copies)
    inner = torch.arange(shape.inner).view(shape.heads, -1)[heads].flatten()
    convolved = torch.cat([inner, torch.arange(shape.inner, shape.channels)])
    rows = {
        "in_proj.weight": torch.cat([inner, shape.inner + convolved, shape.inner + shape.channels + heads]),
        "conv1d.weight": convolved,
        "conv1d.bias": convolved,
        "dt_bias": heads,
        "A_log": heads,
        "D": heads,
        "norm.weight": inner,
    }
    by_head = mixer["out_proj.weight"].unflatten(1, (shape.heads, -1))
    out_proj = torch.nn.functional.pad(by_head, (0, (copies - 1) * shape.head_dim)).flatten(1)
    return {name: mixer[name][taken] for name, taken in rows.items()} | {"out_proj.weight": out_proj}


def _make_granite_mlp(layer: Tensors, config: CQSAHybridConfig) -> None:
    """Granite stacks gate and up. Each of its layers adds a dense MLP to the experts, so the absent one is zeros."""
    if "mlp.gate_proj.weight" in layer:
        layer["mlp.gate_up_proj.weight"] = torch.cat([layer.pop(f"mlp.{name}_proj.weight") for name in ("gate", "up")])
    if config.num_experts == 1:
        return
    experts, hidden, width = config.num_experts, config.hidden_size, config.intermediate_size
    shapes = {
        "mlp.gate_up_proj.weight": (2 * width, hidden),
        "mlp.down_proj.weight": (hidden, width),
        "mlp.router.weight": (experts, hidden),
        "mlp.experts.gate_up_proj": (experts, 2 * width, hidden),
        "mlp.experts.down_proj": (experts, hidden, width),
    }
    like = layer["input_layernorm.weight"]
    layer |= {name: like.new_zeros(shape) for name, shape in shapes.items() if name not in layer}
