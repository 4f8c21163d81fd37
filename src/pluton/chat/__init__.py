"""Converts between messages and tokens: chat templates, loss masks and reply parsing."""
