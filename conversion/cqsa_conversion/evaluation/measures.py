"""A model's predictions on text, its cache and its speed."""

import statistics
import time
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from transformers import PreTrainedModel
from transformers.cache_utils import Cache

from cqsa_conversion import ConversionError
from cqsa_conversion.layerwise import logit_rows
from cqsa_conversion.text.writing import EachToken
from cqsa_kernels.divergence import divergence
from hf_cqsa.compat import CACHE

GPU_BATCH_TOKENS = 2**16
TIMED_TOKENS = 12


class Predictions(NamedTuple):
    perplexity: float
    divergence: float  # KL from the teacher, in nats a token
    agreement: float  # how often the likeliest token is the teacher's


class Costs(NamedTuple):
    cache_bytes: int
    prompt_seconds: float
    token_seconds: float


def batches(ids: Tensor, device: torch.device) -> list[Tensor]:
    return list(
        ids.to(device, torch.int64).split(max(GPU_BATCH_TOKENS // ids.shape[1], 1) if device.type == "cuda" else 1)
    )


@torch.no_grad()
def predictions(models: list[PreTrainedModel], rows: Tensor) -> list[Predictions]:
    """For each model; the last one is the teacher."""
    device, heads = models[0].device, [model.get_output_embeddings() for model in models]
    sums, size = torch.zeros(len(models), 3, dtype=torch.float64, device=device), logit_rows(heads[0].weight)
    for ids in batches(rows, device):
        states = [model.base_model(ids, use_cache=False).last_hidden_state[:, :-1].flatten(0, 1) for model in models]
        for targets, *pieces in zip(*(x.split(size) for x in (ids[:, 1:].flatten(), *states)), strict=True):
            logits = [head(piece).float() for head, piece in zip(heads, pieces, strict=True)]
            for total, own in zip(sums, logits, strict=True):
                loss, agrees = cross_entropy(own, targets, reduction="sum"), own.argmax(-1) == logits[-1].argmax(-1)
                total += torch.stack([loss, divergence(own, logits[-1]).sum(), agrees.sum()])
    means = sums / rows[:, 1:].numel()
    means[:, 0].exp_()
    if not means.isfinite().all():
        raise ConversionError("A model's perplexity is not finite. Check that its weights are intact.")
    return [Predictions(*each) for each in means.tolist()]


def costs(model: PreTrainedModel, prompt: Tensor) -> Costs:
    """Through `generate`, on a second call, so that nothing is compiled."""
    ids = prompt[None].to(model.device, torch.int64)
    for new_tokens in (3, TIMED_TOKENS):
        times = [time.perf_counter()]

        def note_time(ids: Tensor, times: list[float] = times) -> None:
            ids[0, -1].item()  # waits for the device
            times.append(time.perf_counter())

        options = {"return_dict_in_generate": True, "stopping_criteria": [EachToken(note_time)]}
        output = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=new_tokens, **options)
    first, *later = (after - before for before, after in pairwise(times))
    return Costs(cache_bytes(getattr(output, CACHE)), first, statistics.median(later))


def cache_bytes(cache: Cache) -> int:
    """The memory of every key, value and recurrent state in a cache, spare room included."""
    total = 0
    for layer in cache.layers:
        tensors = [getattr(layer, name, None) for name in ("keys", "values")]
        for name in ("conv_states", "recurrent_states"):
            tensors += getattr(layer, name, {}).values()
        total += sum(tensor.untyped_storage().nbytes() for tensor in tensors if isinstance(tensor, Tensor))
    return total
