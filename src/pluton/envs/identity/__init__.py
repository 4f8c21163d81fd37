"""The `identity` environment."""
