"""Decoding by CUDA graphs inside `generate`."""
