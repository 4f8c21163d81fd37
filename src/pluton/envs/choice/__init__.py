"""The `choice` environment."""
