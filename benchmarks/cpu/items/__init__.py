"""The items of `suite.py`, one module per area. Only the subprocesses import torch."""
