"""Reference kernels in plain PyTorch, the CUDA kernels, and the check that selects between them."""
