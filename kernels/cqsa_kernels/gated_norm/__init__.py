"""The gated RMS norm behind the scan."""

from cqsa_kernels.gated_norm.twin import gated_norm

__all__ = ["gated_norm"]
