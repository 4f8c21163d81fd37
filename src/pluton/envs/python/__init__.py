"""The `python` environment."""
