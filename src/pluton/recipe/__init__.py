"""Loads a recipe: YAML, `extends`, `--set`, slots and the built-in recipes."""
