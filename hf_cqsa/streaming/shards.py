"""A streamed call on weights that FSDP2 has sharded.

FSDP's hooks expect each layer to run once a step, and every rank to run it. So the call gathers a layer itself whenever
a segment needs it, and sums its shard of the gradients, which the sharded parameters then receive once.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from cqsa_kernels.dispatch import accumulation_dtype
from hf_cqsa.modules import is_sharded, overridden, swapped
from hf_cqsa.ranks import fsdp
from hf_cqsa.streaming.timetable import Rounds, Timetable


class ShardedWeights:
    """The sharded parameters of some modules, which are gathered together."""

    def __init__(self, modules: Iterable[nn.Module], device: torch.device) -> None:
        modules, self.device = list(modules), device
        self.units: list[Any] = [module for module in modules if fsdp.is_unit(module)]
        for unit in self.units:
            unit.reshard()
        # Tied parameters have several slots.
        self.slots: dict[Any, list[tuple[dict[str, Any], str]]] = {}
        for module in modules:
            for name, weight in module._parameters.items():
                if weight is not None and is_sharded(weight):
                    self.slots.setdefault(weight, []).append((module._parameters, name))
        self.trains = [weight.requires_grad for weight in self.slots]
        self.trained = [weight for weight in self.slots if weight.requires_grad]
        self.sums: list[Tensor] = []

    def gather(self) -> list[Tensor]:
        """Copies, since FSDP frees its own under whatever still refers to them."""
        for unit in self.units:
            unit.unshard()
        whole = [store[name].detach().clone() for (store, name), *_ in self.slots.values()]
        for unit in self.units:
            unit.reshard()
        if any(map(is_sharded, whole)):
            raise ValueError("Streaming takes weights that FSDP2 alone has sharded. Leave out tensor parallelism.")
        return whole

    def reduce(self, gradients: Iterable[Tensor | None] | None) -> None:
        """Add every rank's gradients of the trained parameters to this rank's sums. None stands for zeros."""
        from torch.distributed.tensor import DTensor, Partial  # not in every build of PyTorch

        parts: list[Tensor] = []
        for weight, gradient in zip(self.trained, gradients or [None] * len(self.trained), strict=True):
            dtype, mesh = accumulation_dtype(weight.dtype), weight.device_mesh
            whole = torch.zeros(weight.shape, dtype=dtype, device=self.device) if gradient is None else gradient
            unsummed = DTensor.from_local(whole.to(dtype).contiguous(), mesh, [Partial()] * mesh.ndim)
            parts.append(unsummed.redistribute(placements=weight.placements))
        self.sums = [total.add_(part) for total, part in zip(self.sums, parts, strict=True)] if self.sums else parts

    def take_gradients(self) -> list[Tensor]:
        """The means over the ranks, as FSDP would give them."""
        divisor = next(filter(None, map(fsdp.gradient_divisor, self.units)), None)
        sums, self.sums = self.sums, []
        return [
            (total / (divisor or weight.device_mesh.size())).to(weight.device, weight.dtype)
            for weight, total in zip(self.trained, sums, strict=True)
        ]

    @contextlib.contextmanager
    def replaced_by(self, whole: Iterable[Tensor]) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for unit in self.units:
                stack.enter_context(fsdp.only_casting(unit))
            for slots, weight in zip(self.slots.values(), whole, strict=True):
                for store, name in slots:
                    stack.enter_context(swapped(store, {name: weight}))
            yield


class Shards:
    """The weights outside the layers are gathered once, because the loss uses the head any number of times."""

    def __init__(self, model: nn.Module, backbone: Any, rounds: Rounds, device: torch.device) -> None:
        self.backbone, self.rounds = backbone, rounds
        self.layers = [ShardedWeights(layer.modules(), device) for layer in backbone.layers]
        # FSDP's hooks have gathered the weights of the two modules whose forward is running, and will reduce them.
        self.running: list[Any] = [module for module in dict.fromkeys((model, backbone)) if fsdp.is_unit(module)]
        elsewhere = {*self.running, *backbone.layers.modules()}
        self.rest = ShardedWeights((module for module in model.modules() if module not in elsewhere), device)
        self.whole_rest = [x.requires_grad_(on) for x, on in zip(self.rest.gather(), self.rest.trains, strict=True)]
        # Autograd runs only what leads to a tensor that it is asked about, so every gathered layer leads to this one.
        self.anchor = torch.zeros((), device=device, requires_grad=True)
        self.leaves = [self.anchor, *(weight for weight in self.whole_rest if weight.requires_grad)]
        self.trained = [weight for each in (self.rest, *self.layers) for weight in each.trained]
        self.timetable: Timetable

    @contextlib.contextmanager
    def sweeping(self, backward: bool = False) -> Iterator[None]:
        self.timetable = Timetable(self.layers, self.rounds, backward)
        with contextlib.ExitStack() as stack:
            for unit in self.running:
                unit.unshard()  # the loss bypasses the backbone's output, whose hook would do this
                stack.enter_context(fsdp.only_casting(unit))
            stack.enter_context(self.rest.replaced_by(self.whole_rest))
            for layer, weights in zip(self.backbone.layers, self.layers, strict=True):
                if fsdp.is_unit(layer):
                    stack.enter_context(fsdp.only_casting(layer))
                inner = fsdp.unwrapped(layer)
                forward = partial(self._run, weights, layer.forward if inner is layer else inner)
                stack.enter_context(overridden(layer, forward=forward))
            yield
        self.timetable.finish()

    def gradients(self, of_leaves: list[Tensor | None]) -> list[Tensor]:
        """Those of `trained`, after the backward sweep."""
        self.rest.reduce(of_leaves[1:])
        return [gradient for each in (self.rest, *self.layers) for gradient in each.take_gradients()]

    @torch.no_grad()
    def lead_up_to_the_head(self) -> torch.dtype:
        """The head may share a unit with the embeddings and the last norm, which FSDP then expects to have run.

        Returns the dtype in which the head gets its input.
        """
        token = torch.zeros(1, 1, dtype=torch.long, device=self.anchor.device)
        return self.backbone.norm(self.backbone.get_input_embeddings()(token)).dtype

    def _run(self, weights: ShardedWeights, forward: Callable, *args: Any, **kwargs: Any) -> Any:
        with weights.replaced_by(_Gathered.apply(self.anchor, self, weights)):
            return forward(*args, **kwargs)


class _Gathered(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Tensor, shards: Shards, weights: ShardedWeights) -> tuple[Tensor, ...]:
        whole = shards.timetable.gather(weights)
        ctx.shards, ctx.weights = shards, weights
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(x for x, on in zip(whole, weights.trains, strict=True) if not on))
        return tuple(whole)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[None, None, None]:
        trained = tuple(x for x, on in zip(gradients, ctx.weights.trains, strict=True) if on)
        ctx.shards.timetable.reduce(ctx.weights, trained)
        return None, None, None
