"""The Jamba-style hybrid: Mamba-2 layers, with full attention in a few."""
