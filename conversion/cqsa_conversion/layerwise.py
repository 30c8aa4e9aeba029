"""For running a model a layer, and its head a chunk, at a time."""

import torch
from torch import Tensor

from cqsa_conversion.text.rows import Rows
from hf_cqsa import CQSAHybridConfig, CQSAHybridModel
from hf_cqsa.hybrid.tokens import Piece, make_piece

# Logits come this many at a time. On a CPU, allocating more takes as long as computing them.
LOGITS_AT_ONCE, CPU_LOGITS_AT_ONCE = 2**28, 2**23 - 2**20


def logit_rows(head: Tensor) -> int:
    return max((LOGITS_AT_ONCE if head.is_cuda else CPU_LOGITS_AT_ONCE) // len(head) // 64 * 64, 16)


def layer_inputs(
    teacher: CQSAHybridModel, student: CQSAHybridConfig, rows: Rows
) -> tuple[Tensor, tuple[Tensor, Tensor], list[Piece]]:
    """The embeddings, and the rotation and pieces that the layers of both models take."""
    embeds, length = teacher.embed_tokens(rows.ids), rows.ids.shape[1]
    positions = torch.arange(length, device=embeds.device)[None] if rows.positions is None else rows.positions
    piece = make_piece(slice(0, length), embeds, None, None, None, student.local_window, student.local_sinks)
    return embeds, teacher.rotary_emb(embeds, positions), [piece]
