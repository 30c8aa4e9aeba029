"""The row of tokens on which layers are compared. It is built in, so a conversion needs no data set."""

import random
from importlib.resources import files
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

PROSE_TOKENS = 640
LOCKS = ("harbour gate", "north locker", "blue safe", "garden shed", "ticket office", "radio room")
# A quote can be foreseen once its first few tokens have said which it is.
QUOTES, QUOTE_TOKENS, CUE_TOKENS = 20, 10, 3
# Positions jump within the prose, so that a thousand tokens hold look-ups over REACH positions.
REACH, JUMPS = 4096, 8
# The end of the prose runs on into the look-ups without a jump, so that their windows are ordinary ones.
UNBROKEN_TOKENS = 70


class Row(NamedTuple):
    """Each is [1, tokens]."""

    ids: Tensor
    positions: Tensor
    recalls: Tensor  # whether the next token is known only by looking far back


def calibration_row(tokenizer: PreTrainedTokenizerBase, longest: int) -> Row:
    """Prose with numbers planted in it, then questions and quotes that refer back. Positions stay below `longest`."""

    def encode(text: str) -> list[int]:
        return tokenizer(text, add_special_tokens=False, verbose=False).input_ids

    rng = random.Random(0)
    text = files(__package__).joinpath("calibration.txt").read_text(encoding="utf-8")
    prose = tokenizer(text, verbose=False).input_ids[: min(PROSE_TOKENS, longest // 2)]
    facts = [(lock, rng.randrange(10_000, 99_999)) for lock in LOCKS]
    early = len(prose) * 2 // 3
    step, ids = early // len(facts), []
    for index, (lock, number) in enumerate(facts):
        ids += prose[index * step : (index + 1) * step] + encode(f"\nThe {lock} opens with number {number}.\n")
    ids += prose[len(facts) * step :]
    stretched = max(len(ids) - UNBROKEN_TOKENS, 1)

    rng.shuffle(facts)
    look_ups = [
        (encode(f"\nWhich number opens the {lock}? The {lock} opens with number"), encode(f" {number}."))
        for lock, number in facts
    ]
    for _ in range(QUOTES):
        quote = prose[rng.randrange(early) :][:QUOTE_TOKENS]
        look_ups.append((encode("\n") + quote[:CUE_TOKENS], quote[CUE_TOKENS:]))
    recalled = [False] * len(ids)
    for cue, answer in look_ups:
        ids += cue + answer
        recalled += [False] * len(cue) + [True] * len(answer)

    places = torch.arange(min(len(ids), longest))
    gap = max(min(REACH, longest) - len(places), 0) // JUMPS
    positions = places + places.clamp(max=stretched) * JUMPS // stretched * gap
    return Row(torch.tensor([ids[:longest]]), positions[None], torch.tensor([[*recalled[1:], False][:longest]]))
