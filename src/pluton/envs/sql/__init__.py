"""The `sql` environment."""
