"""The `ruler` environment."""
