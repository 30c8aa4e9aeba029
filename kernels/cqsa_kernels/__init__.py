"""Triton kernels, each with a PyTorch twin that is both the CPU path and the test oracle."""
