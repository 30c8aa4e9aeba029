"""PyTorch's own fused attention, for the plain work on which it beats the chunk kernel. Its private ops live here."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_cudnn_attention, can_use_flash_attention
from torch.nn.functional import scaled_dot_product_attention

from cqsa_kernels.attention.configs import LONGEST_SUM
from cqsa_kernels.attention.rule import ScoreRule
from cqsa_kernels.dispatch import INTERPRETED, hardware
from hf_cqsa.attention.layout import is_token_major, laid_out
from hf_cqsa.attention.workload import Workload

HALF_DTYPES = (torch.float16, torch.bfloat16)
# cuDNN takes up to 90 ms to plan a new shape. Below this length it gets only round lengths, of which there are few.
CUDNN_TOKENS, CUDNN_ROUND_TOKENS = 4096, 256
# Up to this head size the chunk kernel has the faster forward pass.
KERNEL_WINS_DIM = 64
# Calls with fewer multiply-adds in q.k end before Python could launch a Triton kernel.
LAUNCH_BOUND_PRODUCTS = 2**34
# A larger workspace goes through the planner, which can recover from running out of memory in the backward pass.
DIRECT_GPU_BYTES = 2**30
CUDNN_SLACK, FLASH_SLACK, CPU_THREAD_BYTES = 2**21, 2**25, 2**22


def plain_causality(rule: ScoreRule, n_queries: int, n_keys: int) -> bool | None:
    """True if the rule is a square causal mask, False if it is no mask, None if PyTorch's kernels cannot take it."""
    if not is_plain(rule) or rule.lower > 1 - n_queries:
        return None
    if rule.upper >= n_keys - 1:
        return False
    return True if rule.upper == 0 and n_queries == n_keys else None


def is_plain(rule: ScoreRule) -> bool:
    return rule.scale > 0 and rule.spans is rule.allowed is rule.bias is rule.softcap is rule.seeds is None


def attend_directly(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool,
    scale: float | None,
    budget: int | None,
    mask: Callable[[], Tensor] | None = None,
) -> Tensor | None:
    """A whole call with PyTorch's autograd and none of ours, if that is the fastest way and surely fits.

    On a GPU the inputs need only have four axes: PyTorch's own checks turn down whatever else is wrong.
    On a CPU, `mask` may build a mask; it is called only if the rest fits.
    """
    (batch, heads, n_queries, dim), key_shape = q.shape, k.shape
    n_keys, elements = key_shape[2], batch * heads * n_queries * dim
    matching = key_shape == v.shape and key_shape[0] == batch and key_shape[3] == dim
    if INTERPRETED or not matching or (causal and n_queries != n_keys) or not (elements and n_keys):
        return None
    trains = (q.requires_grad or k.requires_grad or v.requires_grad) and torch.is_grad_enabled()
    # Gradients in fp32, with K and V repeated for each head, and padded copies: more than any route here takes.
    workspace = 20 * elements + 12 * batch * heads * n_keys * dim if trains else 12 * elements
    if not q.is_cuda:
        fused = q.is_cpu and q.stride(3) == k.stride(3) == v.stride(3) == 1 and torch.backends.cuda.flash_sdp_enabled()
        if fused and (budget is None or workspace + CPU_THREAD_BYTES * torch.get_num_threads() <= budget):
            return _on_cpu(q, k, v, None if mask is None else mask(), causal, scale)
        return None
    room = DIRECT_GPU_BYTES if budget is None else min(DIRECT_GPU_BYTES, budget)
    if workspace + FLASH_SLACK > room or n_keys > LONGEST_SUM:
        return None
    products, padding = elements * n_keys, -n_queries % CUDNN_ROUND_TOKENS
    as_it_is = (n_queries >= CUDNN_TOKENS and n_keys >= CUDNN_TOKENS) or (n_queries == n_keys and not padding)
    # cuDNN's backward pass gains more than padding costs, and under a causal mask no query sees the padding.
    pads = trains and causal and products >= LAUNCH_BOUND_PRODUCTS // 4 and n_queries > 2 * CUDNN_ROUND_TOKENS
    if (as_it_is or pads) and cudnn_accepts(q, k, v, causal):
        if not as_it_is:
            q, k, v = (torch.cat([x, x.new_zeros(*x.shape[:2], padding, dim)], 2) for x in (q, k, v))
        out = torch._scaled_dot_product_cudnn_attention(q, k, v, None, True, 0.0, causal, scale=scale)[0]
        return out if as_it_is else out[:, :, :n_queries]
    launch_bound = products < LAUNCH_BOUND_PRODUCTS
    if launch_bound and _aligned(q, k, v) and can_use_flash_attention(SDPAParams(q, k, v, None, 0.0, causal, True)):
        return torch._scaled_dot_product_flash_attention(q, k, v, 0.0, causal, scale=scale)[0]
    return None


