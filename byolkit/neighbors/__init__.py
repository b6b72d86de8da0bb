"""Nearest neighbours among embeddings: a search, and a memory bank for training."""
