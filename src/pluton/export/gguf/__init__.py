"""GGUF export, and its validation with llama.cpp."""
