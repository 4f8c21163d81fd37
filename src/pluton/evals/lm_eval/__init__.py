"""Runs lm-evaluation-harness tasks on the engine."""
