"""The Mamba-2 mixer, with the weights of the stock one."""

import math

import torch
from torch import Tensor, nn

from cqsa_kernels.mixer import Parameters, Shape, mix, step
from hf_cqsa.hybrid.config import CQSAHybridConfig
from hf_cqsa.hybrid.state import Slot, State
from hf_cqsa.hybrid.tokens import Piece
from hf_cqsa.modules import is_bare_linear

# Mamba-2's ranges at initialisation.
DT_RANGE, DECAY_RATE_RANGE = (1e-3, 1e-1), (1.0, 16.0)
# dt leaves most projections a width at which cuBLAS is several times slower. From so many multiply-adds, padding pays.
ALIGNED_COLUMNS, PADDED_PRODUCTS = 8, 2**31


class CausalConv(nn.Module):
    """Holds the convolution's parameters. Calling it returns them, after any offloading hook has fetched them.

    It is no nn.Conv1d, so that PEFT refuses it as a target instead of adding an adapter that is never called.
    """

    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(channels, 1, width))
        self.bias = nn.Parameter(torch.empty(channels))

    def forward(self) -> tuple[Tensor, Tensor]:
        return self.weight, self.bias


class GatedRMSNorm(nn.Module):
    """Holds the norm's weight, and returns it as CausalConv does."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(channels))

    def forward(self) -> Tensor:
        return self.weight


class Mamba2Mixer(nn.Module):
    def __init__(self, config: CQSAHybridConfig) -> None:
        super().__init__()
        assert config.mamba_n_heads and config.mamba_d_head
        self.shape = shape = Shape(
            config.mamba_n_heads, config.mamba_d_head, config.mamba_n_groups, config.mamba_d_state, config.rms_norm_eps
        )
        self.in_proj = nn.Linear(config.hidden_size, shape.projected, bias=False)
        self.conv1d = CausalConv(shape.channels, config.mamba_d_conv)
        # Half precision is too coarse for a decay that compounds over a million tokens.
        self.dt_bias = nn.Parameter(torch.empty(shape.heads, dtype=torch.float32))
        self.A_log = nn.Parameter(torch.empty(shape.heads, dtype=torch.float32))
        self.D = nn.Parameter(torch.empty(shape.heads, dtype=torch.float32))
        self.norm = GatedRMSNorm(shape.inner)
        self.out_proj = nn.Linear(shape.inner, config.hidden_size, bias=False)
        # Its input is normalised, so at the usual scale it would drown the embeddings. Mamba-2 shrinks it likewise.
        vars(self.out_proj)["initial_scale"] = (2 * config.num_hidden_layers) ** -0.5

    def forward(self, hidden_states: Tensor, piece: Piece, state: State | None) -> Tensor:
        projected, (conv_weight, conv_bias) = self._project(hidden_states), self.conv1d()
        parameters = Parameters(conv_weight, conv_bias, self.dt_bias, self.A_log, self.D, self.norm())
        if piece.past is not None:
            return self.out_proj(piece.past.mix(projected, parameters, self.shape, piece))
        history, initial = (None if state is None else state.read(slot) for slot in (Slot.CONV, Slot.SCAN))
        decoding = state is not None and projected.shape[1] == 1 and state.writable_in_place()
        if decoding and history is not None and initial is not None:
            return self.out_proj(step(projected, parameters, self.shape, history, initial, piece.real))
        out, final = mix(projected, parameters, self.shape, history, initial, piece.documents, piece.real)
        if state is not None:
            state.write(Slot.CONV, piece.latest(history, self.shape.split(projected)[1], conv_weight.shape[-1] - 1))
            state.write(Slot.SCAN, final)
        return self.out_proj(out)

    def _project(self, x: Tensor) -> Tensor:
        padding = -self.shape.projected % ALIGNED_COLUMNS
        if not padding or x.shape[1] == 1 or torch.compiler.is_compiling():
            return self.in_proj(x)
        if x.numel() * self.shape.projected < PADDED_PRODUCTS or not is_bare_linear(self.in_proj):
            return self.in_proj(x)
        return nn.functional.linear(x, nn.functional.pad(self.in_proj.weight, (0, 0, 0, padding)))


def inverse_softplus(dt: Tensor) -> Tensor:
    return dt + torch.log(-torch.expm1(-dt))


def random_dt_bias(like: Tensor) -> Tensor:
    return inverse_softplus(torch.empty_like(like, dtype=torch.float32).uniform_(*map(math.log, DT_RANGE)).exp())


def random_a_log(like: Tensor) -> Tensor:
    return torch.empty_like(like, dtype=torch.float32).uniform_(*DECAY_RATE_RANGE).log()
