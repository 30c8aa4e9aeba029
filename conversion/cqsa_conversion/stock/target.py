"""Which stock architecture can hold a hybrid, and with which config."""

import math
from typing import Any, NamedTuple

from cqsa_conversion import ConversionError
from cqsa_conversion.stock.architectures import ARCHITECTURES, BAMBA, GRANITE, MAMBA2, SILU, Architecture
from hf_cqsa import CQSAHybridConfig
from hf_cqsa.kinds import ATTENTION, RECURRENT

# llama.cpp runs only mixers that are twice as wide as the model.
USUAL_EXPAND = 2
MOST_COPIES = 8


class Target(NamedTuple):
    architecture: Architecture
    fields: dict[str, Any]  # of config.json
    copies: int  # of each of a mixer's heads
    grouped: bool  # whether there are mixers of several groups
    notes: list[str]


def choose_target(config: CQSAHybridConfig, model_type: str | None) -> Target:
    """The named architecture, or else the first that can hold the model."""
    if model_type is not None and model_type not in ARCHITECTURES:
        raise ConversionError(f"The architecture must be one of {list(ARCHITECTURES)}; got {model_type!r}.")
    if obstacles := _obstacles_to_all(config):
        raise ConversionError("No stock architecture can hold this model. " + " ".join(obstacles))
    by_type = _obstacles_by_type(config)
    able = [kind for kind, found in by_type.items() if not found]
    if not able or model_type not in (None, *able):
        reasons = [
            f"{kind} cannot hold {' or '.join(by_type[kind])}." for kind in by_type if model_type in (None, kind)
        ]
        remedy = f"Export as {' or '.join(able)}." if able else "Serve this model with hf-cqsa."
        raise ConversionError(" ".join([*reasons, remedy]))
    architecture = ARCHITECTURES[model_type or able[0]]
    # llama.cpp's converter turns Granite's RoPE off, so a wider mixer would be of no use there.
    loses_rope = architecture is GRANITE and _turns(config)
    copies, expand = _widening(config, 1 if loses_rope else USUAL_EXPAND)
    notes = {
        f"Each mixer's heads are stored {copies} times, to make it {expand} times as wide as the model.": copies > 1,
        "Do not use it in llama.cpp, whose converter turns off this architecture's RoPE.": loses_rope,
        f"llama.cpp cannot load mixers of expand {expand}.": expand != USUAL_EXPAND and not loses_rope,
        f"vLLM dropped Bamba after 0.23; for later releases, export as {GRANITE.model_type}.": (
            architecture is BAMBA and GRANITE.model_type in able
        ),
        "Do not use it in vLLM, whose Bamba has no attention biases.": architecture is BAMBA and config.attention_bias,
    }
    grouped = config.mamba_n_groups > 1 and _has(config, RECURRENT)
    fields = _fields(config, architecture, copies, expand)
    return Target(architecture, fields, copies, grouped, [note for note, applies in notes.items() if applies])


def _has(config: CQSAHybridConfig, layer_type: str) -> bool:
    return layer_type in (config.layer_types or ())


def _turns(config: CQSAHybridConfig) -> bool:
    return _has(config, ATTENTION) and config.position_embedding_type == "rope"


def _obstacles_to_all(config: CQSAHybridConfig) -> list[str]:
    obstacles = {
        f"Its Mamba-2 layers have a local_window of {config.local_window}: convert with --window 0 and train that "
        "model, or serve this one with hf-cqsa.": config.local_window and _has(config, RECURRENT),
        "It normalises queries and keys (use_qk_norm): serve it with hf-cqsa.": (
            config.use_qk_norm and _has(config, ATTENTION)
        ),
        f"Its hidden_act is {config.hidden_act!r}, which a stock mixer would also apply to its convolution: serve it "
        "with hf-cqsa.": config.hidden_act not in SILU and config.intermediate_size > 0,
        f"Its {config.num_experts_per_tok} chosen experts keep their shares of the softmax over all "
        f"{config.num_experts}, and Granite's router rescales those to a sum of 1: serve it with hf-cqsa, or train "
        "with num_experts_per_tok = num_experts.": config.num_experts_per_tok < config.num_experts,
    }
    return [obstacle for obstacle, applies in obstacles.items() if applies]


