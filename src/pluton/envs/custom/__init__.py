"""The `custom` environment."""
