"""The `nemo_gym` environment."""
