"""The conversion, from a source to a saved hybrid."""

from collections.abc import Sequence
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from tqdm.auto import tqdm
from transformers.utils import GENERATION_CONFIG_NAME

from cqsa_conversion import ConversionError
from cqsa_conversion.calibration import calibrate
from cqsa_conversion.choice import choose_layers
from cqsa_conversion.output import new_folder
from cqsa_conversion.probe import Probe
from cqsa_conversion.source import Teacher, load_teacher, read_config
from cqsa_conversion.weights import hybrid_config, map_weights
from hf_cqsa import CQSAHybridConfig, CQSAHybridForCausalLM


class Report(NamedTuple):
    attention_layers: list[int]
    layers: int
    divergence: float  # KL from the teacher on the calibration text, in nats a token


@torch.no_grad()
def convert(
    source: str | Path,
    out: str | Path,
    *,
    attention_ratio: Fraction | float = Fraction(1, 4),
    attention_layers: Sequence[int] | None = None,
    window: int = 64,
    device: torch.device | str | None = None,
) -> Report:
    """Write the hybrid of the Llama checkpoint `source` to the new folder `out`, without training.

    Args:
        attention_ratio: The share of layers that keep attention, rounded down, and at least one unless it is zero.
        attention_layers: Keep exactly these instead, counted from zero.
        window: The local window of the other layers; 0 for pure Mamba-2 layers.
        device: Where to measure; by default a GPU if there is one.
    """
    if window < 0 or not 0 <= attention_ratio <= 1:
        raise ConversionError(
            f"The window must be 0 or more and the attention ratio between 0 and 1; got {window} and {attention_ratio}."
        )
    device = _device(device)
    layers = read_config(str(source)).num_hidden_layers
    if stray := [layer for layer in attention_layers or () if not 0 <= layer < layers]:
        raise ConversionError(f"{source} has layers 0 to {layers - 1}, so {stray} cannot keep attention.")
    with new_folder(Path(out)) as folder:
        teacher = load_teacher(str(source), device)
        probe = _probe(teacher, window)
        for layer in tqdm(sorted(set(probe.layers) - set(attention_layers or ())), "Fitting mixers", unit="layer"):
            calibrate(probe, layer)
        if attention_layers is None:
            attention_layers = choose_layers(probe, max(int(layers * attention_ratio), attention_ratio > 0))
        kept = sorted(set(attention_layers))
        divergence = probe.divergence(probe.states(kept, probe.teacher_states[:1]))
        _assemble(teacher, probe, hybrid_config(teacher.model.config, kept, window)).save_pretrained(folder)
        # As it is: `save_pretrained` can refuse settings that the source loads and runs with.
        teacher.model.generation_config.to_json_file(folder / GENERATION_CONFIG_NAME)
        teacher.tokenizer.save_pretrained(folder)
    return Report(kept, layers, divergence)


def _device(name: torch.device | str | None) -> torch.device:
    try:
        return torch.empty(0, device=name or ("cuda" if torch.cuda.is_available() else "cpu")).device
    except (RuntimeError, AssertionError) as error:
        raise ConversionError(f"The device {name} cannot be used; name another, such as cpu: {error}") from None


def _mapped(teacher: Teacher, config: CQSAHybridConfig) -> tuple[CQSAHybridForCausalLM, dict[str, Tensor]]:
    with torch.device("meta"):
        empty = CQSAHybridForCausalLM(config)
    return empty, map_weights(teacher.model.state_dict(), empty.state_dict(), config)


def _probe(teacher: Teacher, window: int) -> Probe:
    """With a replacement for every layer, which shares all but its mixer with the teacher."""
    config = hybrid_config(teacher.model.config, [], window)
    student, weights = _mapped(teacher, config)
    for name, weight in weights.items():
        weights[name] = weight.to(teacher.model.device, teacher.model.dtype if weight.dim() == 2 else None)
    student.load_state_dict(weights, assign=True)
    return Probe(teacher, config, list(student.eval().model.layers))


def _assemble(teacher: Teacher, probe: Probe, config: CQSAHybridConfig) -> CQSAHybridForCausalLM:
    _, weights = _mapped(teacher, config)
    fitted = torch.nn.ModuleList(probe.replacements).state_dict(prefix="model.layers.")
    weights |= {name: fitted[name] for name in weights if ".mamba." in name}
    model = CQSAHybridForCausalLM.from_pretrained(None, config=config, state_dict=weights, dtype=teacher.stored_dtype)
    if broken := [name for name, weight in model.state_dict().items() if not weight.isfinite().all()]:
        raise ConversionError(f"These tensors are not finite in {teacher.stored_dtype}: {broken}. Check the source.")
    return model
