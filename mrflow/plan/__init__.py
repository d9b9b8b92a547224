"""Logical and physical plans, their fingerprints, and their division into steps."""
