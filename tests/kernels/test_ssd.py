import itertools

import pytest
import torch

from attention_cases import documents
from cqsa_kernels.ssd import configs, twin
from hf_cqsa import ssd
from oracles import assert_matches, differentiate, in_the_last_row, quadratic_ssd, recurrent_ssd, summed
from probes import peak_bytes

pytestmark = pytest.mark.usefixtures("poisoned")


def scan_inputs(device, dtype, batch=2, length=150, heads=4, head_dim=24, groups=2, state=20):
    """x, B and C are slices of one tensor, as they are in the mixer."""
    widths = [heads * head_dim, groups * state, groups * state]
    x, B, C = torch.randn(batch, length, sum(widths)).to(device, dtype).split(widths, -1)
    small = {
        "dt": torch.rand(batch, length, heads) * 0.2 + 0.01,
        "A": -torch.logspace(-2, 1, heads),
        "D": torch.randn(heads),
        "initial_state": torch.randn(batch, heads, head_dim, state),
    }
    large = {"x": x.unflatten(-1, (heads, -1)), "B": B.unflatten(-1, (groups, -1)), "C": C.unflatten(-1, (groups, -1))}
    return large | {name: value.to(device) for name, value in small.items()}


def check(inputs, dtype):
    assert_matches(ssd, quadratic_ssd, inputs, dtype, exact_reference=recurrent_ssd)


@pytest.mark.kernel
@pytest.mark.parametrize("packed", [False, True])
def test_outputs_states_and_gradients(packed, device, dtype):
    inputs = scan_inputs(device, dtype)
    if packed:
        inputs["seq_idx"] = documents(2, 150).to(device)
        inputs["seq_idx"][0, 64:] += 1  # a document that starts with a chunk
    check(inputs, dtype)


@pytest.mark.kernel
@pytest.mark.parametrize(
    ("heads", "head_dim", "groups", "state"),
    [(3, 16, 1, 16), (2, 80, 2, 64), (9, 64, 1, 128), (1, 256, 1, 256), (18, 16, 3, 24)],
)
def test_shapes(heads, head_dim, groups, state, device, dtype):
    check(scan_inputs(device, dtype, 1, 70, heads, head_dim, groups, state), dtype)


@pytest.mark.kernel
@pytest.mark.parametrize("length", [1, 2, 64, 65])
@pytest.mark.parametrize("optional", [True, False], ids=["all inputs", "bare"])
def test_lengths(length, optional, device):
    inputs = scan_inputs(device, torch.float16, length=length)
    check(inputs if optional else inputs | {"D": None, "initial_state": None}, torch.float16)


@pytest.mark.kernel
@pytest.mark.parametrize("packed", [False, True])
def test_segments_and_slabs(packed, device, monkeypatch):
    monkeypatch.setattr(configs, "MIN_SEGMENT_TOKENS", 64)
    monkeypatch.setattr(twin, "SLAB_ELEMENTS", 20_000)
    inputs = scan_inputs(device, torch.float16, 1, 420, 2, groups=1)
    check(inputs | {"seq_idx": documents(1, 420).to(device)} if packed else inputs, torch.float16)


@pytest.mark.kernel
@pytest.mark.parametrize("rate", [1e-4, 50, 1e4, 1e8])
def test_extreme_decays(rate, device):
    inputs = scan_inputs(device, torch.float16, 1, 100, 2)
    inputs["A"] = torch.full_like(inputs["A"], -rate)
    inputs["dt"] = inputs["dt"] + 0.05
    check(inputs, torch.float16)


@pytest.mark.kernel
def test_slow_decays_after_one_that_forgets_everything(device):
    """Their sums would drown in the large one's."""
    inputs = scan_inputs(device, torch.float16, 1, 100, 2)
    inputs["A"], inputs["dt"] = torch.full_like(inputs["A"], -20), inputs["dt"] / 20
    inputs["dt"][:, 3], inputs["x"][:, 3], inputs["B"][:, 3] = 1e4, 0, 0
    check(inputs | {"D": None, "initial_state": None}, torch.float16)


@pytest.mark.kernel
def test_any_split_gives_the_same_result(device):
    inputs = scan_inputs(device, torch.float32, 1, 200, 2)
    expected, state, outputs = ssd(**inputs), inputs["initial_state"], []
    for start, stop in itertools.pairwise([0, 1, 3, 6, 70, 71, 200]):
        piece = {name: inputs[name][:, start:stop] for name in ("x", "dt", "B", "C")}
        y, state = ssd(**inputs | piece | {"initial_state": state})
        outputs.append(y)
    torch.testing.assert_close((torch.cat(outputs, 1), state), expected, atol=5e-5, rtol=1e-5)


@pytest.mark.kernel
def test_the_first_token_reaches_the_last(device):
    inputs = scan_inputs(device, torch.float32, 1, 260, 1, groups=1) | {"A": torch.tensor([-1e-3], device=device)}
    x = inputs["x"].detach().requires_grad_()
    ssd(**inputs | {"x": x})[0][:, -1].sum().backward()
    decay = (inputs["dt"][0, 1:, 0].sum() * -1e-3).exp()
    expected = decay * inputs["dt"][0, 0, 0] * (inputs["B"][0, 0, 0] @ inputs["C"][0, -1, 0])
    torch.testing.assert_close(x.grad[0, 0, 0], expected.expand(24), atol=1e-6, rtol=1e-4)


