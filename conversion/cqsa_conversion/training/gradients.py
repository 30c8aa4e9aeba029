"""One batch's backward pass: in parts that fit the device, or as a CUDA graph."""

import contextlib
import math
from collections.abc import Callable
from functools import partial
from operator import itemgetter

import torch
from accelerate import Accelerator, DistributedType
from torch import Tensor, nn

from cqsa_conversion.devices import working_bytes
from cqsa_conversion.text.curriculum import Curriculum, Sizes
from cqsa_conversion.text.rows import Rows
from cqsa_conversion.training.losses import Objective
from hf_cqsa.compat import enable_checkpointing
from hf_cqsa.hybrid.replay.recording import Recording
from hf_cqsa.hybrid.replay.session import can_replay_on
from hf_cqsa.kinds import DYNAMIC_ROPE
from hf_cqsa.streaming.footprint import Footprint

# An fp32 weight, its gradient and two moments, and autocast's copy.
TRAINED_BYTES = 18
# It leaves the whole batch's gradient with the weights, and gives the loss.
Backward = Callable[[Rows], Tensor]


def fitting_tokens(objective: Objective) -> int:
    """How many tokens' activations fit beside the weights and the optimizer."""
    student, teacher = objective.model, objective.teacher
    trained = sum(weight.numel() for weight in student.parameters() if weight.requires_grad)
    room = working_bytes(teacher.device, teacher.get_memory_footprint() + TRAINED_BYTES * trained)
    footprint = Footprint.of(student.config, teacher.dtype.itemsize, teacher.dtype.itemsize)
    return room // (footprint.layers * (footprint.saved + footprint.hidden))


def backward_for(
    model: nn.Module, objective: Objective, fitting: int, curriculum: Curriculum, accelerator: Accelerator
) -> Backward:
    """`model` is the objective as accelerate has prepared it."""
    sizes, teacher = curriculum.sizes, objective.teacher
    if fitting < sizes.long_row:
        enable_checkpointing(objective.model.train())
    if _can_replay(objective, fitting, sizes, accelerator):
        lengths = dict.fromkeys((sizes.long_row, sizes.short_row))
        return Replayed(model, [curriculum.rows(0, sizes.step // n, n).to(teacher.device) for n in lengths])
    return partial(_in_parts, model, max(fitting, sizes.long_row), teacher.device, accelerator)


def _can_replay(objective: Objective, fitting: int, sizes: Sizes, accelerator: Accelerator) -> bool:
    backbone = objective.teacher.model
    return (
        accelerator.distributed_type is DistributedType.NO
        and fitting >= sizes.step
        and backbone.rotary_emb.rope_type not in DYNAMIC_ROPE
        and can_replay_on(backbone.embed_tokens.weight, backbone.config.head_dim)
    )


class Replayed:
    """A small model's step takes Python longer than the GPU. `samples` has a batch of each shape that will come."""

    def __init__(self, model: nn.Module, samples: list[Rows]) -> None:
        self.weights = [weight for weight in model.parameters() if weight.requires_grad]

        def run(rows: Rows) -> tuple[Tensor, ...]:
            loss = model(rows)
            return loss.detach(), *torch.autograd.grad(loss, self.weights)

        # Kernels are compiled first: once the graphs hold their memory, another pass might not fit.
        for rows in samples:
            run(rows)
        self.graphs, pool = {}, None
        for rows in samples:
            # They share scratch memory: one's gradients are used up before another runs.
            recording = Recording(rows.ids.device, pool)
            self.graphs[rows.ids.shape], pool = (recording, rows, recording.capture(partial(run, rows))), recording.pool

    def __call__(self, rows: Rows) -> Tensor:
        recording, inputs, (loss, *gradients) = self.graphs[rows.ids.shape]
        for place, value in zip(inputs, rows, strict=True):
            if place is not None and value is not None:
                place.copy_(value)
        recording.replay()
        for weight, gradient in zip(self.weights, gradients, strict=True):
            weight.grad = gradient.contiguous()  # the fused optimizer wants the weight's layout
        return loss


def _in_parts(model: nn.Module, part_tokens: int, device: torch.device, accelerator: Accelerator, rows: Rows) -> Tensor:
    """Every process runs equally many parts."""
    (count, length), processes = rows.ids.shape, accelerator.num_processes
    share = math.ceil(count / processes)
    # A process whose share reaches past the batch repeats rows, without weight.
    mine = torch.arange(share) + share * accelerator.process_index
    parts, total = mine.tensor_split(math.ceil(share / (part_tokens // length))), torch.zeros((), device=device)
    for part in parts:
        own = rows.map(itemgetter(part % count))
        own = own._replace(weights=own.weights * (part < count)[:, None])
        syncs = part is parts[-1] or accelerator.is_fsdp2
        with contextlib.nullcontext() if syncs else accelerator.no_sync(model):
            loss = model(own.to(device))
            (loss * processes).backward()  # gradients are averaged over the processes
        total += loss.detach()
    return accelerator.reduce(total, "sum")
