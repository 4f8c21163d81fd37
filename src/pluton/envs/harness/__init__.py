"""Runs an external agent as the policy of an episode."""
