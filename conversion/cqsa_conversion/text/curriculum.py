"""Which rows each training step sees. A batch depends only on its step, so a resumed run sees the same ones."""

import random
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from cqsa_conversion.text.drills import Kind, with_drills
from cqsa_conversion.text.rows import ROW_TOKENS, Rows, opened, weigh
from cqsa_conversion.text.sample import sample_words

LONG_ROW_TOKENS = 8192
# A step has this many tokens, or fewer down to the second figure if that is what it takes to get so many steps.
STEP_TOKENS, FEWEST_STEP_TOKENS, FEWEST_STEPS = 2**15, 256, 128
# Trained on short rows alone, a mixer's slow heads go wrong on long ones.
LONG_EVERY, LONG_ENDING = 4, 0.1
# Every long row has drills, and this share of the short ones.
DRILLED_SHARE = 0.25
# The teacher's whole prediction is the target, so the same text can be used this often.
PASSES = 4


class Sizes(NamedTuple):
    """In tokens. All are powers of two."""

    step: int
    short_row: int
    long_row: int

    @classmethod
    def of(cls, tokens: int, longest: int) -> "Sizes":
        step = _power_of_two_below(min(max(tokens // FEWEST_STEPS, FEWEST_STEP_TOKENS), STEP_TOKENS))
        long_row = _power_of_two_below(min(LONG_ROW_TOKENS, longest, step))
        return cls(step, min(ROW_TOKENS, long_row), long_row)


class Curriculum:
    def __init__(self, text: Tensor, sizes: Sizes, tokenizer: PreTrainedTokenizerBase, seed: int) -> None:
        """`text` is [rows, sizes.short_row], in reading order."""
        self.text, self.sizes, self.tokenizer, self.seed = text, sizes, tokenizer, seed
        self.words = sample_words()

    def batch(self, step: int, stage: range) -> Rows:
        """`stage` holds the steps of the stage that `step` belongs to."""
        is_long = step % LONG_EVERY == LONG_EVERY - 1 or stage.stop - step <= max(LONG_ENDING * len(stage), 1)
        length = self.sizes.long_row if is_long else self.sizes.short_row
        return self.rows(step, self.sizes.step // length, length, 1 if is_long else DRILLED_SHARE)

    def rows(self, step: int, count: int, length: int, drilled_share: float = 0, recall_share: float = 0) -> Rows:
        rng, short = random.Random(f"{self.seed} {step}"), self.sizes.short_row
        passes, place = divmod(step * (self.sizes.step // short), len(self.text))
        order = torch.randperm(len(self.text), generator=torch.Generator().manual_seed(hash((self.seed, passes))))
        starts = order[(place + torch.arange(count)) % len(order)]
        ids = self.text[(starts[:, None] + torch.arange(length // short)) % len(self.text)].flatten(1).long()
        kinds = torch.full_like(ids, Kind.PROSE)
        for row in range(count):
            if rng.random() < drilled_share:
                ids[row], kinds[row] = map(
                    torch.tensor, with_drills(ids[row].tolist(), self.tokenizer, self.words, rng)
                )
        return Rows(opened(ids, self.tokenizer), weigh(kinds != Kind.PROSE, recall_share), None, kinds == Kind.FACT)


def _power_of_two_below(count: int) -> int:
    """At most `count`, and at least 1."""
    return 1 << max(count, 1).bit_length() - 1
