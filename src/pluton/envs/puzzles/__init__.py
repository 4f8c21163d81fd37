"""The `puzzles` environment."""
