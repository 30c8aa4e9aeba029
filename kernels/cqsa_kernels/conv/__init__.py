"""The causal depthwise convolution in front of the scan."""

from cqsa_kernels.conv.twin import causal_conv

__all__ = ["causal_conv"]
