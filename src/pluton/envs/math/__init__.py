"""The `math` environment."""
