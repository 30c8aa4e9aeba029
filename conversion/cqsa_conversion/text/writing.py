"""Lets a model write the text to train or to measure on."""

import contextlib
import math
import random
from collections.abc import Callable
from functools import partial

import torch
from jinja2 import TemplateError
from torch import Tensor
from transformers import DynamicCache, PreTrainedModel, PreTrainedTokenizerBase, StoppingCriteria

from cqsa_conversion.devices import working_bytes
from cqsa_conversion.progress import bar
from cqsa_conversion.text.rows import encode, opening, render_chat
from cqsa_conversion.text.sample import sample_words
from hf_cqsa.compat import CACHE
from hf_cqsa.streaming.cache import growing_layers
from hf_cqsa.streaming.footprint import Footprint
from hf_cqsa.streaming.planner import MIN_SEGMENT

LARGEST_BATCH = 2048
# Sampling holds a few copies of each row's logits in fp32.
SAMPLING_BYTES = 24
PASSAGE_SHARE = 0.6
REQUESTS = (
    "Summarise the text above.",
    "List the names and numbers in the text above, and say what each stands for.",
    "Ask three questions about the text above, and answer each from it.",
    "What does the beginning of this text say? Quote it.",
    "Rewrite this text in simple words.",
    "Who or what is this text about?",
)
PLACEHOLDER = "PLACEHOLDER"


class Writer:
    """Each row runs on past the end of a document, so that no place in a batch idles."""

    def __init__(
        self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, row_tokens: int, temperature: float = 1.0
    ) -> None:
        self.model, self.tokenizer, self.row_tokens = model, tokenizer, row_tokens
        self.temperature = temperature
        footprint = Footprint.of(model.config, model.dtype.itemsize, model.dtype.itemsize)
        row = row_tokens * footprint.attention_layers * footprint.kv + footprint.states
        row += max(SAMPLING_BYTES * footprint.vocab, min(row_tokens, MIN_SEGMENT) * footprint.running)
        room = working_bytes(model.device, model.get_memory_footprint())
        self.batch = min(max(room // row, 1), LARGEST_BATCH)

    def prose(self, rows: int, seed: str) -> Tensor:
        """[rows, row_tokens], each from a word of its own."""
        rng, first = random.Random(seed), opening(self.tokenizer)
        words = [encode(self.tokenizer, form)[0] for word in sample_words() for form in (f" {word}", word.title())]
        return self._continued([[*first, rng.choice(words)] for _ in range(rows)], rng)

    def jobs(self, rows: int, seed: int) -> dict[str, Callable[[], Tensor]]:
        """Batches of every kind of text, by name, of at least `rows` rows in all. None depends on another."""
        kinds: list[Callable[[int, str], Tensor]] = [self.prose, self._documents]
        if (frame := self._chat_frame()) is not None:
            kinds = [self.prose, partial(self._chats, frame), partial(self._readings, frame)]
        count = max(math.ceil(rows / self.batch), len(kinds))
        size = math.ceil(rows / count)
        names = {f"text-{size}-{index}": kinds[index % len(kinds)] for index in range(count)}
        return {name: partial(kind, size, f"{seed} {name}") for name, kind in names.items()}

    def _documents(self, rows: int, seed: str) -> Tensor:
        """From the boundary between two documents, so that the model picks the subject."""
        boundary = opening(self.tokenizer) or [self.tokenizer.eos_token_id]
        return self.prose(rows, seed) if None in boundary else self._continued([boundary] * rows, random.Random(seed))

    def _chats(self, frame: tuple[str, str], rows: int, seed: str) -> Tensor:
        """From the start of a user's turn: the model makes up the request, and then answers it."""
        return self._continued([encode(self.tokenizer, frame[0])] * rows, random.Random(seed))

    def _readings(self, frame: tuple[str, str], rows: int, seed: str) -> Tensor:
        """Chats about a passage, whose answers lean on text far beyond a window."""
        rng, length = random.Random(seed), int(self.row_tokens * PASSAGE_SHARE)
        head, special = encode(self.tokenizer, frame[0]), set(self.tokenizer.all_special_ids)
        tails = [encode(self.tokenizer, f"\n\n{request}{frame[1]}") for request in REQUESTS]
        prompts = []
        for row in Writer(self.model, self.tokenizer, length, self.temperature).prose(rows, seed).tolist():
            passage, tail = [token for token in row if token not in special] or row, rng.choice(tails)
            prompts.append([*head, *passage * math.ceil(length / len(passage))][: length - len(tail)] + tail)
        return self._continued(prompts, rng)

    def _chat_frame(self) -> tuple[str, str] | None:
        """What comes before and after a user's words, if the model chats and both leave room in a row."""
        if not self.tokenizer.chat_template:
            return None
        text, turn = "", {"role": "user", "content": PLACEHOLDER}
        # Some templates insist on a system turn.
        for chat in ([turn], [{"role": "system", "content": "You are a helpful assistant."}, turn]):
            with contextlib.suppress(TemplateError):
                text = text or render_chat(self.tokenizer, chat, awaits_answer=True)
        head, found, tail = text.partition(PLACEHOLDER)
        longest = max(len(encode(self.tokenizer, f"{head}\n\n{request}{tail}")) for request in REQUESTS)
        return (head, tail) if found and head and longest < self.row_tokens // 2 else None

    def _continued(self, prompts: list[list[int]], rng: random.Random) -> Tensor:
        device, new_tokens, written = self.model.device, self.row_tokens - len(prompts[0]), []
        with (
            torch.random.fork_rng([device] if device.type == "cuda" else []),
            bar("Writing text", "token", total=len(prompts) * new_tokens, unit_scale=True) as progress,
        ):
            torch.manual_seed(rng.getrandbits(63))
            for ids in torch.tensor(prompts, device=device).split(self.batch):
                ids = self.model.generate(
                    ids,
                    attention_mask=torch.ones_like(ids),
                    max_new_tokens=new_tokens,
                    do_sample=True,
                    temperature=self.temperature,
                    top_k=0,
                    stopping_criteria=[EachToken(lambda ids: progress.update(len(ids)))],
                    **{CACHE: self._cache()},
                )
                written.append(ids.int().cpu())
        return torch.cat(written)

    def _cache(self) -> DynamicCache:
        """At its final size. The allocator would keep the outgrown buffers, until the GPU had no room for others."""
        cache = DynamicCache(config=self.model.config)
        for layer in growing_layers(cache):
            layer.reserved_tokens = self.row_tokens
        return cache


class EachToken(StoppingCriteria):
    """Shows `watch` the rows after each new token, and stops none."""

    def __init__(self, watch: Callable[[Tensor], object]) -> None:
        self.watch = watch

    def __call__(self, input_ids: Tensor, scores: Tensor | None, **_: object) -> Tensor:
        self.watch(input_ids)
        return input_ids.new_zeros(len(input_ids), dtype=torch.bool)
