"""The `chat` environment."""
