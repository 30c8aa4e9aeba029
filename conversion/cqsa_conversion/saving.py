"""Writes the files of a checkpoint."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils import GENERATION_CONFIG_NAME, SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

SHARD_BYTES = 2 * 2**30


def write_json(path: Path, fields: dict[str, Any]) -> None:
    path.write_text(json.dumps(fields, indent=2, sort_keys=True, allow_nan=False) + "\n", encoding="utf-8")


def write_companions(folder: Path, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
    # As it is: `save_pretrained` can refuse settings that the source loads and runs with.
    model.generation_config.to_json_file(folder / GENERATION_CONFIG_NAME)
    tokenizer.save_pretrained(folder)


def write_weights(folder: Path, tensors: Iterable[tuple[str, Tensor]]) -> None:
    """Holds one shard at a time, where the libraries' writers want every tensor at once."""
    written: list[tuple[Path, list[str]]] = []
    total = 0
    for shard in _shards(tensors):
        path = folder / f"model-{len(written) + 1:05}"
        save_file(shard, path, {"format": "pt"})
        written.append((path, list(shard)))
        total += sum(tensor.nbytes for tensor in shard.values())
    if len(written) == 1:
        written[0][0].rename(folder / SAFE_WEIGHTS_NAME)
        return
    files: dict[str, str] = {}
    for path, names in written:
        files |= dict.fromkeys(names, path.rename(f"{path}-of-{len(written):05}.safetensors").name)
    write_json(folder / SAFE_WEIGHTS_INDEX_NAME, {"metadata": {"total_size": total}, "weight_map": files})


def _shards(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    shard: dict[str, Tensor] = {}
    for name, tensor in tensors:
        if shard and tensor.nbytes + sum(held.nbytes for held in shard.values()) > SHARD_BYTES:
            yield shard
            shard.clear()
        shard[name] = tensor.contiguous()
    yield shard
