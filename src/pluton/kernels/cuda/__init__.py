"""Triton kernels. Import them lazily: Triton comes only with CUDA builds of PyTorch."""
