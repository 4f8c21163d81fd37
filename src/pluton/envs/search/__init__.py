"""The `search` environment."""
