"""Speed, memory and numerical parity benchmarks for GPUs."""
