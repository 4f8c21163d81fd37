"""An OpenAI-compatible HTTP server for a Policy."""
