"""The row of tokens on which layers are compared. It is built in, so a conversion needs no data set."""

import random
from importlib.resources import files

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

PROSE_TOKENS = 640
LOCKS = ("harbour gate", "north locker", "blue safe", "garden shed")
QUOTES, QUOTE_TOKENS = 20, 10
# Positions jump within the prose, so that a thousand tokens hold look-ups over REACH positions.
REACH, JUMPS = 4096, 8
# The end of the prose runs on into the look-ups without a jump, so that their windows are ordinary ones.
UNBROKEN_TOKENS = 70


def calibration_row(tokenizer: PreTrainedTokenizerBase, longest: int) -> tuple[Tensor, Tensor]:
    """Ids and positions below `longest`, as [1, tokens]: prose with numbers planted in it, then look-ups into it."""

    def encode(text: str) -> list[int]:
        return tokenizer(text, add_special_tokens=False, verbose=False).input_ids

    rng = random.Random(0)
    text = files(__package__).joinpath("calibration.txt").read_text(encoding="utf-8")
    prose = tokenizer(text, verbose=False).input_ids[: min(PROSE_TOKENS, longest // 2)]
    facts = [f"\nThe {lock} opens with number {rng.randrange(10_000, 99_999)}." for lock in LOCKS]
    early = len(prose) * 2 // 3
    step, ids = early // len(facts), []
    for index, fact in enumerate(facts):
        ids += prose[index * step : (index + 1) * step] + encode(fact + "\n")
    ids += prose[len(facts) * step :]
    stretched = max(len(ids) - UNBROKEN_TOKENS, 1)

    rng.shuffle(facts)
    for fact in facts:
        ids += encode(fact)
    for _ in range(QUOTES):
        start = rng.randrange(early)
        ids += encode("\n") + prose[start : start + QUOTE_TOKENS]
    places = torch.arange(min(len(ids), longest))
    gap = max(min(REACH, longest) - len(places), 0) // JUMPS
    return torch.tensor([ids[:longest]]), (places + places.clamp(max=stretched) * JUMPS // stretched * gap)[None]
