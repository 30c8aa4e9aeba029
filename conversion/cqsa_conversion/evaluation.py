"""Measures of a language model: perplexity, recall of a planted code, and cache size."""

import math
import random

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.cache_utils import Cache


@torch.no_grad()
def perplexity(model: PreTrainedModel, ids: list[int], row_tokens: int = 1024) -> float:
    """Over the whole rows of `row_tokens` into which `ids` can be cut."""
    rows = torch.tensor(ids[: len(ids) // row_tokens * row_tokens], device=model.device).view(-1, 1, row_tokens)
    return math.exp(sum(float(model(row, labels=row, use_cache=False).loss) for row in rows) / len(rows))


@torch.no_grad()
def recall(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    filler: list[int],
    tokens: int,
    trials: int,
    seed: int = 1,
    asks: bool = False,
) -> int:
    """In how many trials greedy decoding gives back a five-digit code, planted at evenly spread depths in `filler`.

    The text ends with the start of the code's sentence; if `asks`, with a question before that.
    """

    def encode(text: str) -> list[int]:
        return tokenizer(text, add_special_tokens=False).input_ids

    prompt = "\nWhat is the secret code? The secret code is" if asks else "\nThe secret code is"
    rng, found = random.Random(seed), 0
    for trial in range(trials):
        code = rng.randrange(10_000, 100_000)
        needle, question = encode(f"\nThe secret code is {code}. Remember it.\n"), encode(prompt)
        answer = encode(f"{prompt} {code}")[len(question) :]
        length = tokens - len(needle) - len(question)
        start, depth = rng.randrange(len(filler) - length), int(length * (trial + 0.5) / trials)
        ids = filler[start : start + depth] + needle + filler[start + depth : start + length] + question + answer[:-1]
        logits = model(torch.tensor([ids], device=model.device), logits_to_keep=len(answer), use_cache=False).logits
        found += logits[0].argmax(-1).tolist() == answer
    return found


def cache_bytes(cache: Cache) -> int:
    """The memory of every key, value and recurrent state in a cache, spare room included."""
    total = 0
    for layer in cache.layers:
        tensors = [getattr(layer, name, None) for name in ("keys", "values")]
        for name in ("conv_states", "recurrent_states"):
            tensors += getattr(layer, name, {}).values()
        total += sum(tensor.untyped_storage().nbytes() for tensor in tensors if isinstance(tensor, Tensor))
    return total