def _obstacles_by_type(config: CQSAHybridConfig) -> dict[str, list[str]]:
    attends, has_mlps = _has(config, ATTENTION), config.intermediate_size > 0
    # Without an attention layer the stock hybrids load, but their `generate` fails.
    of_both = {"layers without an MLP": not has_mlps, "a model with no attention layer": not attends}
    obstacles = {
        BAMBA.model_type: {
            **of_both,
            "experts": config.num_experts > 1,
            "attention without RoPE": attends and not _turns(config),
        },
        GRANITE.model_type: {
            **of_both,
            "mlp_bias": config.mlp_bias,
            "a partial_rotary_factor": _turns(config) and config.rotary_share < 1,
        },
        MAMBA2.model_type: {"attention": attends, "MLPs": has_mlps},
    }
    return {kind: [name for name, applies in found.items() if applies] for kind, found in obstacles.items()}


def _widening(config: CQSAHybridConfig, wanted_expand: int) -> tuple[int, int]:
    """Copies of each head, and `expand`: a stock mixer's width is a whole multiple of the model's."""
    assert config.mamba_n_heads and config.mamba_d_head
    inner, hidden = config.mamba_n_heads * config.mamba_d_head, config.hidden_size
    width = wanted_expand * hidden if wanted_expand * hidden % inner == 0 else math.lcm(inner, hidden)
    if width > MOST_COPIES * inner and _has(config, RECURRENT):
        raise ConversionError(
            f"A stock mixer's width is a multiple of hidden_size ({hidden}), and it would take {width // inner} copies "
            f"of this one's {inner} channels to reach one. Serve the model with hf-cqsa, or choose other mamba_n_heads."
        )
    return width // inner, width // hidden


def _fields(config: CQSAHybridConfig, architecture: Architecture, copies: int, expand: int) -> dict[str, Any]:
    """`time_step_limit` is left to its default, since JSON has no infinity."""
    ours = config.to_dict()
    ours["mamba_n_heads"] *= copies
    fields = {stock: ours[name] for name, stock in architecture.fields.items()}
    fields |= {"model_type": architecture.model_type, "architectures": [architecture.model_class], "hidden_act": "silu"}
    if architecture is MAMBA2:
        return fields | {"expand": expand, "use_bias": False, "use_conv_bias": True}
    attends = [kind == ATTENTION for kind in ours["layer_types"]]
    fields |= {"mamba_expand": expand, "mamba_proj_bias": False, "mamba_conv_bias": True, "mamba_chunk_size": 256}
    fields |= {"head_dim": config.head_dim, "rope_theta": config.rope_parameters["rope_theta"]}
    if architecture is BAMBA:
        # Each reader looks in another place for the share that turns, and Transformers would assume a half.
        share = {"partial_rotary_factor": float(config.rotary_share)}
        return fields | {
            "attn_layer_indices": [layer for layer, kept in enumerate(attends) if kept],
            "rope_parameters": config.rope_parameters | share,
            "attn_rotary_emb": int(config.head_dim * config.rotary_share),
            **share,
        }
    experts = config.num_experts if config.num_experts > 1 else 0
    return fields | {
        # Serving engines know only these older names, which Transformers still reads.
        "layer_types": ["attention" if kept else "mamba" for kept in attends],
        "num_local_experts": experts,
        "num_experts_per_tok": experts,
        "shared_intermediate_size": config.intermediate_size,
        "attention_multiplier": config.head_dim**-0.5,
        **dict.fromkeys(("embedding_multiplier", "residual_multiplier", "logits_scaling"), 1.0),
    }
