"""The SSD scan in plain PyTorch, chunk by chunk. Autograd supplies its backward pass."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from cqsa_kernels.dispatch import accumulation_dtype

CHUNK = 64
# Chunks run together until their decay matrices and states reach this many elements.
SLAB_ELEMENTS = 2**22


def scan(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    initial_state: Tensor | None,
    seq_idx: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """See `cqsa_kernels.ssd.ssd`."""
    batch, length, heads, head_dim = x.shape
    dtype = accumulation_dtype(x.dtype)
    state_shape = (batch, heads, head_dim, B.shape[3])
    state = x.new_zeros(state_shape, dtype=dtype) if initial_state is None else initial_state.to(dtype)
    chunk = min(CHUNK, length)
    slab = chunk * max(1, SLAB_ELEMENTS // (batch * heads * chunk * chunk + state.numel()))
    # A document starts with a decay of zero, which forgets everything before it.
    log_decay = dt.to(dtype) * A.to(dtype)
    if seq_idx is not None:
        log_decay = log_decay.masked_fill(pad(seq_idx[:, 1:] != seq_idx[:, :-1], (1, 0))[..., None], -torch.inf)
    outputs = []
    with torch.autocast(x.device.type, enabled=False):
        for pieces in zip(*(tensor.split(slab, 1) for tensor in (x, dt, log_decay, B, C)), strict=True):
            x_slab, dt_slab, log_decay_slab, B_slab, C_slab = (piece.to(dtype) for piece in pieces)
            y, state = _scan_slab(x_slab * dt_slab[..., None], log_decay_slab, B_slab, C_slab, state, chunk)
            outputs.append((y if D is None else torch.addcmul(y, x_slab, D.to(dtype)[:, None])).to(x.dtype))
    return torch.cat(outputs, 1), state


def _scan_slab(x: Tensor, log_decay: Tensor, B: Tensor, C: Tensor, state: Tensor, chunk: int) -> tuple[Tensor, Tensor]:
    """Axes: b batch, c chunk, t and s token in the chunk, g group, h head in the group, p head_dim, n state."""
    length, groups = x.shape[1], B.shape[2]

    def chunked(tensor: Tensor) -> Tensor:
        return pad(tensor, (0, 0) * (tensor.dim() - 2) + (0, -length % chunk)).unflatten(1, (-1, chunk))

    x, B, C = chunked(x).unflatten(3, (groups, -1)), chunked(B), chunked(C)
    log_decay = chunked(log_decay).unflatten(3, (groups, -1)).permute(0, 1, 3, 4, 2)  # b c g h t
    # 1. The decay from s to t. Summing each stretch afresh avoids the cancellation of subtracting two long sums.
    stretches = log_decay[..., None].expand(*log_decay.shape, chunk).tril(-1).cumsum(-2)
    decay, entering = stretches.exp().tril(), log_decay.cumsum(-1).exp()
    # 2. Inside a chunk the scan is masked attention.
    y = torch.einsum("bcghts,bcsghp->bctghp", decay * torch.einsum("bctgn,bcsgn->bcgts", C, B)[:, :, :, None], x)
    # 3. Each chunk's own contribution to the state, and the recurrence from chunk to chunk.
    added = torch.einsum("bcsghp,bcsgn->bcghpn", x * decay[..., -1, :].permute(0, 1, 4, 2, 3)[..., None], B)
    states = [state.unflatten(1, (groups, -1))]
    for contribution, kept in zip(added.unbind(1), entering[..., -1, None, None].unbind(1), strict=True):
        states.append(torch.addcmul(contribution, kept, states[-1]))
    # 4. What the state at a chunk's start adds to its outputs.
    carried = torch.einsum("bcghpn,bctgn->bctghp", torch.stack(states[:-1], 1), C)
    y = torch.addcmul(y, carried, entering.permute(0, 1, 4, 2, 3)[..., None])
    return y.flatten(3, 4).flatten(1, 2)[:, :length], states[-1].flatten(1, 2)
