"""Runs any mix of the teacher's layers and their replacements on the built-in calibration text."""

import math
from collections.abc import Collection, Iterator

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from cqsa_conversion import ConversionError
from cqsa_conversion.sample import calibration_row
from cqsa_conversion.source import Teacher
from hf_cqsa import CQSAHybridConfig
from hf_cqsa.hybrid.layer import CQSAHybridLayer
from hf_cqsa.hybrid.tokens import make_piece

# The share of the score that goes to look-ups alone. Prose is most of the row, and hardly shows a loss of recall.
RECALL_SHARE = 0.23
# Logits come this many tokens at a time: on a CPU, allocating them all takes as long as computing them.
LOGIT_TOKENS = 128


class Probe:
    def __init__(self, teacher: Teacher, config: CQSAHybridConfig, replacements: list[CQSAHybridLayer]) -> None:
        self.model, self.replacements = teacher.model, replacements
        row = calibration_row(teacher.tokenizer, config.max_position_embeddings)
        ids, positions, recalls = (x.to(self.model.device) for x in row)
        # Early tokens lie within the window, and tell nothing about it.
        self.scored = slice(ids.shape[1] // 3, None)
        recalls = recalls[0, self.scored]
        self.weights = (1 - RECALL_SHARE) / recalls.numel() + RECALL_SHARE * recalls / recalls.sum().clamp(min=1)
        embeds = self.model.model.embed_tokens(ids)
        self.rotation = self.model.model.rotary_emb(embeds, positions)
        self.piece = make_piece(
            slice(0, ids.shape[1]), embeds, None, None, None, config.local_window, config.local_sinks
        )
        self.layers = range(len(replacements))
        # The input of each layer, then the output of the last.
        self.teacher_states = self.states(self.layers, [embeds])
        self.teacher_probs = [logits.softmax(-1) for logits in self._logits(self.teacher_states[-1])]
        self.entropy = self._cross_entropy(self.teacher_states[-1])
        if not math.isfinite(self.entropy):
            raise ConversionError("The source's predictions are not finite. Check that its weights are intact.")

    def states(self, kept: Collection[int], known: list[Tensor]) -> list[Tensor]:
        """Continue `known`, the inputs of the first layers, with the teacher's attention in the `kept` layers."""
        states = list(known)
        for layer in self.layers[len(known) - 1 :]:
            if layer in kept:
                states.append(self.model.model.layers[layer](states[-1], position_embeddings=self.rotation))
            else:
                states.append(self.replacements[layer](states[-1], rotation=self.rotation, pieces=[self.piece]))
        return states

    def divergence(self, states: list[Tensor]) -> float:
        """The weighted mean KL divergence from the teacher's predictions."""
        return self._cross_entropy(states[-1]) - self.entropy

    def _cross_entropy(self, hidden_states: Tensor) -> float:
        pieces = zip(self._logits(hidden_states), self.teacher_probs, strict=True)
        losses = torch.cat([cross_entropy(logits, probs, reduction="none") for logits, probs in pieces])
        return float(losses @ self.weights)

    def _logits(self, hidden_states: Tensor) -> Iterator[Tensor]:
        for piece in self.model.model.norm(hidden_states[0, self.scored]).split(LOGIT_TOKENS):
            yield self.model.lm_head(piece).float()
