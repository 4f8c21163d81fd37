"""Basic types and utilities that every other package shares. Nothing here imports torch."""
