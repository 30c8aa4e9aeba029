"""One training stage on accelerate, which can stop anywhere and resume."""

import contextlib
import functools
import math
import time
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
from accelerate import Accelerator, DistributedType
from accelerate.utils import InitProcessGroupKwargs, broadcast_object_list
from torch import Tensor

from cqsa_conversion import ConversionError
from cqsa_conversion.progress import bar
from cqsa_conversion.text.curriculum import Curriculum
from cqsa_conversion.training.gradients import backward_for, fitting_tokens
from cqsa_conversion.training.losses import Objective
from cqsa_conversion.training.rates import Rates, parameter_groups, share_of_peak
from cqsa_conversion.workspace import Workspace

# A checkpoint is written this often, unless writing would then take more than this share of the time.
CHECKPOINT_SECONDS, CHECKPOINT_SHARE = 60.0, 0.05
# A weight and its moments.
CHECKPOINT_BYTES = 12
# The other processes wait while the first chooses the layers.
LONGEST_WAIT = timedelta(hours=2)


def make_accelerator() -> Accelerator:
    accelerator = Accelerator(device_placement=False, kwargs_handlers=[InitProcessGroupKwargs(timeout=LONGEST_WAIT)])
    engine = accelerator.distributed_type
    plain = engine is DistributedType.NO or engine.startswith("MULTI_")
    if not (plain or accelerator.is_fsdp2) or accelerator.mixed_precision not in ("no", "bf16"):
        raise ConversionError(
            f"accelerate is set up for {engine.value} with {accelerator.mixed_precision} mixed precision. "
            "Conversion runs on DDP or FSDP2, with mixed precision set to no or bf16."
        )
    return accelerator


def train(
    objective: Objective, rates: Rates, curriculum: Curriculum, steps: range, work: Workspace, checkpoint: str
) -> dict[str, Tensor]:
    """The trained tensors by name; on the main process alone, if there are several."""
    from torch.distributed.checkpoint import state_dict  # not in every build of PyTorch

    whole = state_dict.StateDictOptions(full_state_dict=True, cpu_offload=True, ignore_frozen_params=True, strict=False)
    accelerator, label, fitting = work.accelerator, objective.label, fitting_tokens(objective)
    groups = parameter_groups(objective, rates, objective.model.config)
    peaks = [group["lr"] for group in groups]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95), eps=1e-12, weight_decay=0.0, fused=True)
    model = accelerator.prepare(objective, optimizer)[0]
    first = steps.start
    if work.has(checkpoint):
        state = work.read(checkpoint)
        first = state["step"]
        state_dict.set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"], options=whole
        )
        del state
    due = time.monotonic() + CHECKPOINT_SECONDS
    with _repeatable(), bar(label, "step", total=len(steps), initial=first - steps.start) as progress:
        backward = backward_for(model, objective, fitting, curriculum, accelerator)
        batch = functools.lru_cache(1)(lambda step: curriculum.batch(step, steps))
        for step in range(first, steps.stop):
            pending = backward(batch(step)), accelerator.clip_grad_norm_(model.parameters(), 1.0)
            batch(min(step + 1, steps.stop - 1))  # made while the device works
            loss, norm = map(float, pending)
            if not math.isfinite(loss + norm):
                raise ConversionError(
                    f"{label} stopped at step {step - steps.start + 1}, where the loss or its gradient is not finite. "
                    f"The last good state is kept in {work.folder}. If running again stops here too, "
                    "delete that folder and try another --seed or other data."
                )
            # Only now are these weights known to be good.
            if step > first and broadcast_object_list([time.monotonic() >= due])[0]:
                start = time.monotonic()
                weights, moments = state_dict.get_state_dict(model, optimizer, options=whole)
                work.write(checkpoint, {"step": step, "model": weights, "optimizer": moments})
                due = start + max(CHECKPOINT_SECONDS, (time.monotonic() - start) / CHECKPOINT_SHARE)
            for group, peak in zip(optimizer.param_groups, peaks, strict=True):
                group["lr"] = peak * share_of_peak(step - steps.start, len(steps))
            optimizer.step()
            optimizer.zero_grad()
            progress.set_postfix(loss=f"{loss:.4f}", refresh=False)
            progress.update()
    trained: Any = state_dict.get_model_state_dict(model, options=whole)
    accelerator.free_memory()
    return trained


@contextlib.contextmanager
def _repeatable() -> Iterator[None]:
    """Or a resumed run would end elsewhere than an unbroken one."""
    before = torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
    fills: Any = torch.utils.deterministic
    filled = fills.fill_uninitialized_memory
    torch.use_deterministic_algorithms(True)
    fills.fill_uninitialized_memory = False
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(before[0], warn_only=before[1])
        fills.fill_uninitialized_memory = filled
