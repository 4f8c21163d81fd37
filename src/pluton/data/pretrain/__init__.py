"""Pre-training documents, token shards and their sampling order."""
