"""What each stage trains, and how fast.

Rates are relative to the size of a tensor's elements. SmolLM2's weights are ten times Llama's, so no absolute rate
would suit both.
"""

import math
from collections import defaultdict
from typing import Any, NamedTuple

from torch import Tensor, nn

from hf_cqsa import CQSAHybridConfig
from hf_cqsa.kinds import RECURRENT

WARM_UP = 0.05
# Calibration leaves a mixer's output scales far below their final size.
OUTPUT_SCALE_ROOM = 8
# Their useful range is the same in every model.
UNITLESS = ("conv1d.weight", "conv1d.bias", "dt_bias", "A_log", ".D")


class Rates(NamedTuple):
    """0 freezes. Full attention is frozen with the rest; embeddings and the head always are."""

    mixer: float
    attention: float
    rest: float

    def of(self, name: str, config: CQSAHybridConfig) -> float:
        if not name.startswith("model.layers."):
            return 0.0
        _, _, layer, part, *_ = name.split(".")
        replaced = config.layer_types is not None and config.layer_types[int(layer)] == RECURRENT
        if part == "self_attn" and (replaced or self.rest):
            return self.attention
        return self.mixer if part == "mamba" else self.rest


ALIGNMENT = Rates(mixer=2e-2, attention=4e-3, rest=0.0)
DISTILLATION = Rates(mixer=8e-3, attention=2e-3, rest=5e-4)
# Beyond this, the rest stays frozen and shared with the teacher, as its optimizer would not fit.
LARGEST_FULLY_TRAINED = 6e8


def parameter_groups(model: nn.Module, rates: Rates, config: CQSAHybridConfig) -> list[dict[str, Any]]:
    """Rates are rounded to half octaves, so that the fused optimizer has few groups."""
    groups = defaultdict(list)
    for name, weight in model.named_parameters():
        if weight.requires_grad:
            rate = rates.of(name, config) * _size(name, weight)
            groups[round(2 * math.log2(rate))].append(weight)
    return [{"params": weights, "lr": 2 ** (half_octaves / 2)} for half_octaves, weights in sorted(groups.items())]


def _size(name: str, weight: Tensor) -> float:
    if name.endswith(UNITLESS):
        return 1.0
    size = max(float(weight.detach().square().mean().sqrt()), 1e-4)
    return size * OUTPUT_SCALE_ROOM if name.endswith("mamba.norm.weight") else size


def share_of_peak(step: int, steps: int) -> float:
    return min((step + 1) / (WARM_UP * steps + 1), (steps - step) / ((1 - WARM_UP) * steps), 1.0)
