"""What a streamed call would take, from a model's config alone."""

from typing import NamedTuple

import torch
from torch import nn
from transformers import AutoModelForCausalLM, PreTrainedConfig

from hf_cqsa.streaming.api import check_streamable
from hf_cqsa.streaming.footprint import Footprint
from hf_cqsa.streaming.planner import Job, Mode, StreamPlan, plan_stream

BF16 = 2


class Forecast(NamedTuple):
    plan: StreamPlan | None  # None if the call fits whole
    weight_bytes: int  # with the adapters and the optimizer's state
    device_bytes: int
    host_bytes: int
    seconds: float


def forecast(
    config: PreTrainedConfig,
    tokens: int,
    device_memory: int,
    host_memory: int,
    *,
    batch: int = 1,
    train: bool = False,
    lora_rank: int = 16,
) -> Forecast:
    """For bf16 weights. Training is an AdamW step with LoRA on every linear layer; rank 0 trains all weights."""
    check_streamable(config)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    weights, gradients = BF16 * model.num_parameters(), 0
    if train:
        linear = (module for module in model.base_model.modules() if isinstance(module, nn.Linear))
        adapters = lora_rank * sum(module.in_features + module.out_features for module in linear)
        count, size = (adapters, 4) if lora_rank else (model.num_parameters(), BF16)
        weights, gradients = weights + 4 * adapters + 2 * count * size, count * (4 + size)
        gradients += 0 if lora_rank else config.vocab_size * config.hidden_size * BF16
    if device_memory <= weights:
        raise ValueError(
            f"The device memory includes the weights, which take {weights:,} bytes; got {device_memory:,}."
        )
    mode, last_logits = (Mode.TRAIN, 0) if train else (Mode.CACHE, batch * config.vocab_size * BF16)
    job = Job(Footprint.of(config, BF16, BF16), mode, batch, tokens, 0, train, last_logits, gradients)
    room, whole = device_memory - weights, job.whole_bytes(checkpointed=True)
    if train and whole <= room:
        one_segment = StreamPlan(job, tokens, tokens, tokens, 1, 0, whole, 0)
        return Forecast(None, weights, weights + whole, 0, one_segment.estimated_seconds)
    plan = plan_stream(job, room, host_memory)
    return Forecast(plan, weights, weights + plan.device_bytes, plan.host_bytes, plan.estimated_seconds)
