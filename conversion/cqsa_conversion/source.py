"""Loads the teacher, and refuses what the weight table cannot express."""

from typing import NamedTuple

import torch
from safetensors import SafetensorError
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, PreTrainedModel, PreTrainedTokenizerBase

from cqsa_conversion import ConversionError

# Layers differ by less than half precision's noise, so they are compared in fp32 where that is affordable.
FP32_PARAMETERS = 2e9


class Teacher(NamedTuple):
    model: PreTrainedModel
    tokenizer: PreTrainedTokenizerBase
    stored_dtype: torch.dtype


def read_config(source: str) -> LlamaConfig:
    try:
        fields, _ = LlamaConfig.get_config_dict(source)
    except OSError as error:
        raise ConversionError(f"{source} is not a readable model folder or Hub model: {error}") from None
    if not fields:
        raise ConversionError(f"{source} has no config.json. Name a folder that save_pretrained wrote, or a Hub model.")
    if fields.get("model_type") != "llama":
        raise ConversionError(f"{source} has model_type {fields.get('model_type')!r}; only 'llama' can be converted.")
    if fields.get("quantization_config"):
        raise ConversionError(f"{source} is quantised. Convert the unquantised checkpoint, then quantise the result.")
    return LlamaConfig.from_dict(fields)


def load_teacher(source: str, device: torch.device) -> Teacher:
    try:
        tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise ConversionError(
            f"The tokenizer of {source} cannot be loaded; save it beside the model: {error}"
        ) from None
    try:
        model, report = AutoModelForCausalLM.from_pretrained(
            source,
            attn_implementation="sdpa",
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            trust_remote_code=False,
        )
    except (OSError, SafetensorError) as error:
        raise ConversionError(f"The weights of {source} are missing or damaged; fetch them again: {error}") from None
    if getattr(model, "peft_config", None):
        raise ConversionError(
            f"{source} holds a PEFT adapter. Merge it with merge_and_unload(), save, and convert that."
        )
    for problem in ("missing_keys", "unexpected_keys", "mismatched_keys"):
        if report[problem]:
            raise ConversionError(
                f"{source} is not a plain LlamaForCausalLM. It has {problem}: {sorted(report[problem])}."
            )
    stored_dtype = model.dtype
    model.to(device).requires_grad_(False)
    return Teacher(model.float() if model.num_parameters() < FP32_PARAMETERS else model, tokenizer, stored_dtype)
