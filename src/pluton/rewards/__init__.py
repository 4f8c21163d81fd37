"""Reward composition, judged rewards and reward models."""
