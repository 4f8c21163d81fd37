"""Speed and memory benchmarks on a CPU."""
