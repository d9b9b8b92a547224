"""Whole-process benchmarks. `python -m tests.benchmarks --help` runs them; pytest does not."""
