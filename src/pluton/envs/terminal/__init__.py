"""The `terminal` environment."""
