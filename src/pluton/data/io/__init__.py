"""Finds data files, and reads them as rows."""
