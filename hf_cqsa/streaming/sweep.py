"""A call without a cache as one autograd node: segments in order, then in reverse for the gradients.

The forward sweep keeps keys, values and each boundary's recurrent states. The backward sweep runs a segment again
with a graph, and sends back through it the gradients of its results, its states, and its keys and values.
"""

import contextlib
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from cqsa_kernels.dispatch import accumulation_dtype
from hf_cqsa.streaming.planner import Mode, StreamPlan
from hf_cqsa.streaming.progress import with_progress
from hf_cqsa.streaming.recompute import RandomState, StandIns, checkpointed
from hf_cqsa.streaming.segment import Segment, Store
from hf_cqsa.streaming.shards import Shards
from hf_cqsa.streaming.turns import turn

States = dict[Hashable, Tensor]
# From a segment and its part of the input to its results: losses to add up, or tensors of [batch, tokens, width].
SegmentFunction = Callable[[Segment, Tensor], list[Tensor]]


class Run(NamedTuple):
    tokens: Tensor
    results: list[Tensor]
    entering: States
    leaving: States


class Sweep:
    def __init__(
        self,
        model: nn.Module,
        layers: nn.ModuleList,
        function: SegmentFunction,
        tokens: Tensor,
        plan: StreamPlan,
        shards: Shards | None,
    ) -> None:
        self.shards = shards
        self.stand_ins, self.layers, self.function, self.plan = StandIns(model), layers, function, plan
        self.tokens, self.trains_tokens, kind = tokens.detach(), tokens.requires_grad, tokens.device.type
        # A weight that autocast cached without gradients would have none in a later segment either.
        self.autocast = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind), False
        self.store = Store(plan.job.length, tokens.device)
        # For each segment: its run with a graph, or the means to repeat it.
        self.waiting: list[tuple[Segment, Run | tuple[RandomState, States]]] = []

    def forward(self) -> list[Tensor]:
        with contextlib.nullcontext() if self.shards is None else self.shards.sweeping():
            return self.stand_ins.run(self._forward) if self.plan.job.mode is Mode.TRAIN else self._forward()

    def backward(self, gradients: tuple[Tensor, ...]) -> list[Tensor | None]:
        """The gradients of the input, and of each trained parameter: the whole ones, then the sharded ones."""
        if len(self.waiting) != len(self.plan.segments()):
            raise RuntimeError(
                "A streamed call frees its past as it goes back, so it can do so only once. Call it again."
            )
        aliases = list(self.stand_ins.aliases.values())
        if self.shards is None:
            return self.stand_ins.run(partial(self._backward, gradients, aliases))
        with self.shards.sweeping(backward=True):
            found = self.stand_ins.run(partial(self._backward, gradients, aliases + self.shards.leaves))
        return [*found[: 1 + len(aliases)], *self.shards.gradients(found[1 + len(aliases) :])]

    def _forward(self) -> list[Tensor]:
        plan, host, segments = self.plan, self.store.host, self.plan.segments()
        states: States = {}
        totals: list[Tensor] = []
        for index, tokens in enumerate(with_progress(segments, "forward")):
            segment = Segment(self.store, index, tokens, on_host=tokens.stop > plan.resident_tokens)
            remaining = len(segments) - index
            kept = remaining <= plan.kept_segments
            if plan.job.mode is Mode.TRAIN and not kept:
                parked = dict(zip(states, host.park(list(states.values())), strict=True))
                self.waiting.append((segment, (RandomState(self.tokens), parked)))
                segment.parked_results = {} if remaining <= plan.kept_segments + plan.parked_segments else None
            run = self._run(segment, states, with_graph=kept)
            if kept:
                self.waiting.append((segment, run))
            states = {key: state.detach() for key, state in run.leaving.items()}
            totals = totals or [_empty_total(result, plan.job.length) for result in run.results]
            for total, result in zip(totals, run.results, strict=True):
                _part(total, tokens).add_(result.detach())
            del run
        host.settle()
        return totals

    def _backward(self, gradients: tuple[Tensor, ...], aliases: list[Tensor]) -> list[Tensor | None]:
        dtokens = torch.zeros_like(self.tokens) if self.trains_tokens else None
        dstates: States = {}
        sums: list[Tensor | None] = [None] * len(aliases)
        for _ in with_progress(range(len(self.waiting)), "backward"):
            segment, run = self.waiting.pop()
            if not isinstance(run, Run):
                random_state, parked = run
                states = dict(zip(parked, self.store.host.fetch(list(parked.values()))(), strict=True))
                with random_state.replayed():
                    run = self._run(segment, states, with_graph=True)
            seeds = [(result, _part(each, segment.tokens)) for result, each in zip(run.results, gradients, strict=True)]
            seeds += [(run.leaving[key], gradient) for key, gradient in dstates.items() if gradient is not None]
            inputs = [*aliases, *run.entering.values(), *[run.tokens] * self.trains_tokens]
            outputs, doutputs = zip(*(seed for seed in seeds if seed[0].requires_grad), strict=True)
            found = torch.autograd.grad(outputs, inputs, doutputs, allow_unused=True)
            sums = list(map(_added, sums, found))
            dstates = dict(zip(run.entering, found[len(aliases) :], strict=False))
            if dtokens is not None:
                _part(dtokens, segment.tokens).copy_(found[-1])
            del run, seeds, inputs, outputs, doutputs, found
        return [dtokens, *sums]

    def _run(self, segment: Segment, states: States, with_graph: bool) -> Run:
        tokens = _part(self.tokens, segment.tokens).detach().requires_grad_(with_graph and self.trains_tokens)
        entering = {key: state.detach().requires_grad_(with_graph) for key, state in states.items()}
        leaving: States = {}
        segment.entering, segment.leaving, segment.has_graph = entering, leaving, with_graph
        try:
            with torch.set_grad_enabled(with_graph), torch.autocast(*self.autocast), checkpointed(self.layers):
                results = self.function(segment, tokens)
        finally:
            # The graph holds the segment, which must not hold the graph in turn.
            segment.leaving, segment.entering = None, entering if with_graph else {}
        return Run(tokens, results, entering, leaving)


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, sweep: Sweep, tokens: Tensor, *parameters: Tensor) -> tuple[Tensor, ...]:
        # Saved only so that autograd notices a change to any of them.
        ctx.save_for_backward(tokens, *parameters)
        ctx.sweep = sweep
        return tuple(sweep.forward())

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        ctx.saved_tensors  # noqa: B018
        try:
            with turn(ctx.sweep.layers):
                return None, *ctx.sweep.backward(gradients)
        finally:
            ctx.sweep.waiting.clear()
            ctx.sweep.store = ctx.sweep.shards = None


def sweep(
    model: nn.Module,
    layers: nn.ModuleList,
    function: SegmentFunction,
    tokens: Tensor,
    plan: StreamPlan,
    shards: Shards | None,
) -> list[Tensor]:
    """The whole call's results, differentiable in `tokens` and in the parameters of `model`."""
    with turn(layers):
        job = Sweep(model, layers, function, tokens, plan, shards)
        if plan.job.mode is not Mode.TRAIN:
            return job.forward()
        sharded = () if shards is None else shards.trained
        return list(_Node.apply(job, tokens, *job.stand_ins.trained.values(), *sharded))


def _empty_total(result: Tensor, length: int) -> Tensor:
    return result.new_zeros((len(result), length, result.shape[2]) if result.dim() else ())


def _part(x: Tensor, tokens: range) -> Tensor:
    return x[:, tokens.start : tokens.stop] if x.dim() else x


def _added(total: Tensor | None, part: Tensor | None) -> Tensor | None:
    if part is None:
        return total
    return part.to(accumulation_dtype(part.dtype), copy=True) if total is None else total.add_(part)
