"""CPU kernels for the operations between the large matmuls, which oneDNN runs."""
