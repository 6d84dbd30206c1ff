"""Mamba-2's convolution, scan and gated norm."""
