"""The `instructions` environment."""
