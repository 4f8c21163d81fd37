"""Checks a recipe and estimates each stage's memory, disk and time, without training."""
