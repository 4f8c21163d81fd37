"""Subprocess measurement, workloads and rewards that several benchmarks share."""
