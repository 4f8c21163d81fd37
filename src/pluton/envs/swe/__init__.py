"""The `swe` environment."""