def _on_cpu(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float | None) -> Tensor:
    (batch, heads, n_queries, dim), kv_heads = q.shape, k.shape[1]
    if n_queries > 1 or heads == kv_heads or (mask is not None and mask.shape[1] > 1):
        return scaled_dot_product_attention(q, k, v, mask, is_causal=causal, scale=scale, enable_gqa=True)
    # The heads that share K and V pass as its queries, so that it is read once, and by a matrix product.
    out = scaled_dot_product_attention(q.view(batch, kv_heads, -1, dim), k, v, mask, scale=scale)
    return out.reshape(batch, heads, 1, dim)


def takes_tiles(work: Workload, n_queries: int, n_keys: int) -> bool:
    """Whether tiles of this size go to cuDNN, where their own mask is plain."""
    if work.dim <= KERNEL_WINS_DIM and not work.backward:
        return False
    shaped = work.dim == work.value_dim <= 128 and work.dim % 8 == 0 and min(n_queries, n_keys) >= CUDNN_TOKENS
    return shaped and work.plain and work.dtype in HALF_DTYPES and _has_fast_cudnn(work.device)


def cudnn_accepts(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> bool:
    if not _has_fast_cudnn(q.device) or torch.are_deterministic_algorithms_enabled() or not _aligned(q, k, v):
        return False
    return can_use_cudnn_attention(SDPAParams(q, k, v, None, 0.0, causal, True))


def cudnn_tensors(work: Workload, heads: int, kv_heads: int, queries: int, keys: int, whole: bool) -> list[int]:
    """What cuDNN allocates for a tile. The gradients of a whole call are the caller's, and do not count."""
    q_bytes, kv_bytes = 2 * heads * queries * work.dim, 2 * kv_heads * keys * work.dim
    lse_bytes = 4 * heads * queries
    if not work.backward:
        return [CUDNN_SLACK, lse_bytes, q_bytes]
    repeated = 2 * kv_bytes * heads // kv_heads if heads > kv_heads else 0
    # dq in fp32, dk and dv for each query head, and out and dout in the layout of q.
    workspace = [CUDNN_SLACK + 2 * q_bytes + repeated + lse_bytes, q_bytes, q_bytes, lse_bytes]
    return workspace if whole else [*workspace, q_bytes, kv_bytes, kv_bytes]


def cudnn_forward(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> tuple[Tensor, Tensor]:
    out, lse, *_ = torch._scaled_dot_product_cudnn_attention(q, k, v, None, True, 0.0, causal, scale=scale)
    return out, lse.view(q.shape[:3])


def cudnn_backward(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, dout: Tensor, causal: bool, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    # PyTorch looks its cuDNN plan up by the strides of q, k and v, so those of out and dout must follow from them.
    out, dout = laid_out(out, is_token_major(q)), laid_out(dout, is_token_major(q))
    no_seed = torch.empty((), dtype=torch.int64, device=q.device)
    return torch.ops.aten._scaled_dot_product_cudnn_attention_backward.default(
        dout,
        q,
        k,
        v,
        out,
        lse.contiguous()[..., None],
        no_seed,
        no_seed,
        None,
        None,
        None,
        q.shape[2],
        k.shape[2],
        0.0,
        causal,
        scale=scale,
    )


def _has_fast_cudnn(device: torch.device) -> bool:
    return device.type == "cuda" and hardware(device).generation >= 9


def _aligned(*tensors: Tensor) -> bool:
    """Both libraries load 16 bytes at a time, and PyTorch does not check that they can."""
    for x in tensors:
        batch, head, token, _ = x.stride()
        if (batch | head | token) % 8 or x.data_ptr() % 16 or not (batch and head and token):
            return False
    return tensors[0].shape[3] % 8 == 0
