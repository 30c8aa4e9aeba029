"""The mask function of "cqsa": it describes Transformers' mask instead of building it."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils
from transformers.utils import is_tracing

from cqsa_kernels.attention.rule import UNBOUNDED
from hf_cqsa.attention.mask import BlockFunction, BuiltMasks, Mask, document_bounds, make_spans

TRANSFORMERS_MASKS = masking_utils.and_masks.__code__.co_filename
BARE_FUNCTIONS = (masking_utils.causal_mask_function, masking_utils.bidirectional_mask_function)
COMPILED_MASK_PAIRS = 2048 * 2048
# Attention moves a description to its own device, so moving or copying the carrier can return it as it is.
KEEPS_MASK = ("to", "contiguous", "detach", "clone")
READS_VALUES = ("cat", "stack", "bool", "float", "all", "any", "sum", "__invert__", "logical_not")


class LazyMask(Tensor):
    """Carries a description through a model. Transformers passes a mask on untouched only if it is a 4D tensor."""

    description: Mask
    lengths: tuple[int, int]  # queries and keys
    built: BuiltMasks

    @staticmethod
    def of(description: Mask, lengths: tuple[int, int], device: torch.device | str) -> "LazyMask":
        carrier = torch.empty(0, 0, 0, 0, dtype=torch.bool, device=device).as_subclass(LazyMask)
        carrier.description, carrier.lengths, carrier.built = description, lengths, {}
        return carrier

    @classmethod
    def __torch_function__(cls, func: Callable, types: tuple, args: tuple = (), kwargs: dict | None = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in KEEPS_MASK:
            return args[0]
        if name in READS_VALUES or (args[1:] and name not in ("size", "stride", "__set__")):
            raise NotImplementedError(
                f'This model computes with its attention mask (`{name}`), which "cqsa" never builds. '
                'Load it with attn_implementation="sdpa" or "eager".'
            )
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))


@dataclasses.dataclass
class _Conditions:
    """What the recognised parts of a mask function ask for, in positions counted from the start of the sequence."""

    lower: int = -UNBOUNDED
    upper: int = UNBOUNDED
    # Each gives the keys [start, stop) that queries at these positions may see.
    spans: list[Callable[[Tensor], tuple[Tensor, Tensor]]] = dataclasses.field(default_factory=list)


def describe_mask(*args: Any, **kwargs: Any) -> LazyMask:
    """Takes the arguments of Transformers' mask interface."""
    function = kwargs.get("mask_function", masking_utils.causal_mask_function)
    if not torch.compiler.is_compiling() or function in BARE_FUNCTIONS:
        return _describe(*args, **kwargs)
    # torch.compile cannot look inside closures. A small mask is built in the graph, and a large one described outside.
    lengths = kwargs["q_length"], kwargs["kv_length"]
    if lengths[0] * lengths[1] > COMPILED_MASK_PAIRS:
        return torch.compiler.disable(_describe)(*args, **kwargs)
    allowed = masking_utils.sdpa_mask(**kwargs | {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False})
    return LazyMask.of(Mask(allowed=allowed), lengths, allowed.device)


def _describe(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable = masking_utils.causal_mask_function,
    attention_mask: Tensor | None = None,
    use_vmap: bool = False,
    device: torch.device | str = "cpu",
    **_: Any,
) -> LazyMask:
    if isinstance(q_offset, Tensor):
        q_offset = q_offset.clone()  # a static cache counts on in the tensor that it hands out
    conditions, blocks = _Conditions(), None
    if not _recognise(mask_function, conditions):
        conditions, blocks = _Conditions(), _block_function(mask_function, q_offset, kv_offset, use_vmap, device)
    lower, upper, allowed = conditions.lower, conditions.upper, None
    bounds: list[tuple[Tensor, Tensor]] = []
    if attention_mask is not None:
        real = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
        bounds, allowed = _padding(real[:, kv_offset : kv_offset + kv_length].bool(), q_length)
    if conditions.spans or isinstance(q_offset, Tensor):
        positions = torch.arange(q_length, device=device)[None] + q_offset
        spans = [span(positions) for span in conditions.spans]
        if isinstance(q_offset, Tensor):
            # The offset stays on the device: reading it would stall decoding, and break a CUDA graph.
            spans.append((positions + lower, positions + upper + 1))
            lower, upper = -UNBOUNDED, UNBOUNDED
        bounds += [(start - kv_offset, stop - kv_offset) for start, stop in spans]
    if not isinstance(q_offset, Tensor):
        lower, upper = (x if abs(x) == UNBOUNDED else x + q_offset - kv_offset for x in (lower, upper))
    description = Mask(lower, upper, intersect(bounds, batch_size, q_length, kv_length), allowed, blocks)
    return LazyMask.of(description, (q_length, kv_length), device)


