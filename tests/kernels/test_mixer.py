import pytest
import torch
from torch.nn.functional import pad, silu, softplus

from attention_cases import documents
from cqsa_kernels.mixer import Parameters, Shape, mix, step
from oracles import assert_matches, differentiate, in_the_last_row, quadratic_ssd, recurrent_ssd, summed

pytestmark = pytest.mark.usefixtures("poisoned")
SHAPE = Shape(heads=6, head_dim=24, groups=2, state=20, eps=1e-5)


def mixer_inputs(device, dtype, shape=SHAPE, batch=2, length=70, width=4):
    """Groups differ widely in scale, so that a norm across them would show."""
    projected = torch.randn(batch, length, shape.projected)
    projected[..., : shape.inner // shape.groups] *= 0.05
    narrow = {
        "projected": projected,
        "history": torch.randn(batch, width - 1, shape.channels),
        "conv_weight": torch.randn(shape.channels, 1, width) / 2,
        "conv_bias": torch.randn(shape.channels),
        "norm_weight": torch.randn(shape.inner),
    }
    wide = {
        "initial": torch.randn(batch, shape.heads, shape.head_dim, shape.state),
        "dt_bias": torch.linspace(-7, 0, shape.heads),
        "A_log": torch.randn(shape.heads),
        "D": torch.randn(shape.heads),
    }
    return {name: x.to(device, dtype) for name, x in narrow.items()} | {name: x.to(device) for name, x in wide.items()}


def ours(shape):
    def run(projected, history, initial, documents=None, real=None, **parameters):
        return mix(projected, Parameters(**parameters), shape, history, initial, documents, real)

    return run


def by_definition(shape, scan):
    def run(projected, history, initial, documents=None, real=None, **parameters):
        p, width = Parameters(**parameters), parameters["conv_weight"].shape[-1]
        gate, unmixed, dt = shape.split(projected)
        windows = (pad(unmixed, (0, 0, width - 1, 0)) if history is None else torch.cat([history, unmixed], 1)).unfold(
            1, width, 1
        )
        if documents is not None:
            sources = torch.cat([documents[:, :1].expand(-1, width - 1), documents], 1).unfold(1, width, 1)
            windows = windows * (sources == documents[..., None])[:, :, None]
        x, B, C = shape.scan_inputs(silu((windows * p.conv_weight[:, 0]).sum(-1) + p.conv_bias).contiguous())
        dt = softplus(dt + p.dt_bias) * (1 if real is None else real[..., None])
        y, final = scan(x, dt, -p.A_log.exp(), B, C, p.D, initial, documents)
        gated = (y.flatten(2) * silu(gate)).unflatten(-1, (shape.groups, -1))
        return torch.rms_norm(gated, gated.shape[-1:], eps=shape.eps).flatten(2) * p.norm_weight, final

    return run


def check(inputs, dtype, shape=SHAPE, wrap=lambda function: function):
    plain, exact = (wrap(by_definition(shape, scan)) for scan in (quadratic_ssd, recurrent_ssd))
    assert_matches(wrap(ours(shape)), plain, inputs, dtype, exact)


@pytest.mark.kernel
@pytest.mark.parametrize("situation", ["fresh", "continued", "packed and padded"])
def test_outputs_and_gradients(situation, device, dtype):
    inputs = mixer_inputs(device, dtype)
    if situation == "fresh":
        inputs |= {"history": None, "initial": None}
    if situation == "packed and padded":
        inputs |= {
            "documents": documents(2, 70).to(device),
            "real": (torch.arange(70) < torch.tensor([[70], [61]])).to(device),
        }
    check(inputs, dtype)


@pytest.mark.kernel
@pytest.mark.parametrize(
    ("shape", "length", "width"),
    [(Shape(3, 64, 3, 64, 1e-5), 1, 4), (Shape(8, 16, 4, 16, 1e-5), 2, 2), (Shape(2, 80, 1, 128, 1e-5), 33, 5)],
    ids=str,
)
def test_shapes(shape, length, width, device):
    check(mixer_inputs(device, torch.float16, shape, 1, length, width), torch.float16, shape)


@pytest.mark.kernel
@pytest.mark.parametrize(("groups", "width"), [(1, 4), (2, 2), (2, 4), (4, 4)])
def test_steps_continue_a_prefill(groups, width, device):
    shape = SHAPE._replace(heads=4 if groups == 4 else 6, groups=groups)
    inputs = mixer_inputs(device, torch.float32, shape, length=5, width=width)
    expected, final = ours(shape)(**inputs)
    projected, history, state = (inputs.pop(name) for name in ("projected", "history", "initial"))
    outputs, parameters = [], Parameters(**inputs)
    for token in projected.split(1, 1):
        step(
            torch.randn_like(token),
            parameters,
            shape,
            history,
            state,
            torch.zeros(2, 1, dtype=torch.bool, device=device),
        )
        outputs.append(step(token, parameters, shape, history, state))
    torch.testing.assert_close((torch.cat(outputs, 1), state), (expected, final), atol=2e-5, rtol=1e-5)
    assert torch.equal(history, shape.split(projected)[1][:, 1 - width :])


@pytest.mark.kernel
def test_a_transposed_input_and_a_broadcast_gradient(device):
    inputs = mixer_inputs(device, torch.float16, length=33)
    check(inputs | {"projected": inputs["projected"].mT.contiguous().mT}, torch.float16, wrap=summed)


@pytest.mark.usefixtures("whole_gpu")
def test_a_tensor_beyond_32_bits(device):
    inputs, mixer = mixer_inputs(device, torch.bfloat16, batch=1, length=150), ours(SHAPE)
    plain, exact = (by_definition(SHAPE, scan) for scan in (quadratic_ssd, recurrent_ssd))
    assert_matches(in_the_last_row(mixer, ["projected", "history", "initial"]), plain, inputs, torch.bfloat16, exact)


def test_compiles_as_one_graph(device, monkeypatch):
    monkeypatch.undo()
    inputs = mixer_inputs(device, torch.float32)
    compiled = torch.compile(ours(SHAPE), fullgraph=True, backend="inductor" if device.type == "cuda" else "aot_eager")
    torch.testing.assert_close(differentiate(compiled, inputs), differentiate(ours(SHAPE), inputs))


@pytest.mark.gpu
def test_a_step_replays_in_a_cuda_graph():
    inputs = mixer_inputs("cuda", torch.bfloat16, length=1)
    projected, history, state = (inputs.pop(name) for name in ("projected", "history", "initial"))
    copies, parameters, graph = (history.clone(), state.clone()), Parameters(**inputs), torch.cuda.CUDAGraph()
    expected = [step(projected, parameters, SHAPE, *copies) for _ in range(3)]
    with torch.cuda.graph(graph):
        out = step(projected, parameters, SHAPE, history, state)
    for each in expected:
        graph.replay()
        assert torch.equal(out, each)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "shape", [Shape(128, 64, 8, 128, 1e-5), Shape(8, 128, 2, 64, 1e-5), Shape(4, 64, 1, 256, 1e-5)], ids=str
)
def test_real_widths_are_accurate_and_repeatable(shape, monkeypatch):
    monkeypatch.undo()
    monkeypatch.setattr("cqsa_kernels.mixer.conv.SHORT_RUN", 128)
    inputs = mixer_inputs("cuda", torch.bfloat16, shape, 1, 300) | {"documents": None}
    check(inputs, torch.bfloat16, shape)
    long = mixer_inputs("cuda", torch.bfloat16, shape, 1, 5000)
    torch.testing.assert_close(*(differentiate(ours(shape), long) for _ in range(2)), atol=0, rtol=0)
