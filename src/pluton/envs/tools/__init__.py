"""The `tools` environment."""
