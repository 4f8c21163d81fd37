"""Cleans chat data with rules, deduplication and judges, and audits every row."""
