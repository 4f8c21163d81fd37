"""Exports a model to other precisions and formats, and validates each against its source."""
