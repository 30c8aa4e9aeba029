"""The Mamba-2 mixer, with the weights of the stock one."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from cqsa_kernels.conv import causal_conv
from cqsa_kernels.dispatch import accumulation_dtype
from cqsa_kernels.gated_norm import gated_norm
from cqsa_kernels.ssd import ssd
from hf_cqsa.hybrid.config import CQSAHybridConfig
from hf_cqsa.hybrid.state import LayerState, Slot
from hf_cqsa.hybrid.tokens import Piece

# Mamba-2's ranges at initialisation.
DT_RANGE, DECAY_RATE_RANGE = (1e-3, 1e-1), (1.0, 16.0)


class CausalConv(nn.Module):
    """Not an nn.Conv1d, so that PEFT refuses it as a target instead of adding an adapter that is never called."""

    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(channels, 1, width))
        self.bias = nn.Parameter(torch.empty(channels))

    def forward(self, x: Tensor, history: Tensor | None, documents: Tensor | None) -> Tensor:
        return causal_conv(x, self.weight[:, 0], self.bias, history, documents)


class GatedRMSNorm(nn.Module):
    def __init__(self, channels: int, groups: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(channels))
        self.groups, self.eps = groups, eps

    def forward(self, y: Tensor, gate: Tensor) -> Tensor:
        return gated_norm(y, gate, self.weight, self.groups, self.eps)


class Mamba2Mixer(nn.Module):
    def __init__(self, config: CQSAHybridConfig) -> None:
        super().__init__()
        assert config.mamba_n_heads and config.mamba_d_head
        self.heads, self.groups, self.conv_width = config.mamba_n_heads, config.mamba_n_groups, config.mamba_d_conv
        inner, grouped = self.heads * config.mamba_d_head, self.groups * config.mamba_d_state
        self.conv_widths = [inner, grouped, grouped]  # x, B, C
        self.projected_widths = [inner, sum(self.conv_widths), self.heads]  # gate, convolved, dt
        self.in_proj = nn.Linear(config.hidden_size, sum(self.projected_widths), bias=False)
        self.conv1d = CausalConv(sum(self.conv_widths), self.conv_width)
        # Half precision is too coarse for a decay that compounds over a million tokens.
        self.dt_bias = nn.Parameter(torch.empty(self.heads, dtype=torch.float32))
        self.A_log = nn.Parameter(torch.empty(self.heads, dtype=torch.float32))
        self.D = nn.Parameter(torch.empty(self.heads, dtype=torch.float32))
        self.norm = GatedRMSNorm(inner, self.groups, config.rms_norm_eps)
        self.out_proj = nn.Linear(inner, config.hidden_size, bias=False)

    def forward(self, hidden_states: Tensor, piece: Piece, state: LayerState | None) -> Tensor:
        history, initial = (None if state is None else state.read(slot) for slot in (Slot.CONV, Slot.SCAN))
        gate, unmixed, dt = self.in_proj(hidden_states).split(self.projected_widths, -1)
        x, B, C = self.conv1d(unmixed, history, piece.documents).split(self.conv_widths, -1)
        dtype = accumulation_dtype(x.dtype)
        dt = softplus(dt + self.dt_bias.to(dtype))
        if piece.real is not None:
            dt = dt * piece.real[..., None]
        y, final = ssd(
            x.unflatten(-1, (self.heads, -1)),
            dt,
            -self.A_log.to(dtype).exp(),
            B.unflatten(-1, (self.groups, -1)),
            C.unflatten(-1, (self.groups, -1)),
            self.D,
            initial,
            piece.documents,
        )
        if state is not None:
            state.write(Slot.CONV, piece.latest(history, unmixed, self.conv_width - 1))
            state.write(Slot.SCAN, final)
        return self.out_proj(self.norm(y.flatten(2), gate))


def inverse_softplus(dt: Tensor) -> Tensor:
    return dt + torch.log(-torch.expm1(-dt))


def random_dt_bias(like: Tensor) -> Tensor:
    return inverse_softplus(torch.empty_like(like, dtype=torch.float32).uniform_(*map(math.log, DT_RANGE)).exp())


def random_a_log(like: Tensor) -> Tensor:
    return torch.empty_like(like, dtype=torch.float32).uniform_(*DECAY_RATE_RANGE).log()
