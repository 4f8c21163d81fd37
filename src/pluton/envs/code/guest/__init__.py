"""Top-level modules inside the sandbox. The prefix avoids collisions with a solution's imports."""
