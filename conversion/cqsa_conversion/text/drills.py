"""Plants made-up facts and questions on them in text, so that training keeps the teacher's recall.

The evaluation words its facts differently.
"""

import itertools
import random
import string
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from cqsa_conversion.text.rows import ROW_TOKENS, encode, encode_answer

# A fact, and a cue that its value follows.
FORMS = (
    ("{key}'s {thing} is {value}.", "As said before, {key}'s {thing} is"),
    ("The {thing} of {key} was set to {value}.", "Q: What was the {thing} of {key} set to?\nA: It was set to"),
    ("{key} | {thing} | {value}", "{key} | {thing} |"),
    ("The file on {key} gives {value} as the {thing}.", "According to the file on {key}, the {thing} is"),
    ("We have given {key} the {thing} {value}.", "Which {thing} does {key} have? {key} has the {thing}"),
    ("Note that {key} uses {thing} {value} from now on.", "To repeat: {key} uses {thing}"),
    ("For {key}, the {thing} reads {value}, so write that down.", "I wrote it down: the {thing} for {key} reads"),
    ("Ask {key} for the {thing}, and you will hear {value}.", "So I asked {key} for the {thing}, and heard"),
    ("{thing} ({key}): {value}", "Look up the {thing} under {key}. Result:"),
)
THINGS = (
    "account", "badge", "order number", "ticket", "licence plate", "call sign", "serial number", "password",
    "extension", "booking reference", "locker", "invoice", "membership card", "parcel ID", "entry key", "case number",
)  # fmt: skip
# A row gets one set of facts and quotes for every ROW_TOKENS.
FACT_COUNTS = (1, 2, 4, 6, 10)
# A quote can be foreseen once its first few tokens have said which it is.
QUOTES, QUOTE_TOKENS, CUE_TOKENS = 3, 12, 4
LARGEST_SHARE = 0.5  # of a row


class Kind(IntEnum):
    PROSE, QUOTE, FACT = range(3)


class Insert(NamedTuple):
    place: int  # in the text
    ids: list[int]
    answer: Sequence[Kind] = ()  # of its last tokens


def with_drills(
    text: list[int], tokenizer: PreTrainedTokenizerBase, words: list[str], rng: random.Random
) -> tuple[list[int], list[Kind]]:
    """A row as long as `text`, and the kind of the token after each of its tokens."""
    sets = max(len(text) // ROW_TOKENS, 1)
    spare, facts = int(len(text) * LARGEST_SHARE) - sets * QUOTES * QUOTE_TOKENS, []
    # Each set has a thing of its own, so that no question has two answers.
    things = rng.sample(THINGS, min(sets, len(THINGS)))
    for fact, cue, answer in itertools.chain(*(_facts(tokenizer, thing, words, rng) for thing in things)):
        if (size := len(fact) + len(cue) + len(answer)) <= spare:
            spare -= size
            facts.append((fact, cue, answer))
    if spare < 0:
        return text, [Kind.PROSE] * len(text)
    length, inserts = len(text) - int(len(text) * LARGEST_SHARE) + spare, []

    # Nothing goes in between two of these, so no quote's source is broken up.
    places = range(QUOTE_TOKENS, length + 1, QUOTE_TOKENS)

    def after(place: int) -> int:
        return rng.choice([length, rng.randrange(place, length + 1, QUOTE_TOKENS)])

    for fact, cue, answer in facts:
        place = rng.choice(places)
        inserts += [Insert(place, fact), Insert(after(place), cue + answer, [Kind.FACT] * len(answer))]
    for _ in range(sets * QUOTES):
        end = rng.choice(places)
        inserts.append(Insert(after(end), text[end - QUOTE_TOKENS : end], [Kind.QUOTE] * (QUOTE_TOKENS - CUE_TOKENS)))

    ids, kinds, done = list[int](), list[Kind](), 0
    for insert in [*sorted(inserts, key=lambda each: each.place), Insert(length, [])]:
        ids += text[done : insert.place] + insert.ids
        kinds += [*[Kind.PROSE] * (len(ids) - len(kinds) - len(insert.answer)), *insert.answer]
        done = insert.place
    return ids, [*kinds[1:], Kind.PROSE]


def _facts(
    tokenizer: PreTrainedTokenizerBase, thing: str, words: list[str], rng: random.Random
) -> list[tuple[list[int], list[int], list[int]]]:
    """All of one form and kind, so that only the key tells them apart."""

    def name() -> str:
        return "".join(rng.choice("bdfgklmnprstvz") + rng.choice("aeiou") for _ in range(rng.randint(2, 4))).title()

    def characters(alphabet: str) -> str:
        return "".join(rng.choices(alphabet, k=rng.randint(4, 8)))

    (statement, cue), count = rng.choice(FORMS), rng.choice(FACT_COUNTS)
    keys = rng.choice([[name() for _ in range(count)], [word.title() for word in rng.sample(words, count)]])
    alphabet = rng.choice([string.digits, string.digits, string.digits + string.ascii_uppercase, None])
    facts = []
    for key in keys:
        fields = {"key": key, "thing": thing, "value": name() if alphabet is None else characters(alphabet)}
        question = encode_answer(tokenizer, f"\n{cue.format(**fields)}", f" {fields['value']}")
        facts.append((encode(tokenizer, f"\n{statement.format(**fields)}\n"), *question))
    return facts
