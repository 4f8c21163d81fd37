"""The dense decoder, its attention, and Hugging Face model directories."""
