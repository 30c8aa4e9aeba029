"""Reads a Bamba or Mamba-2 checkpoint as a hybrid with the same weights."""

import math
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub.errors import StrictDataclassError
from transformers import PreTrainedConfig

from cqsa_conversion import ConversionError
from cqsa_conversion.card import Origin
from cqsa_conversion.loading import load_config, load_model, load_tokenizer
from cqsa_conversion.output import new_folder
from cqsa_conversion.saving import write_companions, write_weights
from cqsa_conversion.stock.architectures import ARCHITECTURES, BAMBA, MAMBA2, SILU
from cqsa_conversion.stock.check import logit_difference
from cqsa_conversion.stock.reshaping import reshaped_tensors
from hf_cqsa import CQSAHybridConfig
from hf_cqsa.kinds import ATTENTION

IMPORTABLE_TYPES = (BAMBA.model_type, MAMBA2.model_type)
# Mamba-2 has no longest input, and tools cut their inputs to this field.
MAMBA2_POSITIONS = 2**20


class ImportReport(NamedTuple):
    attention_layers: list[int]
    layers: int
    logit_difference: float  # RMS, relative to the logits'


def import_stock(source: str | Path, out: str | Path, *, trust_remote_code: bool = False) -> ImportReport:
    """Write `source` as a hybrid to the new folder `out`, if that hybrid reproduces its logits."""
    stock = load_config(source, IMPORTABLE_TYPES, trust_remote_code)
    config = _hybrid_config(stock)
    # A convolution without a bias gets the zeros that a new one starts with.
    has_conv_bias = stock.use_conv_bias if stock.model_type == MAMBA2.model_type else stock.mamba_conv_bias
    with new_folder(Path(out)) as folder:
        tokenizer = load_tokenizer(source, trust_remote_code)
        # Not through the stock class, which would round the mixers' fp32 vectors to the model's dtype.
        hybrid = load_model(
            source,
            optional=() if has_conv_bias else ("conv1d.bias",),
            config=config,
            key_mapping=ARCHITECTURES[stock.model_type].key_mapping(),
        )
        write_weights(folder, reshaped_tensors(hybrid))
        write_companions(folder, hybrid, tokenizer)
        hybrid.config.architectures = [type(hybrid).__name__]
        hybrid.config.save_pretrained(folder)
        Origin.of(str(source)).write_card(folder, "It has the base model's weights, unchanged.")
        del hybrid
        difference = logit_difference(
            load_model(folder), load_model(source, trust_remote_code, config=stock, attn_implementation="eager")
        )
    attention_layers = [layer for layer, kind in enumerate(stock.layer_types) if kind == ATTENTION]
    return ImportReport(attention_layers, stock.num_hidden_layers, difference)


def _hybrid_config(stock: PreTrainedConfig) -> CQSAHybridConfig:
    architecture = ARCHITECTURES[stock.model_type]
    _refuse_what_the_mixer_lacks(stock, "use_bias" if architecture is MAMBA2 else "mamba_proj_bias")
    fields: dict[str, Any] = {ours: getattr(stock, name) for ours, name in architecture.fields.items()}
    fields |= {"layer_types": stock.layer_types, "head_dim": getattr(stock, "head_dim", None), "dtype": stock.dtype}
    if architecture is MAMBA2:
        fields |= {
            "intermediate_size": 0,
            "num_attention_heads": 1,
            "head_dim": 2,
            # Unlike Llama's embeddings, Mamba-2's do not mind a padding id beyond them.
            "pad_token_id": stock.pad_token_id if (stock.pad_token_id or 0) < stock.vocab_size else None,
            "position_embedding_type": "nope",
            "max_position_embeddings": MAMBA2_POSITIONS,
        }
    try:
        return CQSAHybridConfig(**fields)
    except StrictDataclassError as error:
        raise ConversionError(f"The hybrid cannot express this config; keep the stock class: {error}") from None


def _refuse_what_the_mixer_lacks(stock: PreTrainedConfig, bias_field: str) -> None:
    lowest, highest = stock.time_step_limit or (0.0, math.inf)
    lacking = {
        bias_field: ("biases in its projections", getattr(stock, bias_field)),
        "time_step_limit": ("limit on its step size", lowest > 0 or highest < math.inf),
        "hidden_act": ("activation but SiLU", stock.hidden_act not in SILU),
    }
    for field, (feature, applies) in lacking.items():
        if applies:
            raise ConversionError(
                f"The source has {field}={getattr(stock, field)!r}, and the hybrid's mixer has no {feature}. "
                "Keep using the stock class."
            )
