"""Finds what an interrupted copy leaves. Transformers would not name the file, or would go on without it."""

import json
import os
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from transformers import PreTrainedModel
from transformers.utils import GENERATION_CONFIG_NAME, SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

NAMES_SHOWN = 5


def check_files(source: str | os.PathLike) -> None:
    """Reads only headers. The name of a Hub model passes: its files are checked as they are downloaded."""
    settings, single, index = (
        Path(source, name) for name in (GENERATION_CONFIG_NAME, SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME)
    )
    if settings.is_file():
        _read(settings, lambda path: json.loads(path.read_bytes()))
    for shard in [single] if single.is_file() else _read(index, _shards) if index.is_file() else []:
        _read(shard, lambda path: safe_open(path, "pt"))


def check_complete(model: PreTrainedModel, source: str | os.PathLike, missing: Collection[str]) -> None:
    """Only a head that the checkpoint was not saved with may start anew."""
    new_head = model.base_model is not model and type(model).__name__ not in (model.config.architectures or ())
    if lost := sorted(name for name in missing if not new_head or name.startswith(f"{model.base_model_prefix}.")):
        raise OSError(
            f"{source} lacks {len(lost)} tensor(s) that its config calls for, such as {lost[:NAMES_SHOWN]}. "
            "If it is an adapter, load it with PeftModel.from_pretrained. If not, and no argument changes the config, "
            "fetch or save it again. To start them from random values, pass output_loading_info=True."
        )


def _shards(index: Path) -> set[Path]:
    return {index.parent / name for name in json.loads(index.read_bytes())["weight_map"].values()}


def _read(path: Path, reader: Callable[[Path], Any]) -> Any:
    try:
        return reader(path)
    except (FileNotFoundError, SafetensorError, ValueError, KeyError, TypeError) as error:
        raise OSError(f"{path} is missing or damaged; fetch or save it again: {error!r}") from None
