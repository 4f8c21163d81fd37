"""Converts rows of known dataset formats to conversations and preference pairs."""
