"""Runs the stages of a recipe: the stage graph, the run directory, evals and gates."""
