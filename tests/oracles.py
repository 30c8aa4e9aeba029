"""References written straight from the definitions, and the rule by which results are judged."""

import torch

# A result may be this many times as far from fp64 as plain PyTorch in the same dtype.
OUTPUT_FACTOR, GRADIENT_FACTOR = 2, 3
# Relative to the result's scale. Tensor cores compute an fp32 product as three tf32 ones, which drops two bits.
FLOORS = {torch.float64: 1e-14, torch.float32: 2**-20, torch.float16: 2**-11, torch.bfloat16: 2**-8}


def assert_accurate(actual, plain, exact, dtype, factor, name="result"):
    assert actual.shape == exact.shape, name
    assert actual.isfinite().all(), f"{name} is not finite"
    actual, plain, exact = (x.detach().double().cpu() for x in (actual, plain, exact))
    for norm in (torch.inf, 2):
        error, allowed, scale = (torch.linalg.vector_norm(x, norm) for x in (actual - exact, plain - exact, exact))
        limit = factor * allowed + FLOORS[dtype] * scale
        assert error <= limit, f"{name}: error {error:.3g} exceeds {limit:.3g} in norm {norm}; scale {scale:.3g}"


def differentiate(function, inputs, cast=lambda x: x):
    """The outputs of function(**inputs), and the gradient of a fixed random projection by each floating input."""
    leaves = {
        name: cast(x).detach().requires_grad_() if torch.is_tensor(x) and x.is_floating_point() else x
        for name, x in inputs.items()
    }
    outputs = function(**leaves)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    generator = torch.Generator().manual_seed(1)
    # Values that bf16 holds exactly, so that every dtype is given the same ones.
    weights = [(torch.randn(x.shape, generator=generator) * 16).round().div(16).to(x) for x in outputs]
    trained = {name: x for name, x in leaves.items() if torch.is_tensor(x) and x.requires_grad}
    gradients = torch.autograd.grad(outputs, list(trained.values()), weights, materialize_grads=True)
    return outputs, dict(zip(trained, gradients, strict=True))


def assert_matches(function, reference, inputs, dtype, exact_reference=None):
    """Judge every output and gradient of `function`."""
    actual, plain = differentiate(function, inputs), differentiate(reference, inputs)
    exact = differentiate(exact_reference or reference, inputs, torch.Tensor.double)
    for index, triple in enumerate(zip(actual[0], plain[0], exact[0], strict=True)):
        assert_accurate(*triple, dtype, OUTPUT_FACTOR, f"output {index}")
    for name in exact[1]:
        assert_accurate(actual[1][name], plain[1][name], exact[1][name], dtype, GRADIENT_FACTOR, f"d{name}")


def in_the_last_row(function, batched):
    """`function` on copies of a batch of one, so many on a GPU that the first of `batched` passes 2^31 elements."""

    def run(**inputs):
        first = inputs[batched[0]]
        rows = 2**31 // first.numel() + 2 if first.is_cuda else 3
        copies = {name: inputs[name].expand(rows, *inputs[name].shape[1:]).contiguous() for name in batched}
        outputs = function(**inputs | copies)
        return tuple(each[-1:] for each in outputs) if isinstance(outputs, tuple) else outputs[-1:]

    return run


def summed(function):
    """Its outputs then get gradients whose strides are all 0."""

    def run(**inputs):
        outputs = function(**inputs)
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        return tuple(_Broadcast.apply(each) for each in outputs)

    return run


class _Broadcast(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient.new_ones(()).expand_as(gradient)


def naive_attention(
    q,
    k,
    v,
    attn_mask=None,
    is_causal=False,
    scale=None,
    query_offset=0,
    window=None,
    seq_idx=None,
    softcap=None,
    sinks=None,
    keep=None,
):
    """With every score in memory. `keep` multiplies the weights, as dropout does."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    if softcap is not None:
        scores = (scores / softcap).tanh() * softcap
    distance = torch.arange(q.shape[2], device=q.device)[:, None] + query_offset - torch.arange(k.shape[2]).to(q.device)
    visible = torch.ones_like(distance, dtype=torch.bool)
    if is_causal:
        visible = visible & (distance >= 0)
    if window is not None:
        visible = visible & (distance.abs() < window)
    if seq_idx is not None:
        visible = visible & (seq_idx[:, None, :, None] == seq_idx[:, None, None, :])
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        visible = visible & attn_mask
    elif attn_mask is not None:
        scores, visible = scores + attn_mask, visible & (attn_mask > -1e38)
    scores = scores.masked_fill(~visible, -torch.inf)
    # One more key, with no value: the sink, or else the only key of a row that sees none.
    extra = torch.where(visible.any(-1, keepdim=True), -torch.inf, 0.0) if sinks is None else sinks[:, None, None]
    scores = torch.cat([scores, extra.to(scores.dtype).expand(*scores.shape[:3], 1)], -1)
    weights = scores.softmax(-1)[..., :-1]
    return (weights if keep is None else weights * keep.to(weights.dtype)) @ v


def recurrent_ssd(x, dt, A, B, C, D=None, initial_state=None, seq_idx=None):
    """Token by token."""
    B, C = (each.repeat_interleave(x.shape[2] // each.shape[2], 2) for each in (B, C))
    state = x.new_zeros(x.shape[0], *x.shape[2:], B.shape[3]) if initial_state is None else initial_state
    outputs = []
    for t, (x_t, dt_t, B_t, C_t) in enumerate(zip(*(each.unbind(1) for each in (x, dt, B, C)), strict=True)):
        if seq_idx is not None and t > 0:
            state = state * (seq_idx[:, t] == seq_idx[:, t - 1])[:, None, None, None]
        state = state * (dt_t * A).exp()[..., None, None] + (dt_t[..., None] * x_t)[..., None] * B_t[:, :, None]
        outputs.append((state * C_t[:, :, None]).sum(-1) + (0 if D is None else D[:, None] * x_t))
    return torch.stack(outputs, 1), state


def quadratic_ssd(x, dt, A, B, C, D=None, initial_state=None, seq_idx=None):
    """As masked attention, with products in x's dtype and decays in fp32: what plain PyTorch gives in that dtype."""
    B, C = (each.repeat_interleave(x.shape[2] // each.shape[2], 2).transpose(1, 2) for each in (B, C))
    log_decay = (dt * A).transpose(1, 2)
    if seq_idx is not None:
        log_decay = log_decay.masked_fill(seq_idx.diff(prepend=seq_idx[:, :1])[:, None] != 0, -torch.inf)
    decay = log_decay[..., None].expand(*log_decay.shape, x.shape[1]).tril(-1).cumsum(-2).exp().tril()
    written = (x * dt[..., None]).to(x.dtype).transpose(1, 2)
    y = ((C @ B.mT) * decay).to(x.dtype) @ written
    state = ((written * decay[:, :, -1, :, None]).to(x.dtype).mT @ B).to(dt.dtype)
    if initial_state is not None:
        entering = log_decay.cumsum(-1).exp()[..., None]
        y = y + ((C @ initial_state.to(x.dtype).mT) * entering).to(x.dtype)
        state = state + initial_state * entering[:, :, -1:]
    y = y.transpose(1, 2)
    return y if D is None else y + D[:, None].to(x.dtype) * x, state
