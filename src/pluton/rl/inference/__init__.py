"""Inference backends for RL: colocated, Ray and vLLM."""
