"""The `json` environment."""
