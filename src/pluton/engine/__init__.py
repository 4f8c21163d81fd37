"""The inference engine: scheduling, the prefix cache and decoding."""
