"""Runs any mix of the teacher's layers and their replacements on one batch."""

import math
from collections.abc import Collection, Iterator

from torch import Tensor, cat

from cqsa_conversion import ConversionError
from cqsa_conversion.layerwise import layer_inputs, logit_rows
from cqsa_conversion.text.rows import Rows
from cqsa_kernels.divergence import divergence
from hf_cqsa import CQSAHybridForCausalLM


def probe_bytes(teacher: CQSAHybridForCausalLM, tokens: int) -> int:
    """The teacher's logits, and three sets of every layer's input."""
    config = teacher.config
    return tokens * (config.vocab_size + 3 * config.num_hidden_layers * config.hidden_size) * teacher.dtype.itemsize


class Probe:
    def __init__(self, teacher: CQSAHybridForCausalLM, student: CQSAHybridForCausalLM, rows: Rows) -> None:
        self.teacher, self.student, self.head = teacher.model, student.model, teacher.lm_head
        rows = rows.to(teacher.device)
        self.scored, self.weights = rows.weights > 0, rows.weights[rows.weights > 0]
        embeds, self.rotation, self.pieces = layer_inputs(self.teacher, student.config, rows)
        self.layers = range(len(self.teacher.layers))
        # The input of each layer, then the output of the last.
        self.teacher_states = self.states(self.layers, [embeds])
        self.teacher_logits = list(self._logits(self.teacher_states[-1]))
        if not math.isfinite(self.divergence(self.teacher_states)):
            raise ConversionError("The source's predictions are not finite. Check that its weights are intact.")

    def states(self, kept: Collection[int], known: list[Tensor]) -> list[Tensor]:
        """Continue `known`, the inputs of the first layers, with the teacher's attention in the `kept` layers."""
        states = list(known)
        for layer in self.layers[len(known) - 1 :]:
            model = self.teacher if layer in kept else self.student
            states.append(model.layers[layer](states[-1], rotation=self.rotation, pieces=self.pieces))
        return states

    def divergence(self, states: list[Tensor]) -> float:
        """The weighted mean KL divergence from the teacher's predictions."""
        pieces = zip(self._logits(states[-1]), self.teacher_logits, strict=True)
        return float(cat([divergence(*piece) for piece in pieces]) @ self.weights)

    def _logits(self, hidden_states: Tensor) -> Iterator[Tensor]:
        return map(self.head, self.teacher.norm(hidden_states[self.scored]).split(logit_rows(self.head.weight)))
