"""`split_sequence`: a rank's part of a batch."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from hf_cqsa.arguments import IGNORED, STRETCHES
from hf_cqsa.distributed.stretches import Stretches
from hf_cqsa.hybrid.backbone import CQSAHybridModel
from hf_cqsa.hybrid.tokens import find_documents
from hf_cqsa.ranks.agreement import device_of, require_same, together

LABELS = ("labels", "shift_labels")
ALONG_THE_SEQUENCE = ("input_ids", "inputs_embeds", "attention_mask", "position_ids", "seq_idx", *LABELS)


def split_sequence(model: nn.Module, batch: Mapping[str, Any], group: ProcessGroup | None = None) -> dict[str, Any]:
    """This rank's part of a batch, as keywords for a hybrid: `model(**split_sequence(model, batch)).loss`.

    The mean of the ranks' losses is the whole batch's loss, and the mean of their gradients is its gradient. DDP and
    FSDP take that mean.

    Args:
        model: A hybrid, bare or wrapped by PEFT, DDP or FSDP. It is not changed.
        batch: The model's keywords for the whole sequence, the same on every rank and on the model's device.
        group: The ranks that share the sequence; all by default.
    """
    if not any(isinstance(module, CQSAHybridModel) for module in model.modules()):
        raise TypeError(
            f"Only hybrids exchange their past between ranks; {type(model).__name__} would take each part for a whole "
            "sequence. Use enable_streaming for it."
        )
    group = dist.group.WORLD if group is None else group
    if not isinstance(group, ProcessGroup):
        raise ValueError("split_sequence needs a process group that this rank belongs to. Call init_process_group.")
    with together("split_sequence", group, device=device_of(batch.values())) as offers:
        along = _along_the_sequence(batch)
        offers.append({"the batch's keys": sorted(batch)} | {name: _checksum(x) for name, x in along.items()})
    require_same(offers, "All ranks that share a sequence need the same batch, so give them the same sampler.")
    length, count = next(iter(along.values())).shape[1], Stretches(group).count
    padded = length + -length % count
    stretches = Stretches(group, tokens=padded // group.size())
    if padded > length:
        along = _padded(along, padded - length, batch.get("ignore_index", IGNORED))
    others = {name: value for name, value in batch.items() if not name.startswith("cu_seq_lens")}
    if others.get("num_items_in_batch") is not None:
        # As a tensor, FSDP's mixed precision would round it.
        others["num_items_in_batch"] = float(others["num_items_in_batch"]) / group.size()
    return others | {name: stretches.cut(x) for name, x in along.items()} | {STRETCHES: stretches}


def _along_the_sequence(batch: Mapping[str, Any]) -> dict[str, Tensor]:
    along = {name: batch[name] for name in ALONG_THE_SEQUENCE if batch.get(name) is not None}
    if not all(isinstance(x, Tensor) for x in along.values()):
        raise TypeError('split_sequence needs tensors. Call the tokenizer with return_tensors="pt".')
    tokens = along.get("input_ids", along.get("inputs_embeds"))
    if tokens is None or tokens.dim() < 2 or 0 in tokens.shape[:2] or STRETCHES in batch:
        raise ValueError("split_sequence needs a whole batch with input_ids or inputs_embeds of [batch, tokens].")
    for name, x in along.items():
        if x.dim() != 2 + (name == "inputs_embeds") or x.shape[1] != tokens.shape[1]:
            raise ValueError(f"To be split, {name} must be [batch, {tokens.shape[1]} tokens]; got {tuple(x.shape)}.")
    if (ends := batch.get("cu_seq_lens_q")) is not None:
        # They count through the rows, which padding would shift.
        real = along["attention_mask"].bool() if "attention_mask" in along else None
        along["seq_idx"] = find_documents(tokens.shape[:2], real, None, along.get("seq_idx"), ends)
    return along


def _checksum(x: Tensor) -> tuple[tuple[int, ...], int | None]:
    """Embeddings may be rounded differently on each rank, so only their shape counts."""
    weights = torch.arange(1, x.shape[:2].numel() + 1, device=x.device).view(x.shape[:2])
    return tuple(x.shape), None if x.is_floating_point() else int((x * weights).sum())


def _padded(along: dict[str, Tensor], count: int, ignored: int) -> dict[str, Tensor]:
    tokens = next(iter(along.values()))
    along = {"attention_mask": tokens.new_ones(tokens.shape[:2], dtype=torch.bool)} | along
    return {
        name: torch.cat([x, x.new_full((len(x), count, *x.shape[2:]), ignored if name in LABELS else 0)], 1)
        for name, x in along.items()
    }
