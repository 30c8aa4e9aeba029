import pytest
import torch
from torch.nn.functional import kl_div

from cqsa_kernels.divergence import divergence
from oracles import GRADIENT_FACTOR, OUTPUT_FACTOR, assert_accurate

pytestmark = [pytest.mark.kernel, pytest.mark.usefixtures("poisoned")]


def by_autograd(logits, target):
    logits = logits.clone().requires_grad_()
    rows = kl_div(logits.log_softmax(-1), target.log_softmax(-1), reduction="none", log_target=True).sum(-1)
    return rows, torch.autograd.grad(rows.sum(), logits)[0]


@pytest.mark.parametrize(("width", "scale", "offset"), [(7, 1, 0), (97, 40, -500), (9001, 3, 200)])
def test_the_divergence_and_its_gradient(width, scale, offset, device, dtype):
    logits, target = (torch.randn(2, 5, width) * scale + offset).to(device, dtype)
    plain, exact, kept = by_autograd(logits, target), by_autograd(logits.double(), target.double()), logits.clone()
    rows = divergence(logits, target)
    assert torch.equal(logits, kept)
    assert_accurate(rows, plain[0], exact[0], dtype, OUTPUT_FACTOR)
    torch.testing.assert_close(divergence(logits, target, leave_gradient=True), rows)
    assert_accurate(logits, plain[1], exact[1], dtype, GRADIENT_FACTOR)


def test_equal_logits_do_not_diverge_and_broken_ones_show(device):
    logits = torch.randn(2, 5000, device=device) * 9
    logits[1, 4500] = torch.nan
    equal, broken = divergence(logits, logits)
    assert equal == 0 and broken.isnan()
