import pytest
import torch
from torch.nn import functional

from cqsa_kernels import vector
from oracles import OUTPUT_FACTOR, assert_accurate

pytestmark = [pytest.mark.kernel, pytest.mark.usefixtures("poisoned")]


@pytest.mark.parametrize(("rows", "width"), [(1, 3), (37, 576), (10, 5001)])
@pytest.mark.parametrize(("batch", "biased"), [(1, False), (1, True), (3, True)])
def test_linear(rows, width, batch, biased, device, dtype):
    inputs = [torch.randn(shape).to(device, dtype) for shape in ((batch, 1, width), (rows, width), (rows,))][
        : 2 + biased
    ]
    exact = functional.linear(*(x.double() for x in inputs))
    assert_accurate(vector.linear(*inputs), functional.linear(*inputs), exact, dtype, OUTPUT_FACTOR)


@pytest.mark.parametrize("width", [3, 576, 5001])
def test_rms_norm(width, device, dtype):
    x, weight = (torch.randn(shape).to(device, dtype) for shape in ((3, 1, width), (width,)))
    plain, exact = (functional.rms_norm(x.to(kind), [width], weight.to(kind), 0.1) for kind in (dtype, torch.float64))
    assert_accurate(vector.rms_norm(x, [width], weight, 0.1), plain, exact, dtype, OUTPUT_FACTOR)
