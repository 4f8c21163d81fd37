"""Benchmarks of model quality: loss, reward, judge agreement and quantization error."""
