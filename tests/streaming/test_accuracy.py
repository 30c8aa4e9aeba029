"""The sweep alone, in bf16. In a whole model, the layers' own rounding would hide that of its sums."""

import pytest
import torch
from torch import nn

from hf_cqsa.attention.attend import make_call
from hf_cqsa.attention.mask import Mask
from hf_cqsa.attention.planner import Limits
from hf_cqsa.streaming.planner import Job, Mode, StreamPlan
from hf_cqsa.streaming.sweep import sweep

TOKENS, DIM = 192, 64


def results(tokens, dout, pieces):
    """Of causal attention plus a bias: the output, and the gradients of q, k, v and the bias."""

    def attend(segment, qkv):
        call = make_call(*qkv[:, None].split(DIM, -1), Mask(upper=0), Limits(), qkv.device)
        return [segment.attend(0, call)[:, 0] + model["bias"]]

    model, tokens = nn.ParameterDict({"bias": tokens.new_zeros(DIM)}), tokens.detach().requires_grad_()
    plan = StreamPlan(Job(None, Mode.TRAIN, 1, TOKENS), TOKENS // pieces, 1, TOKENS // 2, 1, 0, 0, 0)
    (out,) = sweep(model, nn.ModuleList(), attend, tokens, plan, None)
    dtokens, dbias = torch.autograd.grad(out, [tokens, model["bias"]], dout.to(out))
    return out, *dtokens.split(DIM, -1), dbias


@pytest.mark.parametrize(
    ("device", "pieces"),
    [("cpu", 4), ("cpu", 24), *(pytest.param("cuda", n, marks=pytest.mark.gpu) for n in (4, 16, 64))],
    indirect=["device"],
)
def test_error_does_not_grow_with_the_segments(pieces, device):
    tokens, dout = torch.randn(1, TOKENS, 4 * DIM).to(device, torch.bfloat16).split([3 * DIM, DIM], -1)
    runs = results(tokens, dout, pieces), results(tokens, dout, 1), results(tokens.double(), dout, 1)
    for name, streamed, whole, exact in zip(("out", "dq", "dk", "dv", "dbias"), *runs, strict=True):
        # Each part is rounded once before the sum is, which alone gives a factor of 1.4.
        assert (streamed - exact).norm() < 2 * (whole - exact).norm(), name
