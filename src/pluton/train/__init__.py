"""The trainer: packing, steps and checkpoints."""
