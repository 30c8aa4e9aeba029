"""Fits the few numbers of a new mixer that the teacher's weights do not give: its gate, decays and output scales."""

import math
from typing import cast

import torch
from torch import Tensor

from cqsa_conversion.probe import Probe
from cqsa_conversion.weights import DT
from hf_cqsa.hybrid.layer import CQSAHybridLayer
from hf_cqsa.hybrid.mixer import Mamba2Mixer
from hf_cqsa.hybrid.tokens import Piece

# The distances, in tokens, over which a head may decay to 1/e.
HORIZONS = (2, 8, 32, 128, 512)
GATE = 2.0
# What is missing depends on the text and its length, so a fit on one short row is only partly believed.
TRUST = 0.25
# No head is silent, which would leave it without gradients: each gives at least this share of what is missing.
# Training does better from a louder start, which would harm a model that is used as it is.
FLOOR, TRAINING_FLOOR = 0.005, 0.2


def calibrate(probe: Probe, index: int, floor: float) -> None:
    """Fit the mixer by least squares to what the window misses of the teacher's attention."""
    student, teacher = (cast(CQSAHybridLayer, model.layers[index]) for model in (probe.student, probe.teacher))
    mixer, normed = student.mamba, teacher.input_layernorm(probe.teacher_states[index])
    assert mixer is not None and teacher.self_attn is not None
    missing = teacher.self_attn(normed, probe.rotation)[0]
    if student.self_attn is not None:
        missing = missing - student.self_attn(normed, probe.rotation, probe.pieces[0], None)
    missing = missing.flatten().double()

    # The gate has no bias. Along the inputs' mean it is nearly constant, and the norm removes the rest.
    mean = normed.float().mean((0, 1))
    mixer.in_proj.weight[: len(mixer.norm.weight)] = GATE * mean / mean.square().sum().clamp(min=1e-12)

    mixer.norm.weight.fill_(1)
    gains = []
    for horizon in HORIZONS:
        mixer.A_log.fill_(_a_log(horizon))
        heads = _head_outputs(mixer, normed, probe.pieces[0])
        gains.append((heads @ missing).clamp(min=0).square() / heads.square().sum(1).clamp(min=1e-30))
    mixer.A_log.copy_(torch.tensor([_a_log(horizon) for horizon in HORIZONS])[torch.stack(gains).argmax(0).cpu()])

    heads = _head_outputs(mixer, normed, probe.pieces[0])
    scales = torch.linalg.pinv(heads @ heads.T, hermitian=True) @ (heads @ missing)
    # A pruned head has no output of its own to measure by.
    sizes = heads.norm(dim=1)
    least = floor * torch.where(sizes.any(), missing.norm() / sizes.maximum(sizes.mean()), 1)
    scales = scales.clamp(min=0) * TRUST + least
    mixer.norm.weight.copy_(scales.repeat_interleave(len(mixer.norm.weight) // mixer.shape.heads))


def _a_log(horizon: int) -> float:
    return -math.log(DT * horizon)


def _head_outputs(mixer: Mamba2Mixer, normed: Tensor, piece: Piece) -> Tensor:
    """What each head adds to the residual stream, as [heads, everything else]."""
    seen = []
    with mixer.out_proj.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
        mixer(normed, piece, None)
    by_head = (x.float().unflatten(-1, (mixer.shape.heads, -1)) for x in (seen[0], mixer.out_proj.weight))
    return torch.einsum("bthp,ohp->hbto", *by_head).flatten(1).double()
