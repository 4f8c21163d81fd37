"""Merges the weights of several models."""
