"""How a call's tokens lie in their rows: which are real, and where documents start. Worked out once for all layers."""

from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from hf_cqsa.attention.mask import document_bounds
from hf_cqsa.hybrid.ring import Ring, make_ring

if TYPE_CHECKING:
    from hf_cqsa.distributed.recurrence import Past


class Piece(NamedTuple):
    """A stretch of a call, as recurrent layers see it: each row's real tokens first, and its padding after them.

    With the padding out of the way, neither the convolution nor the window counts it as a token.
    """

    start: int
    stop: int
    order: Tensor | None  # [batch, length]: the token at each place; None without padding
    real: Tensor | None  # [batch, length], in that order
    documents: Tensor | None  # [batch, length], in that order; never decreases
    running_total: Tensor | None  # [batch, length]: real tokens so far, in the call's order; None if counted elsewhere
    ring: Ring | None  # None without a local window
    # Both are None without packing.
    continues: Tensor | None  # [batch, 1]: whether the first token belongs to the document of the state
    last_document: Tensor | None  # [batch, 1]: the real tokens so far of the document that the piece ends in
    past: "Past | None" = None  # in a sequence that is split between ranks; each stretch is then a row of its own

    def gather(self, x: Tensor) -> Tensor:
        """The piece's part of x [batch or 1, tokens, width], real tokens first."""
        if self.past is not None:
            x = x.reshape(-1, self.stop, x.shape[2])
        elif self.stop - self.start < x.shape[1]:
            x = x[:, self.start : self.stop]
        return x if self.order is None else x.take_along_dim(self.order[..., None], 1)

    def scatter(self, x: Tensor) -> Tensor:
        x = x if self.order is None else x.scatter(1, self.order[..., None].expand_as(x), x)
        return x if self.past is None else x.reshape(-1, self.past.stretches.per_rank * self.stop, x.shape[2])

    def latest(self, history: Tensor | None, x: Tensor, count: int) -> Tensor:
        """The last `count` real tokens of `history` [batch, count, width] followed by x, zeros where there are none."""
        if self.real is not None or x.shape[1] < count:
            x = pad(x, (0, 0, count, 0)) if history is None else torch.cat([history.to(x.dtype), x], 1)
        if self.real is None:
            latest = x[:, x.shape[1] - count :].clone()  # a view would keep all of x alive
        else:
            places = self.real.sum(1, keepdim=True) + torch.arange(count, device=x.device)
            latest = x.take_along_dim(places[..., None], 1)
        if self.last_document is None:
            return latest
        return latest.masked_fill((torch.arange(count, 0, -1, device=x.device) > self.last_document)[..., None], 0)


def find_documents(
    shape: torch.Size, real: Tensor | None, position_ids: Tensor | None, seq_idx: Tensor | None, ends: Tensor | None
) -> Tensor | None:
    """Number the documents of [batch, length] tokens, by whichever of the three ways of marking them is in use."""
    starts = []
    if position_ids is not None:
        previous, comparable = _previous_real(position_ids.expand(shape), real)
        starts.append(comparable & (position_ids <= previous))
    if seq_idx is not None:
        previous, comparable = _previous_real(seq_idx.expand(shape), real)
        starts.append(comparable & (seq_idx != previous))
    if ends is not None:
        tokens = torch.arange(shape.numel(), device=ends.device)
        sequences = torch.searchsorted(ends.flatten(), tokens, right=True).view(shape)
        previous, comparable = _previous_real(sequences, real)
        starts.append(comparable & (sequences != previous))
    return torch.stack(starts).any(0).cumsum(1) if starts else None


def _previous_real(values: Tensor, real: Tensor | None) -> tuple[Tensor, Tensor]:
    """The value at the real token before each token, and whether the token is real and has one."""
    places = torch.arange(values.shape[1], device=values.device).expand_as(values)
    latest = places if real is None else places.masked_fill(~real, -1).cummax(1).values
    before = pad(latest[:, :-1], (1, 0), value=-1)
    return values.gather(1, before.clamp(min=0)), before >= 0 if real is None else (before >= 0) & real


def make_piece(
    tokens: slice,
    like: Tensor,
    real: Tensor | None,
    documents: Tensor | None,
    seen: Tensor | None,
    window: int,
    sinks: int,
) -> Piece:
    """`like` is [batch, call length, ...]; `real` and `documents` cover the whole call.

    `seen` [batch, 1] counts the real tokens of the document that the state belongs to.
    """
    previous = None if documents is None else documents[:, max(tokens.start - 1, 0), None]
    batch, length = like.shape[0], tokens.stop - tokens.start
    real, documents = (None if x is None else x[:, tokens] for x in (real, documents))
    places = torch.arange(length, device=like.device).expand(batch, length)
    running_total, order = places + 1, None
    if real is not None:
        running_total = real.cumsum(1)
    if real is not None and length > 1:
        real, order = real.sort(dim=1, descending=True, stable=True)
        documents = None if documents is None else documents.gather(1, order).cummax(1).values
    # Adding `shift` to a token's place gives its position in its document.
    shift, continues, last_document = places.new_zeros(batch, 1) if seen is None else seen, None, None
    if documents is not None and previous is not None:
        continues, first = documents[:, :1].eq(previous), document_bounds(documents)[0]
        shift = torch.where(first == 0, shift * continues, -first)
        last_document = running_total[:, -1:] + shift[:, -1:]
    ring = make_ring(places, shift, running_total[:, -1:], seen is not None, window, sinks) if window else None
    running_total = running_total if seen is None else running_total + seen
    return Piece(tokens.start, tokens.stop, order, real, documents, running_total, ring, continues, last_document)
