"""One attention call, as the planner and the executor see it."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from cqsa_kernels.attention.rule import ScoreRule
from hf_cqsa.attention import native
from hf_cqsa.attention.mask import BlockFunction
from hf_cqsa.attention.planner import Limits
from hf_cqsa.attention.workload import Workload

# A mask function works on broadcast indices, and its temporaries can be int64.
BLOCK_FUNCTION_BYTES = 24


class Call(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    rule: ScoreRule
    # Logits that join each softmax and have no value; they broadcast to [batch, heads, queries].
    sinks: Tensor | None
    blocks: BlockFunction | None
    limits: Limits
    device: torch.device  # where tiles are computed
    differentiable: bool
    bias_needs_grad: bool
    token_major: bool  # the layout of the result
    group: ProcessGroup | int | None = None  # the ranks that share the tasks; for a plan, their number will do

    @property
    def settings(self) -> tuple:
        """The fields after `sinks`. They hold no tensor, so an autograd node may keep them."""
        return self[5:]

    def workload(self) -> Workload:
        q, rule = self.q, self.rule
        batch, heads, n_queries, dim = q.shape
        _, kv_heads, n_keys, value_dim = self.v.shape
        on_host = q.device.type != self.device.type and self.device.type != "cpu"
        mask_bytes, head_mask_bytes = 0 if self.blocks is None else BLOCK_FUNCTION_BYTES, 0
        for dense in (rule.allowed, rule.bias):
            if dense is not None and on_host:
                if dense.shape[1] > 1:
                    head_mask_bytes += dense.element_size()
                else:
                    mask_bytes += dense.element_size()
        ranks = 0 if self.group is None else self.group if isinstance(self.group, int) else self.group.size()
        keeps_lse = self.differentiable or ranks > 0  # ranks merge by it
        return Workload(
            batch,
            heads,
            kv_heads,
            n_queries,
            n_keys,
            dim,
            value_dim,
            q.dtype,
            self.device,
            on_host,
            max(rule.lower, -n_queries),
            min(rule.upper, n_keys),
            plain=native.is_plain(rule) and self.blocks is None and self.sinks is None,
            bands=0 if rule.spans is None else rule.spans.shape[2],
            mask_bytes=mask_bytes,
            head_mask_bytes=head_mask_bytes,
            bias_grad_numel=rule.bias.numel() if rule.bias is not None and self.bias_needs_grad else 0,
            sinks_numel=0 if self.sinks is None else self.sinks.numel(),
            dropout=rule.seeds is not None,
            differentiable=keeps_lse,
            lse_on_host=on_host and keeps_lse,
            ranks=ranks,
        )

    def trained_extras(self) -> tuple[Tensor | None, Tensor | None]:
        """The bias and the sinks, where the backward pass gives their gradients."""
        return self.rule.bias if self.bias_needs_grad else None, self.sinks
