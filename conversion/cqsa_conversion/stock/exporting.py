"""Writes a hybrid as a checkpoint that loads without this package."""

from pathlib import Path
from typing import NamedTuple

from transformers.utils import CONFIG_NAME

from cqsa_conversion.card import Origin
from cqsa_conversion.gate import FIRST_WITH_GROUPED_NORM, shut_out_older_releases
from cqsa_conversion.loading import load_config, load_model, load_tokenizer
from cqsa_conversion.output import new_folder
from cqsa_conversion.saving import write_companions, write_json, write_weights
from cqsa_conversion.stock.architectures import GRANITE
from cqsa_conversion.stock.check import logit_difference
from cqsa_conversion.stock.reshaping import reshaped_tensors
from cqsa_conversion.stock.target import choose_target
from hf_cqsa import CQSAHybridConfig


class ExportReport(NamedTuple):
    model_class: str
    logit_difference: float  # RMS, relative to the logits'
    notes: list[str]  # sentences for the user


def export(model: str | Path, out: str | Path, *, architecture: str | None = None) -> ExportReport:
    """Write the hybrid `model` to the new folder `out`, if the stock class then reproduces its logits.

    Args:
        architecture: "bamba", "granitemoehybrid" or "mamba2"; by default the first of these that can hold the model.
    """
    target = choose_target(load_config(model, [CQSAHybridConfig.model_type]), architecture)
    with new_folder(Path(out)) as folder:
        tokenizer, hybrid = load_tokenizer(model), load_model(model)
        tensors = reshaped_tensors(hybrid, target.copies, target.architecture is GRANITE)
        write_weights(folder, ((target.architecture.stock_name(name), tensor) for name, tensor in tensors))
        write_companions(folder, hybrid, tokenizer)
        Origin.of(str(model)).copy_licence(folder)
        tied = hybrid.config.tie_word_embeddings
        fields = target.fields | {"dtype": str(hybrid.dtype).removeprefix("torch."), "tie_word_embeddings": tied}
        write_json(folder / CONFIG_NAME, fields)
        report = ExportReport(
            target.architecture.model_class, logit_difference(hybrid, load_model(folder)), target.notes
        )
        if target.grouped:
            shut_out_older_releases(folder, fields)
            report.notes.append(
                f"Transformers before {FIRST_WITH_GROUPED_NORM} would normalise its Mamba groups wrongly, "
                "and will refuse to load it."
            )
    return report
