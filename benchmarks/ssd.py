"""`hf_cqsa.ssd` and the mixer's kernels beside mamba_ssm's Triton kernels, in bf16."""

import statistics
from functools import partial

import torch
from torch.nn.functional import conv1d, silu
from transformers import BambaConfig
from transformers.models.bamba.modeling_bamba import BambaMixer
from triton.testing import do_bench_cudagraph

import hf_cqsa
from cqsa_kernels.mixer import Parameters, Shape, mix, step
from harness import command_line, device_ms, in_new_process, report, seconds, seconds_and_gib, wall_us, with_backward
from hf_cqsa.hybrid.mixer import Mamba2Mixer
from hf_cqsa.hybrid.tokens import make_piece

LARGE = Shape(128, 64, 8, 128, 1e-5)
HYBRID_8B, SMALL = LARGE._replace(heads=32, head_dim=128), Shape(9, 64, 3, 64, 1e-5)
# Shape, batch, length and documents a row.
OTHERS = [
    (HYBRID_8B, 1, 2**14, 1),
    (HYBRID_8B, 1, 2**17, 1),
    (HYBRID_8B, 4, 4096, 5),
    (SMALL, 16, 1024, 1),
    (SMALL, 1, 2**18, 1),
    (LARGE, 1, 256, 1),
    (LARGE, 1, 20_000, 17),
    (LARGE._replace(heads=80, groups=1), 4, 2048, 1),
    (LARGE._replace(heads=24, groups=1), 2, 3000, 1),
]
PEER_CHUNK = 256


def random(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, device="cuda", dtype=dtype)


def scan_inputs(shape, batch, length):
    x, B, C = shape.scan_inputs(random(batch, length, shape.channels))
    dt, A = torch.rand(batch, length, shape.heads, device="cuda") / 10, -torch.rand(shape.heads, device="cuda") * 4
    return [x, dt, A, B, C, torch.rand_like(A)]


def ours(x, dt, A, B, C, D, seq_idx=None):
    return hf_cqsa.ssd(x, dt, A, B, C, D, seq_idx=seq_idx)[0]


def peer(x, dt, A, B, C, D, **options):
    from mamba_ssm.ops.triton.ssd_combined import mamba_chunk_scan_combined

    return mamba_chunk_scan_combined(x, dt, A, B, C, PEER_CHUNK, D, **options)


