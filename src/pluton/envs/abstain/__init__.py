"""The `abstain` environment."""
