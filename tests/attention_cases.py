"""Attention calls at awkward sizes, one for each option."""

import torch


def qkv(device, dtype, batch=2, heads=4, kv_heads=2, queries=83, keys=None, dim=24, value_dim=None):
    """Tokens are outermost in memory, as they are in a model."""
    keys, value_dim = keys or queries, value_dim or dim
    shapes = {"q": (queries, heads, dim), "k": (keys, kv_heads, dim), "v": (keys, kv_heads, value_dim)}
    return {name: torch.randn(batch, *shape).to(device, dtype).transpose(1, 2) for name, shape in shapes.items()}


def documents(batch, tokens):
    """Boundaries anywhere, and a document of one token in each row."""
    starts = torch.rand(batch, tokens) < 3 / tokens
    starts[:, tokens // 3 : tokens // 3 + 2] = True
    return starts.cumsum(1)


def key_padding(n):
    real = torch.ones(2, 1, 1, n, dtype=torch.bool)
    real[0, ..., : n // 2] = real[1, ..., n // 4 : n // 3] = real[1, ..., -3:] = False
    return real


def dense_mask(n):
    allowed = torch.rand(2, 1, n, n) < 0.7
    allowed[:, :, 5] = allowed[0, :, : n * 4 // 5, : n * 4 // 5] = False
    return allowed


OPTIONS = {
    "full": lambda n, dtype: {},
    "causal": lambda n, dtype: {"is_causal": True},
    "scale": lambda n, dtype: {"is_causal": True, "scale": -0.3},
    "window": lambda n, dtype: {"is_causal": True, "window": n // 5},
    "two-sided window": lambda n, dtype: {"window": n // 4},
    "packed": lambda n, dtype: {"is_causal": True, "seq_idx": documents(2, n)},
    "packed encoder": lambda n, dtype: {"seq_idx": documents(2, n)},
    "padding": lambda n, dtype: {"is_causal": True, "attn_mask": key_padding(n)},
    "dense mask": lambda n, dtype: {"attn_mask": dense_mask(n)},
    "bias": lambda n, dtype: {"attn_mask": torch.randn(4, n, n).to(dtype)},
    "masking bias": lambda n, dtype: {"attn_mask": torch.randn(n, n).masked_fill(~dense_mask(n), -torch.inf).to(dtype)},
    "softcap": lambda n, dtype: {"is_causal": True, "softcap": 1.5},
    "sinks": lambda n, dtype: {"is_causal": True, "attn_mask": key_padding(n), "sinks": torch.randn(4).to(dtype)},
}


def case(name, device, dtype, tokens=83, **shape):
    options = OPTIONS[name](tokens, dtype)
    moved = {key: value.to(device) if torch.is_tensor(value) else value for key, value in options.items()}
    return qkv(device, dtype, queries=tokens, **shape) | moved
