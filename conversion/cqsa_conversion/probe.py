"""Runs any mix of the teacher's layers and their replacements on the built-in calibration text."""

from collections.abc import Collection

from torch import Tensor

from cqsa_conversion import ConversionError
from cqsa_conversion.sample import calibration_row
from cqsa_conversion.source import Teacher
from hf_cqsa import CQSAHybridConfig
from hf_cqsa.compat import CACHE
from hf_cqsa.hybrid.inputs import PACKING_KEYWORDS, prepare
from hf_cqsa.hybrid.layer import CQSAHybridLayer


class Probe:
    def __init__(self, teacher: Teacher, config: CQSAHybridConfig, replacements: list[CQSAHybridLayer]) -> None:
        self.model, self.replacements = teacher.model, replacements
        row = calibration_row(teacher.tokenizer, config.max_position_embeddings)
        ids, positions = (x.to(self.model.device) for x in row)
        embeds = self.model.model.embed_tokens(ids)
        self.rotation = self.model.model.rotary_emb(embeds, positions)
        self.piece = prepare(config, embeds, None, positions, None, False, dict.fromkeys(PACKING_KEYWORDS)).pieces[0]
        self.layers = range(len(replacements))
        # The input of each layer, then the output of the last.
        self.teacher_states = self.states(self.layers, [embeds])
        self.teacher_log_probs = self._log_probs(self.teacher_states[-1])
        if not self.teacher_log_probs.isfinite().all():
            raise ConversionError("The source's predictions are not finite. Check that its weights are intact.")

    def states(self, kept: Collection[int], known: list[Tensor]) -> list[Tensor]:
        """Continue `known`, the inputs of the first layers, with the teacher's attention in the `kept` layers."""
        states = list(known)
        for layer in self.layers[len(known) - 1 :]:
            if layer in kept:
                states.append(self.model.model.layers[layer](states[-1], position_embeddings=self.rotation))
            else:
                arguments = {"position_embeddings": self.rotation, "pieces": [self.piece], CACHE: None}
                states.append(self.replacements[layer](states[-1], **arguments))
        return states

    def divergence(self, states: list[Tensor]) -> float:
        """The mean KL divergence from the teacher's predictions."""
        teacher = self.teacher_log_probs
        return float((teacher.exp() * (teacher - self._log_probs(states[-1]))).sum(-1).mean())

    def _log_probs(self, hidden_states: Tensor) -> Tensor:
        # Early tokens lie within the window, and tell nothing about it.
        late = hidden_states[:, hidden_states.shape[1] // 3 :]
        return self.model.lm_head(self.model.model.norm(late)).float().log_softmax(-1)
