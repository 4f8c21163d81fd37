"""Baseline implementations in other libraries. Each runs in a separate process."""
