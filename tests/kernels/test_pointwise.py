import pytest
import torch
from torch.nn.functional import silu
from transformers.models.gpt_neox.modeling_gpt_neox import apply_rotary_pos_emb

from cqsa_kernels.pointwise import rotate, swiglu
from oracles import assert_matches, in_the_last_row

pytestmark = [pytest.mark.kernel, pytest.mark.usefixtures("poisoned")]


@pytest.mark.parametrize("shape", [(1, 1, 7), (3, 50, 40)])
def test_swiglu(shape, device, dtype):
    gate, up = (torch.randn(*shape, 2) * torch.tensor([30, 1])).to(device, dtype).unbind(-1)
    assert_matches(swiglu, lambda gate, up: silu(gate) * up, {"gate": gate, "up": up}, dtype)


@pytest.mark.parametrize(
    ("heads", "dim", "width", "angle_rows"), [(3, 24, 24, 1), (21, 128, 128, 2), (21, 128, 64, 1), (3, 24, 6, 2)]
)
def test_rotation_is_transformers(heads, dim, width, angle_rows, device, dtype):
    q, k = torch.randn(2, 5, heads + heads // 3, dim).to(device, dtype).split([heads, heads // 3], 2)
    angles = (torch.rand(angle_rows, 5, width // 2) * 7).repeat(1, 1, 2)
    cos, sin = (x.to(device, dtype) for x in (angles.cos(), angles.sin()))
    assert_matches(
        lambda q, k: rotate(q, k, cos, sin),
        lambda q, k: apply_rotary_pos_emb(q, k, cos, sin, unsqueeze_dim=2),
        {"q": q, "k": k},
        dtype,
    )


@pytest.mark.usefixtures("whole_gpu")
def test_a_tensor_beyond_32_bits(device):
    gate, up = torch.randn(2, 1, 50, 40).to(device, torch.float16)
    function = in_the_last_row(swiglu, ["gate", "up"])
    assert_matches(function, lambda gate, up: silu(gate) * up, {"gate": gate, "up": up}, torch.float16)
