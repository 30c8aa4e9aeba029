"""The conversion, from a source to a saved and measured hybrid."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from cqsa_conversion import ConversionError
from cqsa_conversion.card import Origin, describe
from cqsa_conversion.devices import choose_device, explaining_out_of_memory, working_dtype
from cqsa_conversion.evaluation.report import Evaluation
from cqsa_conversion.evaluation.run import Effort, measure, read_text, ready, written_text
from cqsa_conversion.loading import check_token_ids, load_config, load_model, load_tokenizer
from cqsa_conversion.output import check_unused, new_folder
from cqsa_conversion.progress import say
from cqsa_conversion.recipe import DEFAULT_RATIO, DEFAULT_TOKENS, DEFAULT_WINDOW, Recipe
from cqsa_conversion.saving import write_companions
from cqsa_conversion.stages import Stages
from cqsa_conversion.teacher import Teacher, check_expressible
from cqsa_conversion.text.curriculum import Sizes
from cqsa_conversion.text.files import read_tokens
from cqsa_conversion.training.loop import make_accelerator
from cqsa_conversion.weights import FAMILIES
from cqsa_conversion.workspace import check_is_ours, folder_for, open_workspace
from hf_cqsa.ranges import LARGEST_SIZE


class Report(NamedTuple):
    attention_layers: list[int]
    layers: int
    tokens: int  # trained on
    evaluation: Evaluation | None  # None on all but the main process


@explaining_out_of_memory("Free it of other programs, or use a larger one, and run the same command.")
def convert(
    source: str | Path,
    out: str | Path,
    *,
    attention_ratio: Fraction | float = DEFAULT_RATIO,
    attention_layers: Sequence[int] | None = None,
    window: int = DEFAULT_WINDOW,
    tokens: int | None = None,
    data: Sequence[str | Path] = (),
    eval_data: Sequence[str | Path] = (),
    column: str | None = None,
    trials: int | None = None,
    seed: int = 0,
    device: torch.device | str | None = None,
    trust_remote_code: bool = False,
) -> Report:
    """Write the hybrid of `source` to the new folder `out`. The arguments are the options of `hf-cqsa convert`."""
    source, out = str(source), Path(out)
    accelerator = make_accelerator()
    device = choose_device(device, accelerator)
    check_unused(out)
    check_is_ours(folder_for(out))
    config = load_config(source, list(FAMILIES))
    check_expressible(config, source)
    if window > LARGEST_SIZE:
        raise ConversionError(f"The window must be at most {LARGEST_SIZE:,}; got {window}.")
    layers = None if attention_layers is None else tuple(sorted(set(attention_layers)))
    recipe = Recipe(attention_ratio, layers, window, tokens or 0, seed)
    recipe = _with_tokens(recipe, tokens, config.num_hidden_layers, device, bool(data))
    step = Sizes.of(recipe.tokens, config.max_position_embeddings).step
    recipe = replace(recipe, tokens=recipe.tokens // step * step)
    if column is not None and not (data or eval_data):
        raise ConversionError("--column names a column of --data or --eval-data. Give one of them too.")
    tokenizer = load_tokenizer(source, trust_remote_code)
    effort = Effort.of(device, config, tokenizer, trials=trials)
    own_tokens = read_tokens(data, tokenizer, recipe.tokens, column)
    text = read_text(eval_data, tokenizer, effort, column) if eval_data else None
    highest = [int(ids.max()) for ids in (own_tokens, *([] if text is None else [text.ids])) if len(ids)]
    check_token_ids(source, config, [tokenizer.bos_token_id, tokenizer.eos_token_id, *highest])
    origin, stored = Origin.of(source), load_model(source)
    teacher = Teacher(stored, tokenizer, device, working_dtype(stored, device, recipe.tokens > 0))

    with open_workspace(out, _identity(teacher, recipe, own_tokens), accelerator) as work:
        stages = Stages(teacher, recipe, work)
        if accelerator.is_main_process:
            work.check_space(stages.disk_bytes())
        kept, fitted = stages.run(own_tokens)
        accelerator.wait_for_everyone()
        if not accelerator.is_main_process:
            return Report(kept, config.num_hidden_layers, recipe.tokens, None)
        text = text or written_text(teacher.model, tokenizer, effort, "the teacher")
        model = teacher.finished_student(kept, window, fitted)
        del teacher, stages, fitted
        with new_folder(out, scratch_in=work.folder) as folder:
            with work.writing():
                model.save_pretrained(folder)
                write_companions(folder, stored, tokenizer)
            del model
            evaluation = measure([ready(load_model(folder), device), ready(stored, device)], tokenizer, text, effort)
            with work.writing():
                evaluation.save(folder)
                origin.write_card(folder, describe(recipe, kept, config.num_hidden_layers, data, evaluation))
    return Report(kept, config.num_hidden_layers, recipe.tokens, evaluation)


def _with_tokens(recipe: Recipe, asked: int | None, layers: int, device: torch.device, has_data: bool) -> Recipe:
    if recipe.attention_count(layers) == layers:
        if asked or has_data:
            raise ConversionError("Every layer keeps attention, so nothing is trained. Leave out --tokens and --data.")
        return recipe
    if asked is None and device.type == "cuda":
        return replace(recipe, tokens=DEFAULT_TOKENS)
    if has_data and not asked:
        raise ConversionError("--data is for training, which is off with --tokens 0 or without a GPU. Give --tokens N.")
    if asked is None:
        say("Without a GPU, training is skipped. To train here all the same, give --tokens N.")
    return recipe


def _identity(teacher: Teacher, recipe: Recipe, own_tokens: Tensor) -> dict[str, object]:
    layers = recipe.attention_layers
    attention = recipe.attention_count(len(teacher.layers)) if layers is None else list(layers)
    options = {"attention": attention, "window": recipe.window, "tokens": recipe.tokens, "seed": recipe.seed}
    return options | {"source": teacher.fingerprint(), "data": hashlib.sha256(own_tokens.numpy().data).hexdigest()}
