"""Reads a checkpoint, and turns what can be wrong with it into errors that name the remedy."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

from huggingface_hub.errors import StrictDataclassError
from safetensors import SafetensorError
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from cqsa_conversion import ConversionError
from cqsa_conversion.gate import options_past_the_gate
from hf_cqsa import CQSAHybridConfig
from hf_cqsa.checkpoints import check_files
from hf_cqsa.ranges import check_ranges


def load_config(source: str | Path, model_types: Sequence[str], trust_remote_code: bool = False) -> PreTrainedConfig:
    try:
        fields, _ = PreTrainedConfig.get_config_dict(source)
        if options := options_past_the_gate(fields):
            fields, _ = PreTrainedConfig.get_config_dict(source, **options)
    except TypeError:  # Transformers 5.17 takes any JSON for an object
        fields = None
    except OSError as error:
        raise ConversionError(f"{source} is not a readable model folder or Hub model: {error}") from None
    if not fields or not isinstance(fields, dict):
        raise ConversionError(f"{source} has no config.json with fields. Name a folder that save_pretrained wrote.")
    if (kind := fields.get("model_type")) not in model_types:
        raise ConversionError(f"{source} has model_type {kind!r}. Name a checkpoint of {' or '.join(model_types)}.")
    if fields.get("quantization_config"):
        raise ConversionError(f"{source} is quantised. Start from the unquantised checkpoint, and quantise the result.")
    try:
        if kind != CQSAHybridConfig.model_type:  # which checks itself, after its format_version
            check_ranges(fields)
        return AutoConfig.from_pretrained(source, trust_remote_code=trust_remote_code, **options)
    except (ValueError, StrictDataclassError) as error:
        raise ConversionError(f"Correct the config.json of {source}: {error}") from None


def load_tokenizer(source: str | Path, trust_remote_code: bool = False) -> PreTrainedTokenizerBase:
    try:
        tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=trust_remote_code)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise ConversionError(
            f"The tokenizer of {source} cannot be loaded; save it beside the model: {error}"
        ) from None
    # For some model types, Transformers makes up an empty tokenizer where it finds none.
    if len(tokenizer) <= len(tokenizer.all_special_tokens):
        raise ConversionError(f"{source} has no tokenizer. Save it beside the model.")
    return tokenizer


def load_model(
    source: str | Path, trust_remote_code: bool = False, optional: tuple[str, ...] = (), **options: Any
) -> PreTrainedModel:
    """On the CPU, in the stored dtype. Only tensors whose names end as in `optional` may be missing."""
    try:
        check_files(source)
    except OSError as error:
        raise ConversionError(str(error)) from None
    try:
        model, report = AutoModelForCausalLM.from_pretrained(
            source,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            trust_remote_code=trust_remote_code,
            **options,
        )
    except (OSError, SafetensorError, UnpicklingError, RuntimeError, EOFError) as error:
        raise ConversionError(f"The weights of {source} are missing or damaged; fetch them again: {error}") from None
    if getattr(model, "peft_config", None):
        raise ConversionError(f"{source} holds a PEFT adapter. Merge it with merge_and_unload(), save, and use that.")
    problems = {
        "are left over": report["unexpected_keys"],
        "are missing": [name for name in report["missing_keys"] if not name.endswith(optional)],
        "have the wrong shape": report["mismatched_keys"],
    }
    for problem, names in problems.items():
        if names:
            raise ConversionError(
                f"These tensors of {source} {problem}: {sorted(names)}. "
                "Name a causal language model whose weights agree with its config."
            )
    # A checkpoint whose head differs from its embeddings loads untied, whatever its config says.
    model.config.tie_word_embeddings = model.get_output_embeddings().weight is model.get_input_embeddings().weight
    return model


def check_finite(source: str | Path, model: PreTrainedModel) -> None:
    if broken := [name for name, weight in model.state_dict().items() if not weight.isfinite().all()]:
        raise ConversionError(f"These tensors of {source} are not finite: {broken}. Fetch it again.")


def check_token_ids(source: str | Path, config: PreTrainedConfig, ids: Iterable[int | None]) -> None:
    if (highest := max(filter(None, ids), default=0)) >= config.vocab_size:
        raise ConversionError(
            f"The tokenizer of {source} gives the id {highest}, and its model has {config.vocab_size} embeddings. "
            "Save the model's own tokenizer beside it."
        )
