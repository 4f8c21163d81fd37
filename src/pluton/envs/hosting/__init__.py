"""Runs graders and user code in worker processes."""
