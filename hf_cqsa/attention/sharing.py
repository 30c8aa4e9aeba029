"""One call on several ranks. Each holds all inputs and runs its share of the tasks; then they merge their results."""

import zlib
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from cqsa_kernels.attention import tile_ops
from cqsa_kernels.dispatch import accumulation_dtype, ceil_div
from hf_cqsa.attention import executor, memory
from hf_cqsa.attention.call import Call
from hf_cqsa.attention.executor import Gradients
from hf_cqsa.attention.mask import without_hidden_tiles
from hf_cqsa.attention.planner import PassPlan
from hf_cqsa.attention.schedule import Task, deal, regions
from hf_cqsa.attention.staging import cut
from hf_cqsa.ranks.agreement import require_same, together

Result = TypeVar("Result")
SAMPLES = 256
# Copies of one tensor may have been rounded differently on their way here.
SAMPLE_TOLERANCE = 0.05
SAME_CALL = "With group=, every rank passes the same whole inputs and options."


def agreed_call(group: ProcessGroup, describe: Callable[[], Call], device: torch.device) -> Call:
    """The call that `describe` checks, if it is the same on every rank. All take the first rank's dropout."""
    with together("attention", group, device=device) as offers:
        call = describe()
        rule, tensors = call.rule, _tensors(call)
        samples = {f"the values of {name}": _sample(x) for name, x in tensors.items() if x is not None}
        offers.append((_description(call), samples, None if rule.seeds is None else rule.seeds.tolist()))
    descriptions, all_samples, seeds = zip(*offers, strict=True)
    require_same(descriptions, SAME_CALL)
    require_same(all_samples, SAME_CALL, _close)
    return call if rule.seeds is None else call._replace(rule=rule._replace(seeds=rule.seeds.new_tensor(seeds[0])))


def check_gradient(call: Call, dout: Tensor) -> None:
    with together("attention's backward pass", _group(call), device=call.device) as offers:
        offers.append({"the gradient of the output": _sample(dout)})
    require_same(offers, "With group=, every rank computes the same loss from the whole output.", _close)


def forward(call: Call, plan: PassPlan, out: Tensor | None) -> tuple[PassPlan, tuple[Tensor, Tensor | None]]:
    """The plan that all ranks have followed, and the results of this rank's tasks."""

    def run(plan: PassPlan, tasks: list[Task], _: list[Task]) -> tuple[Tensor, Tensor | None]:
        return executor.forward(call if _group(call).rank() == 0 else call._replace(sinks=None), plan, out, tasks)

    return _run_share(call, plan, run)


def backward(call: Call, plan: PassPlan, out: Tensor, lse: Tensor, dout: Tensor) -> tuple[PassPlan, Gradients]:
    """See `forward`."""
    return _run_share(call, plan, lambda plan, *tasks: executor.backward(call, plan, out, lse, dout, *tasks))


def merge(call: Call, plan: PassPlan, out: Tensor, lse: Tensor) -> None:
    """Make `out` and `lse` those of all ranks' tasks, a chunk of queries at a time."""
    for region in regions(plan.work, plan.split)[0]:
        _merge_chunk(_group(call), call.device, cut(out, region), cut(lse, region))


def add_up(call: Call, plan: PassPlan, gradients: Gradients) -> Gradients:
    """Sum all ranks' gradients in fp32, a chunk at a time."""
    queries, keys = regions(plan.work, plan.split)
    parts = [cut(gradients.q, region) for region in queries]
    parts += [cut(x, region) for x in (gradients.k, gradients.v) for region in keys]
    extras = [None if x is None else x.contiguous() for x in gradients[3:]]
    chunk = memory.merged_elements(plan.work, plan.split)
    parts += [part for x in extras if x is not None for part in x.view(-1).split(chunk)]
    for part in parts:
        total = part.to(call.device, accumulation_dtype(part.dtype)).contiguous()
        dist.all_reduce(total, group=_group(call))
        part.copy_(total)
        del total
    return Gradients(*gradients[:3], *extras)


def _run_share(
    call: Call, plan: PassPlan, run: Callable[[PassPlan, list[Task], list[Task]], Result]
) -> tuple[PassPlan, Result]:
    """`run` takes the common plan, this rank's tasks, and those of the ranks before it."""
    group = _group(call)
    # Without a budget each rank has planned for its own free memory.
    with together("attention's plan", group, device=call.device) as offers:
        offers.append((plan.peak_device_bytes, plan.split))
    plan = PassPlan(plan.work, min(offers, key=lambda offer: offer[0])[1])
    with together("attention's tasks", group, device=call.device):
        shares = deal(without_hidden_tiles(list(plan.tasks()), call.rule.spans), plan.work)
        result = run(plan, shares[group.rank()], [task for share in shares[: group.rank()] for task in share])
    return plan, result


def _merge_chunk(group: ProcessGroup, device: torch.device, out: Tensor, lse: Tensor) -> None:
    """Each rank merges some of the rows, and all get the same bits."""
    ranks, rows = group.size(), lse.numel()

    def from_all(x: Tensor) -> Tensor:
        """[1, ranks, 1, this rank's rows, ...]: the merge's parts, for one batch row and one head."""
        sent = torch.zeros(ranks, 1, ceil_div(rows, ranks), *x.shape[3:], dtype=x.dtype, device=device)
        sent.flatten(0, 2)[:rows].view(x.shape).copy_(x)
        received = torch.empty_like(sent)
        dist.all_to_all_single(received, sent, group=group)
        return received[None]

    parts = from_all(out), from_all(lse)
    merged = [torch.empty_like(each[:, 0]) for each in parts]
    tile_ops(merged[0], merged[0]).merge(*parts, *merged, False)
    for result, mine, buffer in zip((out, lse), merged, parts, strict=True):
        dist.all_gather(list(buffer[0]), mine[0], group)
        result.copy_(buffer.flatten(0, 3)[:rows].view(result.shape))


def _group(call: Call) -> ProcessGroup:
    assert isinstance(call.group, ProcessGroup)
    return call.group


def _tensors(call: Call) -> dict[str, Tensor | None]:
    mask = call.rule.bias if call.rule.allowed is None else call.rule.allowed
    return {"q": call.q, "k": call.k, "v": call.v, "attn_mask": mask, "sinks": call.sinks}


def _description(call: Call) -> dict[str, Any]:
    rule, tensors = call.rule, _tensors(call)
    return {f"the shape of {name}": None if x is None else tuple(x.shape) for name, x in tensors.items()} | {
        "the dtype": call.q.dtype,
        "where the inputs live and are computed": (call.q.device.type, call.device.type),
        "is_causal, window or query_offset": (rule.lower, rule.upper),
        "the checksum of seq_idx": None if rule.spans is None else zlib.crc32(rule.spans.cpu().numpy().tobytes()),
        # A wider sum would copy the mask.
        "the checksum of attn_mask": None
        if rule.allowed is None
        else int(rule.allowed.view(torch.uint8).sum(dtype=torch.uint8)),
        "scale": rule.scale,
        "softcap": rule.softcap,
        "dropout_p": rule.dropout_p,
        "memory_budget or the schedule": call.limits,
        "which gradients are needed": (call.differentiable, call.bias_needs_grad),
    }


def _sample(x: Tensor) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    places = torch.randint(max(x.numel(), 1), (min(SAMPLES, x.numel()),), generator=generator, device="cpu")
    return x.detach().take(places.to(x.device)).cpu().double().nan_to_num(0, 0, 0)


def _close(a: Tensor, b: Tensor) -> bool:
    return bool((a - b).norm() <= SAMPLE_TOLERANCE * a.norm())
