"""Spilling, merging and partitioning by key, for any `Batch` implementation."""
