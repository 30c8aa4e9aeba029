"""The whole evaluation."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from cqsa_conversion import ConversionError
from cqsa_conversion.devices import choose_device, explaining_out_of_memory, has_bf16, widest_dtype
from cqsa_conversion.evaluation.measures import TIMED_TOKENS, costs, predictions
from cqsa_conversion.evaluation.recall import DEPTHS, found_by_depth, make_trials, shortest_trial
from cqsa_conversion.evaluation.report import Cell, Evaluation, Figures
from cqsa_conversion.loading import check_finite, check_token_ids, load_config, load_model, load_tokenizer
from cqsa_conversion.progress import bar
from cqsa_conversion.text.files import display_name, read_tokens
from cqsa_conversion.text.rows import ROW_TOKENS, opened
from cqsa_conversion.text.writing import Writer
from cqsa_conversion.weights import FAMILIES
from hf_cqsa import CQSAHybridConfig

KEYS = (1, 4)
# Tokens of text, lengths of recall trials, and trials in each cell.
GPU_EFFORT, CPU_EFFORT = (2**18, (1024, 4096, 8192), 100), (2048, (1024,), 5)
FEWEST_TOKENS, FEWEST_WRITTEN_ROWS = 16, 8
# The text and the trials are held in memory, at 8 bytes a token.
MOST_TOKENS = 2**32


class Effort(NamedTuple):
    tokens: int  # of text
    prompt_tokens: int  # for the cache and the times
    cells: list[tuple[int, int]]  # the length and the number of keys of each kind of recall trial
    trials: int  # in each cell

    @classmethod
    def of(
        cls,
        device: torch.device,
        config: PreTrainedConfig,
        tokenizer: PreTrainedTokenizerBase,
        tokens: int | None = None,
        lengths: Sequence[int] | None = None,
        trials: int | None = None,
    ) -> "Effort":
        """What is not given takes about a minute for a small model."""
        usual_tokens, usual_lengths, usual_trials = GPU_EFFORT if device.type == "cuda" else CPU_EFFORT
        tokens, trials = usual_tokens if tokens is None else tokens, usual_trials if trials is None else trials
        if tokens < FEWEST_TOKENS or trials < 0:
            raise ConversionError(
                f"Measure on {FEWEST_TOKENS} tokens or more, in 0 trials or more; got {tokens} and {trials}."
            )
        shortest = {keys: shortest_trial(tokenizer, keys) for keys in KEYS}
        if lengths and min(lengths) < shortest[KEYS[-1]]:
            raise ConversionError(f"Recall trials need --lengths of {shortest[KEYS[-1]]} or more; got {min(lengths)}.")
        lengths = sorted(set(lengths or (min(length, config.max_position_embeddings) for length in usual_lengths)))
        if (most := max(tokens, max(trials, 1) * lengths[-1])) > MOST_TOKENS:
            raise ConversionError(
                f"Measure on {MOST_TOKENS:,} tokens at most; got {most:,}. Lower --tokens, --trials or --lengths."
            )
        cells = [(length, keys) for length in lengths for keys in KEYS if trials and length >= shortest[keys]]
        # The timed tokens follow the prompt, and need positions too.
        return cls(tokens, max(min(lengths[-1], config.max_position_embeddings - TIMED_TOKENS), 1), cells, trials)


class Text(NamedTuple):
    ids: Tensor
    origin: str
    row_tokens: int = ROW_TOKENS


def read_text(
    sources: Sequence[str | Path], tokenizer: PreTrainedTokenizerBase, effort: Effort, column: str | None
) -> Text:
    ids = read_tokens(sources, tokenizer, effort.tokens, column)
    if len(ids) < FEWEST_TOKENS:
        raise ConversionError(f"The data has only {len(ids)} tokens to measure on. Name a longer text.")
    return Text(ids, ", ".join(map(display_name, sources)))


def written_text(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, effort: Effort, author: str) -> Text:
    """Its seed is none of those that training text has."""
    length = max(min(ROW_TOKENS, model.config.max_position_embeddings, effort.tokens // FEWEST_WRITTEN_ROWS), 8)
    ids = Writer(model, tokenizer, length).prose(effort.tokens // length, "held out")
    return Text(ids.flatten(), f"held-out text that {author} wrote", length)


def ready(model: PreTrainedModel, device: torch.device) -> PreTrainedModel:
    """In its stored dtype where the device is quick in it, and with plain decoding that never stops early."""
    model.generation_config = GenerationConfig()
    model.set_attn_implementation("cqsa")
    return model.to(device) if has_bf16(device) or widest_dtype(model) == model.dtype else model.to(device).float()


def measure(
    models: list[PreTrainedModel], tokenizer: PreTrainedTokenizerBase, text: Text, effort: Effort
) -> Evaluation:
    """`models` are the model and, optionally, its teacher."""
    length = min(text.row_tokens, models[0].config.max_position_embeddings, len(text.ids))
    rows, filler = opened(text.ids[: len(text.ids) // length * length].view(-1, length), tokenizer), text.ids.tolist()
    all_trials = [make_trials(tokenizer, filler, *cell, effort.trials) for cell in effort.cells]
    prompt = text.ids[torch.arange(effort.prompt_tokens) % len(text.ids)]
    figures = []
    with bar("Evaluating", "measure", total=len(models) * (len(effort.cells) + 2)) as progress:
        predicted = predictions(models, rows)
        progress.update(len(models))
        for model, own in zip(models, predicted, strict=True):
            cells = []
            for cell, trials in zip(effort.cells, all_trials, strict=True):
                tried = trials.depths.bincount(minlength=DEPTHS).tolist()
                cells.append(Cell(*cell, found_by_depth(model, trials), tried))
                progress.update()
            figures.append(Figures(model.num_parameters(), *own, *costs(model, prompt), cells))
            progress.update()
    device, dtype = models[0].device, str(models[0].dtype).removeprefix("torch.")
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type.upper()
    return Evaluation(text.origin, rows.numel(), length, len(prompt), f"{hardware}, {dtype}", *figures)


@explaining_out_of_memory("Free it of other programs, or use shorter --lengths.")
def evaluate(
    model: str | Path,
    teacher: str | Path | None = None,
    *,
    data: Sequence[str | Path] = (),
    column: str | None = None,
    tokens: int | None = None,
    lengths: Sequence[int] | None = None,
    trials: int | None = None,
    device: torch.device | str | None = None,
    trust_remote_code: bool = False,
) -> Evaluation:
    """Measure a model, and its teacher beside it. The arguments are the options of `hf-cqsa evaluate`."""
    device, sources = choose_device(device), [model] if teacher is None else [model, teacher]
    configs = [load_config(source, [CQSAHybridConfig.model_type, *FAMILIES]) for source in sources]
    tokenizers = [load_tokenizer(source, trust_remote_code) for source in sources]
    if configs[0].vocab_size != configs[-1].vocab_size or tokenizers[0].get_vocab() != tokenizers[-1].get_vocab():
        raise ConversionError(f"{model} and {teacher} have different vocabularies. Name the model's own teacher.")
    if column is not None and not data:
        raise ConversionError("--column names a column of --data. Give both, or neither.")
    effort = Effort.of(device, configs[0], tokenizers[0], tokens, lengths, trials)
    text = read_text(data, tokenizers[0], effort, column) if data else None
    check_token_ids(model, configs[0], [tokenizers[0].bos_token_id, 0 if text is None else int(text.ids.max())])
    models = [ready(load_model(source), device) for source in sources]
    for source, loaded in zip(sources, models, strict=True):
        check_finite(source, loaded)
    text = text or written_text(models[-1], tokenizers[0], effort, "the model" if teacher is None else "the teacher")
    return measure(models, tokenizers[0], text, effort)