def compare_scans(shape, batch, length, documents, target):
    """Times are those of calls in a loop, so host overhead counts where the device would wait for it."""
    inputs, seq_idx = scan_inputs(shape, batch, length), None
    if documents > 1:
        seq_idx = (torch.arange(length, device="cuda") * documents // length).int().repeat(batch, 1)
    trained, dy, times = [x.detach().requires_grad_() for x in inputs], random(*inputs[0].shape), []
    for function in (partial(ours, seq_idx=seq_idx), partial(peer, seq_idx=seq_idx)):
        times += [
            wall_us(run, calls=8) / 1e3 for run in (partial(function, *inputs), with_backward(function, trained, dy))
        ]
    speedups = times[2] / times[0], times[3] / times[1]
    report(
        f"{tuple(shape[:4])}, {batch} x {length}, {documents} document(s)",
        target,
        forward=speedups[0],
        both=speedups[1],
        forward_ms=times[0],
        both_ms=times[1],
        peer_forward_ms=times[2],
        peer_both_ms=times[3],
    )
    return speedups


def headline():
    for batch, length in ((1, 2**15), (8, 4096)):
        compare_scans(LARGE, batch, length, 1, "3x and 2.5x")


def shapes():
    forward, both = zip(*(compare_scans(*other, "1x") for other in OTHERS), strict=True)
    report("geometric mean", "2x", forward=statistics.geometric_mean(forward), both=statistics.geometric_mean(both))


def mixer_parameters(shape):
    heads = [random(shape.heads, dtype=torch.float32) for _ in range(3)]
    return Parameters(
        random(shape.channels, 1, 4) / 2, random(shape.channels), heads[0] - 3, *heads[1:], random(shape.inner)
    )


def peer_mixer(shape, projected, *tensors):
    """Without causal-conv1d, which needs a compiler, mamba_ssm convolves with PyTorch."""
    from mamba_ssm.ops.triton.layernorm_gated import rmsnorm_fn

    p, (gate, unmixed, dt) = Parameters(*tensors), shape.split(projected)
    convolved = conv1d(unmixed.mT, p.conv_weight, p.conv_bias, padding=3, groups=shape.channels)[..., :-3]
    x, B, C = shape.scan_inputs(silu(convolved.mT).contiguous())
    y = peer(x, dt, -p.A_log.exp(), B, C, p.D, dt_bias=p.dt_bias, dt_softplus=True).flatten(2)
    return rmsnorm_fn(y, p.norm_weight, None, gate, shape.eps, shape.inner // shape.groups, norm_before_gate=False)


def mixer():
    for shape, length in ((LARGE, 2**15), (HYBRID_8B, 2**14)):
        projected = random(1, length, shape.projected)
        inputs = [x.requires_grad_() for x in (projected, *mixer_parameters(shape))]
        figures = {}
        for name, function in (
            ("ours", lambda projected, *tensors, shape=shape: mix(projected, Parameters(*tensors), shape)[0]),
            ("peer", partial(peer_mixer, shape)),
        ):
            run = with_backward(function, inputs, random(1, length, shape.inner))
            figures[f"{name}_ms"], figures[f"{name}_gib"] = device_ms(run), seconds_and_gib(run)[1]
        speedup = figures["peer_ms"] / figures["ours_ms"]
        report(f"mixer {tuple(shape[:4])}, {length} tokens", "2x in no more memory", speedup=speedup, **figures)


def decode():
    source = random(2**29)
    bandwidth = 2 * source.nbytes / device_ms(partial(torch.empty_like(source).copy_, source))
    for shape in (LARGE, HYBRID_8B):
        parameters, projected = mixer_parameters(shape), random(64, 1, shape.projected)
        history, state = random(64, 3, shape.channels), random(64, shape.heads, shape.head_dim, shape.state).float()
        ms = do_bench_cudagraph(partial(step, projected, parameters, shape, history, state), return_mode="median")
        share = (2 * state.nbytes + 2 * history.nbytes + projected.nbytes) / ms / bandwidth
        report(f"decode step {tuple(shape[:4])}, batch 64", "0.8", of_copy_bandwidth=share, microseconds=ms * 1e3)


def first_call():
    if not in_new_process(first_call):
        return
    for shape in (LARGE, SMALL):
        times = []
        for length in (256, 2**15, 1234, 4096, 50_001):
            inputs = [x.detach().requires_grad_() for x in scan_inputs(shape, 1, length)]
            times.append(seconds(with_backward(ours, inputs, random(*inputs[0].shape))))
        report(
            f"{tuple(shape[:4])}, first forward and backward, seconds",
            "15, then no compilation",
            first=times[0],
            new_lengths=max(times[1:]),
        )


def cpu():
    """Whole mixers in fp32, beside the fallback that Transformers uses when mamba_ssm is not installed."""
    sizes = {"hidden_size": 512, "mamba_n_heads": 16, "mamba_d_head": 64, "mamba_d_state": 64, "mamba_n_groups": 1}
    mixers = Mamba2Mixer(hf_cqsa.CQSAHybridConfig(**sizes)), BambaMixer(BambaConfig(**sizes), 0)
    for parameter in mixers[0].parameters():
        parameter.data.normal_(0, 0.02)
    for length in (10, 1000, 4000):
        x = torch.randn(1, length, 512, requires_grad=True)
        piece = make_piece(slice(0, length), x, None, None, None, 0, 0)
        runs = partial(mixers[0], piece=piece, state=None), mixers[1].eval()
        forward = [wall_us(torch.no_grad()(partial(run, x)), calls=1) for run in runs]
        both = [wall_us(with_backward(run, [x], x), calls=1) for run in runs]
        report(f"CPU mixer, {length} tokens", "1x", forward=forward[1] / forward[0], both=both[1] / both[0])


if __name__ == "__main__":
    command_line(headline, shapes, mixer, decode, first_call, cpu)
