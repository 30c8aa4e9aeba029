"""The past of a recurrent layer in a split sequence. Every stretch gets it at once, and none waits for another."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from cqsa_kernels.mixer import Parameters, Shape, log_decay, mix
from hf_cqsa.distributed.stretches import Stretches
from hf_cqsa.hybrid.config import CQSAHybridConfig
from hf_cqsa.hybrid.inputs import Inputs, real_tokens_so_far
from hf_cqsa.hybrid.ring import slot_positions
from hf_cqsa.hybrid.state import continued
from hf_cqsa.hybrid.tokens import Piece, make_piece


class Loan(NamedTuple):
    """The earlier tokens that each stretch needs, as [all stretches, batch, tokens, 1]."""

    held: Tensor  # whether this rank has the token
    places: Tensor  # where, among this rank's tokens in the piece's order


class Past:
    """A piece's rows are the stretches of each batch row in turn, so that one call of a kernel serves them all."""

    def __init__(self, config: CQSAHybridConfig, stretches: Stretches, real: Tensor, seen: Tensor) -> None:
        """`real` covers the whole sequence. `seen` [batch, stretches] counts the latest document's tokens so far."""
        self.stretches, self.length = stretches, real.shape[1] // stretches.count
        self.own, self.order, self.places = (
            torch.tensor(each, device=real.device) for each in (stretches.own, stretches.order, stretches.places)
        )
        counts = real.unflatten(1, (stretches.count, -1)).sum(2)
        seen, slots = seen[..., None], torch.arange(config.local_sinks + config.local_window, device=real.device)
        self.conv = self._loan(seen + torch.arange(1 - config.mamba_d_conv, 0, device=real.device), seen, counts)
        if config.local_window:
            self.ring = self._loan(slot_positions(slots, seen, config.local_window, config.local_sinks), seen, counts)

    def mix(self, projected: Tensor, parameters: Parameters, shape: Shape, piece: Piece) -> Tensor:
        """The scan is linear in its initial state, so a first run from zero tells what each stretch adds to it."""
        history = self._borrowed(shape.split(projected)[1], self.conv, piece)
        _, added = mix(projected, parameters, shape, history, None, piece.documents, piece.real)
        decay = log_decay(projected, parameters, shape, piece.real)
        if piece.documents is not None and piece.continues is not None:
            one_document = piece.continues & (piece.documents[:, :1] == piece.documents[:, -1:])
            decay = decay.masked_fill(~one_document, -torch.inf)
        initial = continued(self._entering(added, decay), piece.continues)
        return mix(projected, parameters, shape, history, initial, piece.documents, piece.real)[0]

    def window(self, keys_values: Tensor, piece: Piece) -> Tensor:
        """The window's state before each row."""
        return self._borrowed(keys_values, self.ring, piece)

    def _loan(self, positions: Tensor, seen: Tensor, counts: Tensor) -> Loan:
        """`positions` [batch, stretches, tokens] count from the start of the latest document before each stretch."""
        before = counts.cumsum(1) - counts
        # A stretch has its real tokens first, so their numbers in the row say where they lie.
        numbers = before[..., None] - seen + positions
        held, places = torch.zeros_like(numbers, dtype=torch.bool), torch.zeros_like(numbers)
        for index, stretch in enumerate(self.stretches.own):
            place = numbers - before[:, stretch, None, None]
            here = (place >= 0) & (place < counts[:, stretch, None, None])
            held, places = held | here, torch.where(here, place + index * self.length, places)
        held &= (positions >= 0) & (positions < seen)
        return Loan(*(x.transpose(0, 1)[self.order, ..., None] for x in (held, places)))

    def _borrowed(self, x: Tensor, loan: Loan, piece: Piece) -> Tensor:
        tokens = x.unflatten(0, (-1, self.stretches.per_rank)).flatten(1, 2)
        rows = torch.arange(len(tokens), device=x.device)[:, None]
        lent = torch.where(loan.held, tokens[rows, loan.places[..., 0]], 0.0)
        return continued(self.stretches.deliver(lent).transpose(0, 1).flatten(0, 1), piece.continues)

    def _entering(self, added: Tensor, decay: Tensor) -> Tensor:
        """Axes: s own stretch, t any stretch, b batch, h head, e element of a head's state."""
        summary = torch.cat([added.flatten(2), decay[..., None]], 2).unflatten(0, (-1, self.stretches.per_rank))
        states, decays = self.stretches.collect(summary.transpose(0, 1)).split([added[0, 0].numel(), 1], 3)
        earlier = (torch.arange(self.stretches.count, device=added.device) < self.own[:, None])[..., None, None]
        decays = torch.where(earlier, decays[self.places, ..., 0], 0.0)
        # What stretch t adds decays over the stretches between it and s.
        between = pad(decays[:, 1:], (0, 0, 0, 0, 0, 1)).flip(1).cumsum(1).flip(1)
        weights = (between.exp() * earlier)[:, self.order]
        with torch.autocast(added.device.type, enabled=False):
            return torch.einsum("stbh,tbhe->bshe", weights, states).reshape(added.shape)


def split_piece(config: CQSAHybridConfig, stretches: Stretches, like: Tensor, call: Inputs) -> Piece:
    """This rank's piece of `call`, which describes the whole sequence, as does `like` [batch, tokens, ...]."""
    length, starts = call.length // stretches.count, slice(0, call.length, call.length // stretches.count)
    real = like.new_ones(like.shape[:2], dtype=torch.bool) if call.real is None else call.real
    seen = pad(real_tokens_so_far(like, call), (1, 0))[:, starts]

    def rows(x: Tensor | None) -> Tensor | None:
        """Each own stretch as a row, after the token that precedes it."""
        if x is None:
            return None
        return torch.cat([x[:, :1], x], 1).unfold(1, length + 1, length)[:, stretches.own].flatten(0, 1)

    piece = make_piece(
        slice(1, length + 1),
        like.new_empty(len(like) * stretches.per_rank, 0),
        rows(call.real),
        rows(call.documents),
        seen[:, stretches.own].view(-1, 1),
        config.local_window,
        config.local_sinks,
    )
    return piece._replace(start=0, stop=length, past=Past(config, stretches, real, seen))
