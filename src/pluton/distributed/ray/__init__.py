"""Ray actors, Ray Data jobs and training ranks on a Ray cluster."""