def test_the_state_stays_in_fp32(device):
    inputs = scan_inputs(device, torch.bfloat16, 1, 1000, 2)
    inputs["A"] = torch.full_like(inputs["A"], -1e-3)
    state = inputs["initial_state"]
    for t in range(1000):
        piece = {name: inputs[name][:, t : t + 1] for name in ("x", "dt", "B", "C")}
        state = ssd(**inputs | piece | {"initial_state": state})[1]
    exact = recurrent_ssd(**{name: x.double() for name, x in inputs.items()})[1]
    assert state.dtype == torch.float32
    assert (state - exact).norm() < 1e-4 * exact.norm()


@pytest.mark.parametrize("length", [10, 1024, 8192])
def test_memory_is_linear(length, device, monkeypatch):
    monkeypatch.undo()
    inputs = scan_inputs(device, torch.float32, 1, length, 32, 64, 8, 128)
    peak, (y, _) = peak_bytes(lambda: ssd(**inputs), device)
    assert peak < 2 * y.nbytes + 2**27


def test_compiles_as_one_graph(device, monkeypatch):
    monkeypatch.undo()
    inputs = scan_inputs(device, torch.float32, length=70)
    compiled = torch.compile(ssd, fullgraph=True, backend="inductor" if device.type == "cuda" else "aot_eager")
    torch.testing.assert_close(differentiate(compiled, inputs), differentiate(ssd, inputs))


@pytest.mark.gpu
@pytest.mark.parametrize(("batch", "length", "heads"), [(9000, 3, 8), (1, 64 * 66_000, 1)], ids=["heads", "chunks"])
def test_more_programs_than_a_grid_axis_holds(batch, length, heads, monkeypatch):
    monkeypatch.undo()
    inputs = scan_inputs("cuda", torch.float16, batch, length, heads, 16, 1, 16)
    inputs["A"] = torch.full_like(inputs["A"], -5)
    tail = inputs | {name: inputs[name][:, -200:] for name in ("x", "dt", "B", "C")}
    x = inputs["x"].requires_grad_()
    y = ssd(**inputs)[0][:, -3:]
    exact_x = tail["x"].double().requires_grad_()
    exact = recurrent_ssd(**{name: each.double() for name, each in tail.items()} | {"x": exact_x})[0][:, -3:]
    assert (y - exact).norm() < 2**-9 * exact.norm()
    dx, exact_dx = torch.autograd.grad(y.sum(), x)[0][:, -200:], torch.autograd.grad(exact.sum(), exact_x)[0]
    assert (dx - exact_dx).norm() < 2**-9 * exact_dx.norm()


@pytest.mark.gpu
@pytest.mark.parametrize("stride", [2**19, 2**19 + 1], ids=["descriptors", "pointers"])
def test_offsets_beyond_32_bits(stride, monkeypatch):
    monkeypatch.undo()
    inputs = scan_inputs("cuda", torch.bfloat16, 1, 4100, 1, 64, 1, 64)
    wide = torch.empty(1, 4100, 1, stride, dtype=torch.bfloat16, device="cuda")
    views = {name: view.copy_(inputs[name]) for name, view in zip("xBC", wide[..., :192].split(64, -1), strict=True)}
    torch.testing.assert_close(differentiate(ssd, inputs | views), differentiate(ssd, inputs), atol=1e-2, rtol=1e-2)


@pytest.mark.gpu
@pytest.mark.parametrize("state", [64, 128, 256])
def test_the_configurations_of_consumer_cards(state, monkeypatch):
    monkeypatch.setattr(configs, "HOPPER", configs.COMPACT)
    check(scan_inputs("cuda", torch.bfloat16, 1, 150, 2, 64, 1, state), torch.bfloat16)


@pytest.mark.gpu
@pytest.mark.parametrize("state", [64, 128, 256])
def test_the_configurations_for_more_programs_than_processors(state):
    check(scan_inputs("cuda", torch.bfloat16, 5, 70, 64, 64, 1, state), torch.bfloat16)


@pytest.mark.usefixtures("whole_gpu")
def test_a_tensor_beyond_32_bits(device):
    inputs = scan_inputs(device, torch.bfloat16, 1, 150, 4, 64, 1, 16)
    scan = in_the_last_row(ssd, ["x", "dt", "B", "C", "initial_state"])
    assert_matches(scan, quadratic_ssd, inputs, torch.bfloat16, recurrent_ssd)


@pytest.mark.kernel
def test_transposed_inputs_and_a_broadcast_gradient(device):
    inputs = scan_inputs(device, torch.float16, 2, 70, 3, groups=1)
    inputs = {name: x.transpose(0, -1).contiguous().transpose(0, -1) for name, x in inputs.items()}
    assert_matches(summed(ssd), summed(quadratic_ssd), inputs, torch.float16, summed(recurrent_ssd))


def test_no_tokens_keep_the_state():
    inputs = scan_inputs("cpu", torch.float32, length=0)
    y, state = ssd(**inputs)
    assert y.shape == inputs["x"].shape
    assert torch.equal(state, inputs["initial_state"])


@pytest.mark.parametrize("name", ["dt", "A", "C", "D", "initial_state"])
def test_a_wrong_shape_is_named(name):
    inputs = scan_inputs("cpu", torch.float32)
    with pytest.raises(ValueError, match=f"{name} must have shape"):
        ssd(**inputs | {name: inputs[name][..., :-1]})
