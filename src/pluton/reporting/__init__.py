"""Renders a run's HTML report from its directory alone, with no lock and no torch."""
