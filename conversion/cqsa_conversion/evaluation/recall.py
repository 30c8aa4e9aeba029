"""Whether a model gives back a code that lies far back in a text."""

import random
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from cqsa_conversion.evaluation.measures import batches
from cqsa_conversion.text.rows import encode, encode_answer, opening

DEPTHS = 5
OWNERS = ("Alice", "Bruno", "Carmen", "Daniel", "Elena", "Farid", "Greta", "Hassan", "Irene", "Jonas", "Karen", "Louis")


class Trials(NamedTuple):
    ids: Tensor  # [trials, length]; each row ends with its answer
    answer_tokens: Tensor  # [trials]
    depths: Tensor  # [trials]: the part of the text that holds the answer, from 0 at the start


def shortest_trial(tokenizer: PreTrainedTokenizerBase, keys: int) -> int:
    """Half of it is then text."""
    facts, question, answer = _sentences(tokenizer, keys, random.Random(0))
    return 2 * sum(map(len, [*facts, question, answer]))


def _sentences(
    tokenizer: PreTrainedTokenizerBase, keys: int, rng: random.Random
) -> tuple[list[list[int]], list[int], list[int]]:
    """The facts, a question on the first, and its answer."""
    names = [f"secret code of {owner}" for owner in rng.sample(OWNERS, keys)] if keys > 1 else ["secret code"]
    codes = dict(zip(names, rng.sample(range(10_000, 100_000), keys), strict=True))
    facts = [encode(tokenizer, f"\nThe {name} is {code}. Remember it.\n") for name, code in codes.items()]
    return facts, *encode_answer(tokenizer, f"\nWhat is the {names[0]}? The {names[0]} is", f" {codes[names[0]]}")


def make_trials(tokenizer: PreTrainedTokenizerBase, filler: list[int], length: int, keys: int, count: int) -> Trials:
    """Each row holds `keys` five-digit codes and asks for one. That one's depth is spread evenly over the trials."""
    rng, first, rows, sizes = random.Random(f"{length} {keys}"), opening(tokenizer), [], []
    depths = (torch.arange(count) + 0.5) / count
    for depth in depths.tolist():
        facts, question, answer = _sentences(tokenizer, keys, rng)
        room = length - sum(map(len, [first, *facts, question, answer]))
        start = rng.randrange(len(filler))
        text = [filler[(start + place) % len(filler)] for place in range(room)]
        places = [int(depth * room), *(rng.randrange(room) for _ in facts[1:])]
        for place, fact in sorted(zip(places, facts, strict=True), reverse=True):
            text[place:place] = fact
        rows.append(first + text + question + answer)
        sizes.append(len(answer))
    return Trials(torch.tensor(rows), torch.tensor(sizes), (depths * DEPTHS).long())


@torch.no_grad()
def found_by_depth(model: PreTrainedModel, trials: Trials) -> list[int]:
    """In how many trials at each depth greedy decoding would give the whole answer."""
    longest, wrong = int(trials.answer_tokens.max()), []
    for ids in batches(trials.ids, model.device):
        logits = model(ids, logits_to_keep=longest + 1, use_cache=False).logits
        wrong.append((logits[:, :-1].argmax(-1) != ids[:, -longest:]).cpu())
    in_answer = torch.arange(longest, 0, -1) <= trials.answer_tokens[:, None]
    return trials.depths[~(torch.cat(wrong) & in_answer).any(1)].bincount(minlength=DEPTHS).tolist()
