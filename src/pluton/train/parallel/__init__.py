"""Data, tensor and context parallelism."""
