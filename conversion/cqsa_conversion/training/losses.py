"""What the two training stages minimise."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from cqsa_conversion.layerwise import layer_inputs, logit_rows
from cqsa_conversion.text.rows import Rows
from cqsa_kernels.divergence import divergence
from hf_cqsa import CQSAHybridForCausalLM, CQSAHybridModel

# Added to the teacher's logit of a planted fact's true answer. A student that copied its mistakes would recall less.
CERTAINTY = 8.0


class Objective(nn.Module):
    """Its one child is the student's backbone, so that accelerate wraps nothing else."""

    label: ClassVar[str]
    teacher: CQSAHybridForCausalLM
    _no_split_modules: ClassVar = CQSAHybridModel._no_split_modules

    def __init__(self, student: CQSAHybridForCausalLM, teacher: CQSAHybridForCausalLM) -> None:
        super().__init__()
        self.model = student.model
        vars(self)["teacher"] = teacher

    def forward(self, rows: Rows) -> Tensor:
        dtype = self.teacher.dtype
        # Each weight is used once. Cached, an 8B model's casts would take 6 GiB that checkpointing could not free.
        with torch.autocast(rows.ids.device.type, dtype, enabled=dtype != torch.float32, cache_enabled=False):
            return self.loss(rows)

    def loss(self, rows: Rows) -> Tensor:
        raise NotImplementedError


class Alignment(Objective):
    """Each new layer gets the teacher's input, and should give the teacher's output."""

    label = "Aligning layers"

    def loss(self, rows: Rows) -> Tensor:
        hidden_states, rotation, pieces = layer_inputs(self.teacher.model, self.model.config, rows)
        errors = []
        for layer, original in zip(self.model.layers, self.teacher.model.layers, strict=True):
            target = original(hidden_states, rotation=rotation, pieces=pieces)
            if layer.mamba is not None:
                error = layer(hidden_states, rotation=rotation, pieces=pieces) - target
                # Relative, as later norms see it. A few tokens are a thousand times larger than the rest.
                errors.append(_length(error) / _length(target).clamp(min=1e-12))
            hidden_states = target
        return (torch.stack(errors).square() * rows.weights).sum()


def _length(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(x, dim=-1, dtype=torch.float32)


class Distillation(Objective):
    """The whole student should predict as the teacher does."""

    label = "Distilling"

    def loss(self, rows: Rows) -> Tensor:
        embeds, rotation, pieces = layer_inputs(self.teacher.model, self.model.config, rows)

        # A call of the model itself might be streamed, depending on what memory is free at that moment.
        def last_states(model: CQSAHybridModel) -> Tensor:
            hidden_states = embeds
            for layer in model.layers:
                hidden_states = layer(hidden_states, rotation=rotation, pieces=pieces)
            return model.norm(hidden_states).flatten(0, 1)

        target, actual = last_states(self.teacher.model), last_states(self.model)
        assert rows.certain is not None
        by_token = (rows.weights, rows.ids.roll(-1, 1), CERTAINTY * rows.certain)
        return HeadDivergence.apply(actual, target, self.teacher.lm_head.weight, *(x.flatten() for x in by_token))


class HeadDivergence(torch.autograd.Function):
    """The weighted KL divergence through a frozen head. Each chunk of logits gives its gradient, and is dropped."""

    @staticmethod
    def forward(
        ctx: Any, hidden_states: Tensor, target: Tensor, head: Tensor, weights: Tensor, favoured: Tensor, by: Tensor
    ) -> Tensor:
        """In each row, the target's logit of the token `favoured` is raised `by` so much."""
        losses, gradients, size = [], [], logit_rows(head)
        for actual, wanted, tokens, rises in zip(
            *(x.split(size) for x in (hidden_states, target, favoured, by)), strict=True
        ):
            logits, target_logits = actual @ head.T, wanted @ head.T
            target_logits[torch.arange(len(tokens), device=tokens.device), tokens] += rises
            losses.append(divergence(logits, target_logits, leave_gradient=True))
            gradients.append(logits @ head)
        ctx.save_for_backward(torch.cat(gradients), weights)
        return (torch.cat(losses) * weights).sum()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dloss: Tensor) -> tuple[Tensor | None, ...]:
        gradients, weights = ctx.saved_tensors
        return gradients * (weights * dloss)[:, None], None, None, None, None, None