def intersect(bounds: list[tuple[Tensor, Tensor]], batch: int, n_queries: int, n_keys: int) -> Tensor | None:
    """One band of spans that keeps within all of `bounds`."""
    if not bounds:
        return None
    start, stop = bounds[0]
    for other_start, other_stop in bounds[1:]:
        start, stop = start.maximum(other_start), stop.minimum(other_stop)
    return make_spans([(start.clamp(0, n_keys), stop.clamp(0, n_keys))], batch, n_queries)


def _padding(real: Tensor, n_queries: int) -> tuple[list[tuple[Tensor, Tensor]], Tensor | None]:
    """Padding at the ends as spans, which cost nothing per score; a mask over keys only for gaps in between."""
    traced = is_tracing(real)
    if real.shape[1] == 0 or (not traced and real.all()):
        return [], None
    if n_queries == 1:
        return [], real[:, None, None]
    start = real.byte().argmax(1, keepdim=True)
    count = real.sum(1, keepdim=True)
    stop = torch.where(count > 0, real.shape[1] - real.flip(1).byte().argmax(1, keepdim=True), 0)
    gaps = traced or bool((stop - start != count).any())
    return [(start, stop)], real[:, None, None] if gaps else None


def _recognise(function: Callable, conditions: _Conditions) -> bool:
    """Add what a mask function asks for, if it is a conjunction of the closures that Transformers makes."""
    if function is masking_utils.bidirectional_mask_function:
        return True
    if function is masking_utils.causal_mask_function:
        conditions.upper = min(conditions.upper, 0)
        return True
    code = getattr(function, "__code__", None)
    if code is None or code.co_filename != TRANSFORMERS_MASKS:
        return False
    maker = code.co_qualname.split(".")[0]
    bound = {name: cell.cell_contents for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True)}
    if maker == "and_masks":
        return all(_recognise(part, conditions) for part in bound["mask_functions"])
    if maker == "sliding_window_overlay":
        conditions.lower = max(conditions.lower, 1 - bound["sliding_window"])
    elif maker == "sliding_window_bidirectional_overlay":
        conditions.lower = max(conditions.lower, -bound["sliding_window"])
        conditions.upper = min(conditions.upper, bound["sliding_window"])
    elif maker == "chunked_overlay":
        conditions.spans.append(lambda at: _chunk_span(at, bound["chunk_size"], bound["left_padding"][:, None]))
    elif maker == "packed_sequence_mask_function":
        conditions.spans.append(lambda at: _document_span(at, bound["packed_sequence_mask"]))
    elif maker == "remap_positions_for_packed_sequence":
        return _recognise_within_documents(bound["mask_function"], bound["position_ids"], conditions)
    else:
        return False
    return True


def _recognise_within_documents(function: Callable, position_ids: Tensor, conditions: _Conditions) -> bool:
    """A function of positions inside packed documents. They rise by one a token, so distances keep their meaning."""
    inner = _Conditions()
    if not _recognise(function, inner):
        return False
    conditions.lower, conditions.upper = max(conditions.lower, inner.lower), min(conditions.upper, inner.upper)

    def by_token(at: Tensor, span: Callable[[Tensor], tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
        start, stop = span(position_ids)
        return start + at - position_ids, stop + at - position_ids

    conditions.spans.extend(lambda at, span=span: by_token(at, span) for span in inner.spans)
    return True


def _chunk_span(positions: Tensor, size: int, left_padding: Tensor) -> tuple[Tensor, Tensor]:
    start = (positions - left_padding) // size * size + left_padding
    return start, start + size


def _document_span(positions: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
    start, stop = document_bounds(ids)
    return start[:, positions[0]], stop[:, positions[0]]


def _block_function(
    function: Callable, q_offset: int | Tensor, kv_offset: int, use_vmap: bool, device: torch.device | str
) -> BlockFunction:
    def block(rows: range, queries: range, keys: range) -> Tensor:
        return masking_utils.sdpa_mask(
            batch_size=len(rows),
            q_length=len(queries),
            kv_length=len(keys),
            q_offset=q_offset + queries.start,
            kv_offset=kv_offset + keys.start,
            mask_function=lambda row, *indices: function(row + rows.start, *indices),
            allow_is_causal_skip=False,
            use_vmap=use_vmap,
            device=device,
        )

    return block
