"""The built-in row on which mixers are calibrated, and on which a conversion without training compares layers."""

import functools
import random
import re
from importlib.resources import files

import torch
from transformers import PreTrainedTokenizerBase

from cqsa_conversion.text import rows

PROSE_TOKENS = 640
# The share of the score that goes to look-ups alone.
RECALL_SHARE = 0.23
LOCKS = ("harbour gate", "north locker", "blue safe", "garden shed", "ticket office", "radio room")
# A quote can be foreseen once its first few tokens have said which it is.
QUOTES, QUOTE_TOKENS, CUE_TOKENS = 20, 10, 3
# Positions jump within the prose, so that a thousand tokens hold look-ups over REACH positions.
REACH, JUMPS = 4096, 8
# The end of the prose runs on into the look-ups without a jump, so that their windows are ordinary ones.
UNBROKEN_TOKENS = 70


def sample_text() -> str:
    return files(__package__).joinpath("sample.txt").read_text(encoding="utf-8")


def sample_words() -> list[str]:
    return sorted(set(re.findall("[a-z]{3,}", sample_text().lower())))


def calibration_row(tokenizer: PreTrainedTokenizerBase, longest: int) -> rows.Rows:
    """Prose with numbers planted in it, then questions and quotes that refer back. Positions stay below `longest`."""

    encode = functools.partial(rows.encode, tokenizer)
    rng = random.Random(0)
    prose = tokenizer(sample_text(), verbose=False).input_ids[: min(PROSE_TOKENS, longest // 2)]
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
    # Early tokens lie within the window, and tell nothing about it.
    unscored = len(places) // 3
    weights = rows.weigh(torch.tensor([[*recalled[1:], False][unscored:longest]]), RECALL_SHARE)
    return rows.Rows(torch.tensor([ids[:longest]]), torch.nn.functional.pad(weights, (unscored, 0)), positions[None])
