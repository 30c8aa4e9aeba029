"""Compiles every launch of every kernel for one GPU generation, without a GPU, and prints what each needs.

Run as a script: it replaces Triton's driver, which a test process must keep.
"""

import json
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget

from cqsa_kernels import dispatch

CAPABILITY = int(sys.argv[1])
dispatch.hardware = lambda device: dispatch.Hardware(CAPABILITY // 10, 100)
dispatch.uses_triton = lambda *_: True


class Driver:
    def get_current_target(self):
        return GPUTarget("cuda", CAPABILITY, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def compile_only(kernel, grid):
    def launch(*args, **kwargs):
        compiled = kernel.run(*args, grid=grid, warmup=True, **kwargs)
        needs = {"shared": compiled.metadata.shared, "fused": compiled.metadata.enable_fp_fusion}
        print(json.dumps({"kernel": kernel.__name__, "hash": compiled.hash} | needs))

    return launch


def attention(dtype, dim, queries=200, everything=False):
    from cqsa_kernels.attention import KERNEL
    from cqsa_kernels.attention.rule import ScoreRule, TileGradients

    q, k = torch.empty(1, 8, queries, dim, dtype=dtype), torch.empty(1, 2, 2**16, dim, dtype=dtype)
    lse, rule, scores = torch.empty(q.shape[:3]), ScoreRule(0.1), None
    if everything:
        scores = torch.empty(1).expand(1, 8, queries, 2**16)
        dense = torch.empty(1, 1, queries, 2**16)
        spans, seeds = torch.zeros(2, 1, 2, queries, dtype=torch.int32), torch.zeros(2, dtype=torch.int64)
        rule = ScoreRule(0.1, -5, 5, spans, dense.bool(), dense, 30.0, 0.1, seeds)
    KERNEL.forward(q, k, k, q, lse, rule, everything, 1 if queries > 1 else 4)
    if queries > 1:
        KERNEL.backward(q, k, k, q, lse, q, rule, TileGradients(q, k, k, everything, scores))


def scan(dtype, state, length=200):
    from cqsa_kernels.ssd import ssd

    x, B = (torch.empty(1, length, *shape, dtype=dtype, requires_grad=length > 1) for shape in ((4, 64), (2, state)))
    dt, A, initial = torch.empty(1, length, 4), torch.empty(4), torch.empty(1, 4, 64, state)
    y, _ = ssd(x, dt, A, B, B, A, initial, torch.zeros(1, length, dtype=torch.int64))
    if length > 1:
        y.backward(x)


def mixer(dtype):
    from cqsa_kernels.mixer import Parameters, Shape, mix, step

    shape = Shape(4, 64, 2, 64, 1e-5)
    projected = torch.empty(1, 200, shape.inner + shape.channels + 4, dtype=dtype, requires_grad=True)
    sizes = ((shape.channels, 1, 4), shape.channels, 4, 4, 4, shape.inner)
    parameters, real = Parameters(*map(torch.empty, sizes)), torch.ones(1, 200, dtype=torch.bool)
    past = torch.empty(1, 3, shape.channels, dtype=dtype), torch.empty(1, 4, 64, 64)
    mix(projected, parameters, shape, *past, real.long(), real)[0].sum().backward()
    step(projected[:, :1], parameters, shape, *past, real[:, :1])


def pointwise(dtype):
    from cqsa_kernels.pointwise import rotate, swiglu

    q, angles = torch.empty(1, 9, 4, 64, dtype=dtype, requires_grad=True), torch.empty(1, 9, 64)
    swiglu(*rotate(q, q, angles, angles)).sum().backward()
    rotate(q, q, angles[..., :32], angles[..., :32])


def vector(dtype):
    from cqsa_kernels.vector import linear, rms_norm

    x, weight = torch.empty(1, 4096, dtype=dtype), torch.empty(64, 4096, dtype=dtype)
    linear(rms_norm(x, [4096], x[0], 1e-5), weight, x[0, :64])


def divergence(dtype):
    from cqsa_kernels.divergence import divergence

    divergence(*torch.empty(2, 3, 49152, dtype=dtype), leave_gradient=True)


if __name__ == "__main__":
    triton.runtime.driver.set_active(Driver())
    triton.JITFunction.__getitem__ = compile_only
    for width in (64, 128, 256):
        attention(torch.bfloat16, width)
        scan(torch.bfloat16, width)
        # These have the compact configurations everywhere, so the card with the least room tries them all.
        if CAPABILITY == 80 or width == 64:
            attention(torch.bfloat16, width, everything=True)
            attention(torch.float32, width)
            scan(torch.float32, width)
    if CAPABILITY == 80:
        attention(torch.float32, 256, everything=True)
    attention(torch.bfloat16, 128, queries=1)
    scan(torch.bfloat16, 128, length=4096)
    scan(torch.bfloat16, 128, length=1)
    mixer(torch.bfloat16)
    vector(torch.bfloat16)
    pointwise(torch.bfloat16)
    divergence(torch.bfloat16)
