"""Arithmetic with one signature, a plain PyTorch version and a GPU version."""
