"""Operators with a fast GPU version, a folder for each.

The file that callers import holds the signature and the PyTorch version, and chooses among the versions. Triton comes
only with torch's GPU builds, so the files that import it (`*_triton.py`, `*_hopper.py`) are imported at first use.

In Triton kernels, `_ptr` marks a pointer, `_ptrs` a block of pointers, and `_desc` a descriptor for Hopper's tensor
memory accelerator (TMA). The gradient of `x` is `dx`, and that of `some_name` is `d_some_name`.
"""
