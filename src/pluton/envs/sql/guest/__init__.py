"""Top-level modules inside the sandbox."""
