"""A batch of tokens, and how much each one counts."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

ROW_TOKENS = 1024
# Some chat templates write today's date, which would keep a run from resuming tomorrow.
FIXED_DATE = "{% macro strftime_now(format) %}15 Jan 2025{% endmacro %}"


class Rows(NamedTuple):
    """Each is [rows, tokens]."""

    ids: Tensor
    weights: Tensor  # of the prediction at each token; they sum to 1
    positions: Tensor | None = None
    certain: Tensor | None = None  # where the row itself says what the next token must be

    def map(self, change: Callable[[Tensor], Tensor]) -> "Rows":
        changed: list[Any] = [None if each is None else change(each) for each in self]
        return Rows(*changed)

    def to(self, device: torch.device) -> "Rows":
        return self.map(lambda each: each.to(device))


def weigh(recalls: Tensor, share: float) -> Tensor:
    """Even weights, with `share` of the whole added where the next token is known only by looking far back.

    Prose is most of any row, and hardly shows a loss of recall.
    """
    weights = (1 - share) / recalls.numel() + share * recalls / recalls.sum().clamp(min=1)
    return weights / weights.sum()


def encode(tokenizer: PreTrainedTokenizerBase, text: str) -> list[int]:
    return tokenizer(text, add_special_tokens=False, verbose=False).input_ids


def encode_answer(tokenizer: PreTrainedTokenizerBase, cue: str, answer: str) -> tuple[list[int], list[int]]:
    """Together, because some tokenizers treat the start of a text differently."""
    together, split = encode(tokenizer, cue + answer), len(encode(tokenizer, cue))
    return together[:split], together[split:]


def render_chat(tokenizer: PreTrainedTokenizerBase, chat: list[dict[str, str]], awaits_answer: bool = False) -> str:
    options = {"add_generation_prompt": awaits_answer, "chat_template": FIXED_DATE + tokenizer.get_chat_template()}
    return tokenizer.apply_chat_template(chat, tokenize=False, **options)


def opening(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """What the tokenizer puts before every text. A model that is used to such a token predicts badly without it."""
    first = tokenizer("a").input_ids[:1]
    return first if first == [tokenizer.bos_token_id] else []


def opened(ids: Tensor, tokenizer: PreTrainedTokenizerBase) -> Tensor:
    """Rows that were cut from a longer text, each starting as a text does."""
    first = ids.new_tensor(opening(tokenizer)).expand(len(ids), -1)
    return torch.cat([first, ids[:, first.shape[1] :]], 1)
